#include "jobs/convert/calibration/layer_solver.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "core/transfer.h"
#include "formats/linear_weights.h"
#include "formats/quantize.h"
#include "formats/rotate_pairs.h"
#include "io/tensor_files.h"
#include "jobs/convert/calibration/output_metrics.h"
#include "jobs/convert/learn_rotation.h"
#include "ops/backward.h"
#include "ops/solver.h"

namespace halfbyte::jobs {
namespace {

/// Damping grows by this much of H's median diagonal times inputs / rows, as H's sampling noise does. With no rows at
/// all, what is left is plain rounding.
constexpr double kDampingForFewRows = 3;
/// Of the mean diagonal, for inputs of which most are silent.
constexpr double kLeastMedian = 1e-6;
/// A refit is partly the samples' noise, so only some of it is taken; less where that noise would join the residual
/// stream and build up from layer to layer.
constexpr float kShareOfInputRefit = 0.8F;
constexpr float kShareOfOutputRefit = 0.6F;

Tensor diagonal_blocks(const Tensor& matrix) {
  Tensor blocks = empty_moments(matrix.cols());
  for (int64_t group = 0; group < blocks.rows(); ++group) {
    const int64_t first = group * kRotationGroup;
    copy(matrix.slice_rows(first, first + kRotationGroup).slice_cols(first, first + kRotationGroup),
         blocks.slice_rows(group, group + 1).reshape({kRotationGroup, kRotationGroup}));
  }
  return blocks;
}

}  // namespace

LayerSolver::LayerSolver(Context& ctx, const io::Checkpoint& source, const ConvertPlan& plan, Settings settings)
    : ctx_(ctx), source_(source), plan_(plan), settings_(std::move(settings)) {
  for (const LayerStep& step : plan.layers) {
    if (!step.is_solved()) continue;
    for (const io::StoredLayer* part : step.source->parts()) steps_[part->name] = &step;
  }
}

bool LayerSolver::rounds(const std::string& layer) const { return steps_.contains(layer); }

void LayerSolver::note_input(const std::string& layer, float largest, int64_t rows) {
  require(std::isfinite(largest), source_.path(), ": the input of ", layer,
          " holds NaN or infinity in calibration; `halfbyte inspect --verify` looks for the cause");
  results_[layer].largest_input = largest;
  results_[layer].input_rows = rows;
}

Tensor LayerSolver::bias(const std::string& layer) const {
  const io::StoredLayer& stored = source_.stored(layer);
  return stored.bias.empty() ? Tensor() : source_.files().floats(stored.bias).reshape({1, stored.info.rows});
}

LinearWeights LayerSolver::weights(const std::string& layer, const Shape& shape) const {
  LinearWeights stored = source_.linear(layer, ctx_.threads(), {.rows = shape[0], .cols = shape[1], .borrowed = true});
  if (!rounds(layer)) return stored;
  const SolvedLayer& solved = results_.at(layer);
  return {.matrix = QuantMatrix::pack(solved.rows, ctx_.threads()), .bias = stored.bias, .rotation = solved.rotation};
}

LayerSolver::Member LayerSolver::read(const std::string& layer) const {
  const LinearWeights stored = source_.linear(layer, ctx_.threads(), {.borrowed = true});
  const QuantMatrix& matrix = stored.matrix;
  const bool is_as_stored = matrix.format == Format::dense && matrix.codes.dtype() == DType::bf16 &&
                            matrix.rotation_group == 0 && !stored.rotation && !stored.pre_quant_scale;
  const Tensor values = upload(ctx_, is_as_stored ? matrix.codes : effective_weight(stored, ctx_.threads()));
  return {layer, *steps_.at(layer), ops::gather(ctx_, {values})};
}

void LayerSolver::damp(const Tensor& gram, double rows, const std::string& layer) const {
  std::vector<float> diagonal = read_diagonal(ctx_, gram);
  const auto inputs = static_cast<double>(diagonal.size());
  const double mean = std::accumulate(diagonal.begin(), diagonal.end(), 0.0) / inputs;
  const auto middle = diagonal.begin() + std::ssize(diagonal) / 2;
  std::ranges::nth_element(diagonal, middle);
  const double share = settings_.damping + kDampingForFewRows * inputs / std::max(rows, 1.0);
  const auto added = static_cast<float>(share * std::max<double>(*middle, kLeastMedian * mean));
  require(std::isfinite(mean) && std::isfinite(added), source_.path(), ": the input of ", layer,
          " is too large for its squares to be summed in f32");
  add_to_diagonal(ctx_, gram, std::vector(diagonal.size(), std::isnormal(added) ? added : 1));
}

float LayerSolver::global_scale(const std::vector<Member>& members) const {
  float largest = 0;
  for (const Member& member : members) {
    const float own =
        largest_magnitude(ctx_.download(ops::row_norms(ctx_, member.weights)).slice_cols(1, 2), ctx_.threads());
    require(std::isfinite(own), source_.path(), ": ", member.name, " holds NaN or infinity");
    largest = std::max(largest, own);
  }
  return members[0].step.target.info.format == Format::nvfp4 ? nvfp4_weight_scale(largest) : 1;
}

void LayerSolver::factor_output_metrics(std::vector<Member>& members, const LayerEvidence& evidence,
                                        const Tensor& gram) const {
  if (evidence.output_metric) members[0].outputs = factor_outputs(ctx_, evidence.output_metric);
  if (!evidence.scores) return;
  const auto queries = std::ranges::find(members, evidence.scores->queries, &Member::name);
  const auto keys = std::ranges::find(members, evidence.scores->keys, &Member::name);
  if (queries == members.end() || keys == members.end()) return;
  const ScoreMetrics metrics = score_metrics(ctx_, *evidence.scores, queries->weights, keys->weights, gram);
  queries->outputs = factor_outputs(ctx_, metrics.queries);
  keys->outputs = factor_outputs(ctx_, metrics.keys);
}

Tensor LayerSolver::rotate(Member& member, const Tensor& metric) {
  ThreadPool& threads = ctx_.threads();
  const std::string& name = member.step.target.name;
  const Tensor weights = ctx_.download(member.weights);
  Tensor turned = ctx_.download(metric);
  SolvedLayer& solved = results_[member.name];
  if (plan_.borrowed) {
    solved.rotation = plan_.borrowed->read(name, weights.cols());
  } else {
    const LearnedRotation learned = learn_rotation(weights, diagonal_blocks(turned), settings_.rotation_steps,
                                                   Random(0).fork(name), threads, settings_.poll);
    solved.rotation = learned.rotation;
    solved.error_before = static_cast<float>(learned.error_before);
    solved.error_after = static_cast<float>(learned.error_after);
  }
  WeightRotator(solved.rotation).rotate(weights, threads);
  member.weights = upload(ctx_, weights);
  // Inputs are multiplied by the channel scales that weights are divided by.
  std::vector<float> inverses = solved.rotation.channel_scales.floats();
  for (float& scale : inverses) scale = 1 / scale;
  const WeightRotator of_inputs({solved.rotation.pairs, solved.rotation.theta, Tensor::from(inverses)});
  of_inputs.rotate(turned, threads);
  turned = ctx_.download(ops::transposed(ctx_, upload(ctx_, turned)).codes);
  of_inputs.rotate(turned, threads);
  return upload(ctx_, turned);
}

void LayerSolver::solve(const std::vector<std::string>& layers, const LayerEvidence& evidence) {
  using enum LayerEvidence::Targets;
  std::vector<Member> members;
  for (const std::string& layer : layers) {
    if (rounds(layer)) members.push_back(read(layer));
  }
  if (members.empty()) return;
  const Format format = members[0].step.target.info.format;
  const Tensor metric = evidence.moments.gram();
  factor_output_metrics(members, evidence, metric);
  // X^T (T - X W^T), transposed. For a drift D that is W D^T X, of which W is left for later.
  Tensor unexplained = evidence.moments.cross();
  if (evidence.targets == outputs)
    unexplained =
        ops::gather(ctx_, {.x = ops::multiply(ctx_, members[0].weights, metric), .scale = -1, .base = unexplained});
  damp(metric, evidence.moments.rows(), members[0].name);
  const Cholesky inputs = factor_inputs(ctx_, metric, format);

  if (evidence.targets == outputs)
    ops::add_scaled(ctx_, members[0].weights, inputs.solve(ctx_, unexplained), kShareOfOutputRefit);
  if (evidence.targets == input_drift) {
    const Tensor correction = ops::transposed(ctx_, inputs.solve(ctx_, unexplained)).codes;
    for (Member& member : members)
      ops::add_scaled(ctx_, member.weights, ops::multiply(ctx_, member.weights, correction), kShareOfInputRefit);
  }

  const float scale = global_scale(members);
  for (Member& member : members) {
    std::optional<Cholesky> rotated;
    if (member.step.gains_rotation()) rotated = factor_inputs(ctx_, rotate(member, metric), format);
    results_[member.name].rows = round_with_feedback(ctx_, member.weights, format, scale, rotated ? *rotated : inputs,
                                                     member.outputs ? &*member.outputs : nullptr);
    settings_.poll();
  }
}

void LayerSolver::solve_groups(const std::string& layer, int64_t groups,
                               const std::function<Moments(int64_t)>& moments_of) {
  const Member member = read(layer);
  const Format format = member.step.target.info.format;
  const float scale = global_scale({member});
  const int64_t rows = member.weights.rows() / groups;
  std::vector<Fp4Rows> parts;
  for (int64_t group = 0; group < groups; ++group) {
    const Moments moments = moments_of(group);
    const Tensor metric = moments.gram();
    damp(metric, moments.rows(), layer);
    parts.push_back(round_with_feedback(ctx_, member.weights.slice_rows(group * rows, (group + 1) * rows), format,
                                        scale, factor_inputs(ctx_, metric, format)));
    settings_.poll();
  }
  results_[layer].rows = join_rows(parts);
}

}  // namespace halfbyte::jobs
