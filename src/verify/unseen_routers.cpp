#include "verify/unseen_routers.h"

#include <algorithm>
#include <utility>

#include "verify/top_k.h"

namespace halfbyte::verify {
namespace {

// Traces tell neither of these.
constexpr int64_t kUsualChoices = 8;
constexpr int64_t kMostLayers = 100;

bool is_of_experts(std::string_view role) { return role == "expert_choices" || role == "router" || role == "moe_out"; }

}  // namespace

UnseenRouters::UnseenRouters(const models::StageTable& table, const io::TraceSource& actual,
                             const io::TraceSource& expected)
    : table_(table) {
  const auto shows_experts = [](const io::TraceStage& stage) { return is_of_experts(models::role_of(stage.name)); };
  for (const io::TraceSource* trace : {&actual, &expected})
    has_experts_ |= trace->run()["experts"].boolean_or(false) || std::ranges::any_of(trace->stages(), shows_experts);
}

int64_t UnseenRouters::before(std::string_view stage) {
  const bool is_output = find_stage(table_.outputs, stage) != nullptr;
  if (!has_experts_ || (!is_output && !stage.starts_with(table_.stem))) return 0;
  const std::string_view role = models::role_of(stage);
  const bool is_dense_mlp = role == "fc1" || role == "activated" || role == "fc2";
  const bool is_past_router = is_dense_mlp || is_of_experts(role) || role == "out";
  const int64_t layers = is_output ? kMostLayers : std::min(models::layer_of(stage), kMostLayers);
  const int64_t passed = std::max(passed_, layers + (is_past_router ? 1 : 0));
  return passed - std::exchange(passed_, passed) - (is_dense_mlp ? 1 : 0);
}

std::optional<NoiseFloor> excusing_other_experts(const ErrorStats& stats, int64_t routers) {
  NoiseFloor floor = stats.floor();
  const std::vector<float> errors = stats.error_by_row();
  floor.by_row.resize(errors.size());
  int64_t excused = 0;
  for (size_t row = 0; row < errors.size(); ++row) {
    if (errors[row] <= std::max<double>(floor.relative, floor.by_row[row])) continue;
    floor.by_row[row] = errors[row];
    ++excused;
  }
  const int64_t choices = std::ssize(errors) * routers * kUsualChoices;
  const Agreement supposed{.choices = choices, .shared = choices - excused};
  if (excused == 0 || 2 * excused >= std::ssize(errors) || supposed.is_beyond(floor.relative)) return std::nullopt;
  return floor;
}

}  // namespace halfbyte::verify
