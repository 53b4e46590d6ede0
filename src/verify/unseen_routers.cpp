#include "verify/unseen_routers.h"

#include <algorithm>
#include <utility>

#include "verify/top_k.h"

namespace halfbyte::verify {
namespace {

/// Traces do not tell how many experts a token has.
constexpr int64_t kUsualChoices = 8;
constexpr int64_t kMostLayers = 1000;
/// A row with other experts errs by several floors, but by less than a row of zeros does.
constexpr double kLeastFloors = 2;
constexpr double kMostError = 0.7;

bool is_of_experts(std::string_view role) { return role == "expert_choices" || role == "router" || role == "moe_out"; }

}  // namespace

UnseenRouters::UnseenRouters(const models::StageTable& table, const io::TraceSource& actual,
                             const io::TraceSource& expected)
    : table_(table) {
  const auto shows_experts = [](const io::TraceStage& stage) { return is_of_experts(models::role_of(stage.name)); };
  for (const io::TraceSource* trace : {&actual, &expected}) {
    layers_ = std::max(layers_, trace->run()["layers_with_experts"].integer_or(0));
    has_experts_ |= layers_ > 0 || std::ranges::any_of(trace->stages(), shows_experts);
  }
}

int64_t UnseenRouters::before(std::string_view stage) {
  const bool is_output = find_stage(table_.outputs, stage) != nullptr;
  if (!has_experts_ || (!is_output && !stage.starts_with(table_.stem))) return 0;
  const std::string_view role = models::role_of(stage);
  const bool is_dense_mlp = role == "fc1" || role == "activated" || role == "fc2";
  const bool is_past_router = is_dense_mlp || is_of_experts(role) || role == "out";
  const int64_t reached =
      is_output ? layers_ : std::min(models::layer_of(stage), kMostLayers) + (is_past_router ? 1 : 0);
  const int64_t passed = std::clamp(reached, passed_, kMostLayers + 1);
  return passed - std::exchange(passed_, passed) - (is_dense_mlp ? 1 : 0);
}

Excuse excuse_other_experts(const ErrorStats& stats, int64_t routers) {
  Excuse excuse{stats.floor()};
  NoiseFloor& floor = excuse.floor;
  std::vector<float> errors = stats.error_by_row();
  floor.by_row.resize(errors.size());
  for (size_t row = 0; row < errors.size(); ++row) {
    if (errors[row] <= kLeastFloors * std::max<double>(floor.relative, floor.by_row[row])) continue;
    if (!(errors[row] <= kMostError)) return {};
    floor.by_row[row] = errors[row];
    ++excuse.rows;
  }
  if (excuse.rows == 0) return {};
  const auto median = errors.begin() + std::ssize(errors) / 2;
  std::ranges::nth_element(errors, median);
  // `Agreement` lets one change pass at any noise. Here even that one must be likely.
  const int64_t choices = std::ssize(errors) * routers * kUsualChoices;
  const Agreement supposed{.choices = choices, .shared = choices - excuse.rows - 1};
  return 2 * excuse.rows < std::ssize(errors) && !supposed.is_beyond(*median) ? excuse : Excuse{};
}

}  // namespace halfbyte::verify
