// Judges the captured stages of one layer, for `check` and `diff --model` alike.
//
// A report's figures come from a reference that is fed as the user says. Its verdict is always on a stage's own error:
// against a reference with the captured run's recipes, fed the stage's captured inputs.
#pragma once

#include <functional>
#include <memory>
#include <set>
#include <string>

#include "models/family.h"
#include "verify/graph_steps.h"
#include "verify/report.h"

namespace halfbyte::verify {

/// Which captured stages feed the reference that the figures are measured from.
enum class Feeding : uint8_t { none, norm2, all };

struct Replay {
  const models::StageTable& stages;
  const io::TraceSource& captures;
  Context& verdict_ctx;  ///< in f32 and w4a16, as is the next
  Context& figures_ctx;
  Arithmetic run{};        ///< of the captured run
  Arithmetic reference{};  ///< that the figures are measured from
  Feeding feeding = Feeding::none;
  bool exact = false;           ///< any unequal bit is a divergence
  bool hides_prefix = false;    ///< the report names the stages without their layer
  bool applies_limits = false;  ///< those of the family's `Trial`
  std::function<void()> poll = [] {};
};

/// The family's own, or else a `DecoderRunner`.
std::unique_ptr<models::LayerRunner> open_runner(const models::Family& family, const models::LayerRequest& request);

/// Both functions only work on the host, so another thread may take them over.
struct RecordedLayer {
  std::function<std::vector<io::NamedTensor>()> stages;  ///< under their full names
  std::function<Tensor()> fused_out;                     ///< of a second run, in which no other stage was watched
  std::vector<Recipe> recipes;
};

RecordedLayer record_layer(Context& ctx, models::LayerRunner& runner, const models::StageTable& table,
                           const models::LayerInput& input);

/// By the runner's graph if it has one, and else by running the layer in f32. Returns the names that it can judge.
std::set<std::string> replay_layer(models::LayerRunner& runner, const models::LayerInput& input, const Replay& replay,
                                   Report& report);
void replay_graph(const Graph& graph, int64_t layer, const Replay& replay, Report& report);

}  // namespace halfbyte::verify
