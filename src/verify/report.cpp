#include "verify/report.h"

#include <array>
#include <utility>

namespace halfbyte::jobs::compare {

Report::Report(std::string actual, std::string expected) : actual_(std::move(actual)), expected_(std::move(expected)) {}

void Report::add(const std::string& name, const Shape& shape, const Tally& shown, const Tally* judged, bool diverges,
                 const Modalities& modalities) {
  Json stage = Json::Object{{"name", name}, {"shape", Json::Array(shape.begin(), shape.end())}};
  const Json statistics = shown.statistics();
  for (const auto& [key, value] : statistics.object()) stage.set(key, value);
  if (judged != nullptr) {
    const Json own = judged->statistics();
    stage.set("own", Json::Object{{"relative", own["relative"]}, {"noise_floor", own["noise_floor"]}});
  }
  const Tally& tally = judged != nullptr ? *judged : shown;
  stage.set("diverges", diverges);
  stage.set("where", diverges ? tally.where(modalities) : Json());
  stages_.push_back(std::move(stage));
  if (!diverges || !first_divergence_.is_null()) return;
  first_divergence_ = name;
  heat_map_ = tally.heat_map();
}

void Report::add_fused(const std::string& name, const Tensor& fused, const Tensor& unfused, DType dtype,
                       const Modalities& modalities) {
  const Tally tally = Tally::of(fused, unfused, Floor{step_noise(dtype)});
  add(name, fused.shape(), tally, nullptr, tally.diverges(), modalities);
  if (wants_cause()) set_cause({"fusion", "a fused kernel differs from its unfused parts"});
}

void Report::set_cause(const Cause& cause) {
  cause_ = cause.phrase;
  cause_kind_ = cause.kind;
}

Json Report::json(const Numbers& assumed) const {
  return Json::Object{
      {"actual", actual_},
      {"expected", expected_},
      {"first_divergence", first_divergence_},
      {"cause", cause_},
      {"cause_kind", cause_kind_},
      {"heat_map", heat_map_},
      {"assumed", Json::Object{{"dtype", name_of(assumed.dtype)}, {"precision", name_of(assumed.precision)}}},
      {"skipped", skipped_},
      {"choices", choices_},
      {"stages", stages_}};
}

Modalities modalities_of(const io::TraceSource& source) {
  constexpr std::array<std::string_view, 3> kByTag{"video", "text", "audio"};
  constexpr float kMostRows = 1 << 24;
  const auto is_index = [](float value) { return value >= 0 && value <= kMostRows; };
  const auto read = [&](const char* name) { return source.rows(name, 0, source.stage(name).rows()).floats(); };
  Modalities modalities;
  if (source.has("adaln_rows")) {
    for (const float row : read("adaln_rows")) {
      if (!is_index(row)) return {};
      modalities.push_back(kByTag.at(static_cast<size_t>(row) % kByTag.size()));
    }
  } else if (source.has("segments") && source.stage("segments").cols() == 3) {
    const std::vector<float> table = read("segments");
    for (size_t i = 0; i < table.size(); i += 3) {
      if (!is_index(table[i + 1]) || !is_index(table[i + 2])) return {};
      modalities.resize(static_cast<size_t>(table[i + 1]), kByTag.at(static_cast<size_t>(table[i + 2]) % 3));
    }
  }
  return modalities;
}

}  // namespace halfbyte::jobs::compare
