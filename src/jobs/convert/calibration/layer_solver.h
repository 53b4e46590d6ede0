// From the moments of a layer's input to its FP4 weights.
//
// The loss is |T - X Q^T|^2 + damping |Q - W|^2, where X is what the layer reads in the quantised model and T is what
// it should give. So the weights are first refitted by ridge regression, which makes up for the errors of earlier
// layers, and are then rounded with feedback under the same damped H.
#pragma once

#include <functional>
#include <optional>
#include <utility>

#include "jobs/convert/calibration/feedback.h"
#include "jobs/convert/calibration/journal.h"
#include "jobs/convert/calibration/moments.h"
#include "jobs/convert/plan.h"

namespace halfbyte::jobs {

/// What is known of some layers that read one input.
struct LayerEvidence {
  /// The targets of the moments: the source model's input minus X; or, for a lone layer, T itself.
  enum class Targets : uint8_t { none, input_drift, outputs };

  const Moments& moments;
  Targets targets = Targets::none;
  std::optional<models::ScoreLayers> scores{};
  Tensor output_metric{};  ///< a lone layer's G
};

/// Layers go by their names in the source, and their rows are in the stored order.
class LayerSolver {
 public:
  struct Settings {
    float damping;           ///< `Subject::damping`
    int64_t rotation_steps;  ///< for those that are learned
    std::function<void()> poll;
  };

  /// The references outlive it.
  LayerSolver(Context& ctx, const io::Checkpoint& source, const ConvertPlan& plan, Settings settings);

  /// False for a layer whose values the plan keeps.
  bool rounds(const std::string& layer) const;
  /// Solves those of `layers` that it `rounds`, under one global scale.
  void solve(const std::vector<std::string>& layers, const LayerEvidence& evidence);
  /// For a layer whose equal `groups` of rows each read an input of their own.
  void solve_groups(const std::string& layer, int64_t groups, const std::function<Moments(int64_t)>& moments_of);
  void note_input(const std::string& layer, float largest, int64_t rows);

  /// Host f32 [1, outputs], or absent.
  Tensor bias(const std::string& layer) const;
  /// The layer as it will be written, on the host.
  LinearWeights weights(const std::string& layer, const Shape& shape) const;
  /// All that was solved or noted since the last call.
  SolvedLayers take_results() { return std::exchange(results_, {}); }

 private:
  struct Member {
    std::string name;
    const LayerStep& step;
    Tensor weights;  ///< f32, on the device
    std::optional<Cholesky> outputs{};
  };

  Member read(const std::string& layer) const;
  void damp(const Tensor& gram, double rows, const std::string& layer) const;
  float global_scale(const std::vector<Member>& members) const;
  void factor_output_metrics(std::vector<Member>& members, const LayerEvidence& evidence, const Tensor& gram) const;
  /// Takes the member's weights into the basis of its rotation, and returns `metric` in that basis.
  Tensor rotate(Member& member, const Tensor& metric);

  Context& ctx_;
  const io::Checkpoint& source_;
  const ConvertPlan& plan_;
  Settings settings_;
  std::map<std::string, const LayerStep*> steps_;
  SolvedLayers results_;
};

}  // namespace halfbyte::jobs
