#include "verify/report.h"

#include <cstring>

namespace halfbyte::verify {
namespace {

Json stage_json(const StageReport& stage) {
  const Statistics& found = stage.statistics;
  Json json = Json::Object{{"name", stage.name},
                           {"shape", Json::Array(stage.shape.begin(), stage.shape.end())},
                           {"max_abs", found.max_abs},
                           {"mean_abs", found.mean_abs},
                           {"relative", finite_or_null(found.relative)},
                           {"cosine", found.cosine},
                           {"largest", found.largest},
                           {"noise_floor", finite_or_null(found.noise_floor)},
                           {"non_finite", Json::Object{{"actual", found.actual_non_finite},
                                                       {"expected", found.expected_non_finite},
                                                       {"unmatched", found.unmatched_non_finite}}}};
  if (stage.own) {
    json.set("own", Json::Object{{"relative", finite_or_null(stage.own->relative)},
                                 {"noise_floor", finite_or_null(stage.own->noise_floor)}});
  }
  if (stage.excused_rows > 0) json.set("excused_rows", stage.excused_rows);
  json.set("diverges", stage.diverges);
  json.set("where", stage.where);
  return json;
}

Json top_k_json(const TopKReport& top_k) {
  Json json = Json::Object{{"name", top_k.name},
                           {"agreement", top_k.agreement.share()},
                           {"choices", top_k.agreement.choices},
                           {"differing_rows", top_k.agreement.differing_rows}};
  if (top_k.own) json.set("own_agreement", top_k.own->share());
  return json;
}

}  // namespace

void Report::add(const std::string& name, const Shape& shape, const ErrorStats& shown, const ErrorStats* own,
                 bool diverges, const std::function<Cause()>& find_cause) {
  const ErrorStats& judged = own != nullptr ? *own : shown;
  stages.push_back({name, shape, shown.statistics(), own != nullptr ? std::optional(own->statistics()) : std::nullopt,
                    diverges, diverges ? judged.where(modalities) : Json()});
  if (diverges && !first_divergence) first_divergence = {name, find_cause(), judged.heat_map()};
}

void Report::append(const Report& later) {
  stages.insert(stages.end(), later.stages.begin(), later.stages.end());
  choices.insert(choices.end(), later.choices.begin(), later.choices.end());
  trials.insert(trials.end(), later.trials.begin(), later.trials.end());
  if (!first_divergence) first_divergence = later.first_divergence;
}

Json Report::to_json() const {
  Json::Array all_stages;
  for (const StageReport& stage : stages) all_stages.push_back(stage_json(stage));
  Json::Array all_choices;
  for (const TopKReport& top_k : choices) all_choices.push_back(top_k_json(top_k));
  const std::optional<Divergence>& first = first_divergence;
  Json json = Json::Object{
      {"actual", actual},
      {"expected", expected},
      {"first_divergence", first ? first->stage : Json()},
      {"cause", first ? first->cause.phrase : Json()},
      {"cause_kind", first ? first->cause.kind : Json()},
      {"heat_map", first ? first->heat_map : Json()},
      {"assumed", Json::Object{{"dtype", name_of(assumed.dtype)}, {"precision", name_of(assumed.precision)}}},
      {"skipped", Json::Array(skipped.begin(), skipped.end())},
      {"choices", all_choices},
      {"stages", all_stages}};
  if (block) json.set("block", *block);
  if (!trials.empty()) json.set("trials", trials);
  if (!layers.empty()) json.set("layers", Json::Array(layers.begin(), layers.end()));
  if (!run.is_null()) json.set("run", run);
  return json;
}

bool has_same_bits(const Tensor& first, const Tensor& second) {
  return std::memcmp(first.data(), second.data(), static_cast<size_t>(first.bytes())) == 0;
}

}  // namespace halfbyte::verify
