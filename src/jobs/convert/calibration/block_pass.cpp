#include "jobs/convert/calibration/block_pass.h"

#include <algorithm>
#include <deque>
#include <numeric>

#include "core/error.h"
#include "core/transfer.h"
#include "formats/quantize.h"
#include "jobs/convert/calibration/paused_run.h"
#include "nn/expert_linear.h"
#include "ops/elementwise.h"
#include "ops/prepare.h"
#include "ops/solver.h"

namespace halfbyte::jobs {
namespace {

/// A row whose residual stream has strayed by more than this many times the median, in squares, counts for less. Such
/// rows are those with massive activations, whose errors the next norm divides away.
constexpr float kMostStray = 9;
/// Of a gate's mean square. A channel that is gated far below that does not try to correct the residual stream.
constexpr double kGateDamping = 0.25;
/// Each expert also sees the tokens of all, as if they were this many rows for each of its inputs.
constexpr double kPriorRowsPerInput = 0.5;

using Stop = PausedRun::Stop;

class BlockPass {
 public:
  BlockPass(Subject& subject, LayerSolver& solver, const std::function<void()>& poll)
      : subject_(subject), ctx_(subject.ctx()), solver_(solver), poll_(poll), scores_(subject.score_layers()) {}

  void run(Streams& streams) {
    start(source_, streams.source);
    start(quantised_, streams.quantised);
    for (bool is_first = true; !quantised_[0].has_ended(); is_first = false) {
      const Stop& stop = quantised_[0].stop();
      const PausedRun::Weights solved = stop.linear != nullptr    ? solve_linear(is_first)
                                        : stop.experts != nullptr ? solve_experts()
                                                                  : solve_grouped();
      resume(quantised_, solved);
    }
    for (size_t sample = 0; sample < source_.size(); ++sample) {
      streams.source[sample] = source_[sample].result();
      streams.quantised[sample] = quantised_[sample].result();
    }
  }

 private:
  using Runs = std::deque<PausedRun>;

  void start(Runs& runs, const std::vector<Tensor>& inputs) {
    for (int64_t sample = 0; sample < std::ssize(inputs); ++sample) {
      runs.emplace_back(ctx_, [this, sample, input = inputs[sample]](const nn::Probe& probe) {
        return subject_.run_block(sample, input, probe);
      });
    }
  }

  void resume(Runs& runs, const PausedRun::Weights& weights) const {
    for (PausedRun& run : runs) {
      run.resume(weights);
      poll_();
    }
  }

  Tensor norms_of(const Tensor& x) { return ctx_.download(ops::row_norms(ctx_, x)); }

  /// It keeps a NaN.
  float grow_largest(float largest, const Tensor& x) {
    const float own = largest_magnitude(norms_of(x).slice_cols(1, 2), ctx_.threads());
    return std::isnan(own) ? own : std::max(largest, own);
  }

  /// a - b, typed as they are.
  Tensor difference(const Tensor& a, const Tensor& b) {
    return ops::gather(ctx_, {.x = b, .scale = -1, .base = a}, ctx_.empty(a.shape(), a.dtype()));
  }

  /// What a gated output must change by for each unit that the residual stream is to change; absent without a gate.
  Tensor inverse_of(const Tensor& gate) {
    if (!gate) return {};
    std::vector<float> values = ctx_.download(gate).floats();
    const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
    const double damping = kGateDamping * squares / static_cast<double>(values.size());
    for (float& value : values) value = value == 0 ? 0 : static_cast<float>(value / (double{value} * value + damping));
    return ctx_.upload(Tensor::from(values, gate.shape()).to(gate.dtype()));
  }

  void lighten_strays(const Tensor& stray, std::vector<float>& weights) {
    const std::vector<float> squares = norms_of(stray).slice_cols(0, 1).floats();
    std::vector<float> sorted = squares;
    const auto middle = sorted.begin() + std::ssize(sorted) / 2;
    std::ranges::nth_element(sorted, middle, {}, to_bits);  // an order that a NaN cannot break
    const float most = kMostStray * *middle;
    for (size_t row = 0; row < weights.size(); ++row) {
      if (most > 0 && squares[row] > most) weights[row] *= most / squares[row];
    }
  }

  /// The output, before its bias, that would bring a sample's residual stream back to the source's. Resumes the source.
  Tensor target_of(int64_t sample, const Tensor& inverse_gate, const Tensor& bias, std::vector<float>& weights) {
    const Residual& residual = quantised_[sample].stop().residual;
    const Tensor stray = difference(source_[sample].stop().residual.base, residual.base);
    lighten_strays(stray, weights);
    const Tensor output = source_[sample].resume_for_output();
    Tensor target = ops::add_residual(ctx_, {output, inverse_gate, residual.table_rows}, stray, output);
    if (!bias) return target;
    const Tensor first_row = ctx_.upload(Tensor::zeros({target.rows()}, DType::i32));
    return ops::gather(ctx_, {.x = bias, .rows = first_row, .scale = -1, .base = target}, target);
  }

  PausedRun::Weights solve_linear(bool is_first) {
    const Stop first = quantised_[0].stop();
    HB_ASSERT(first.linear->specs() != nullptr);
    const nn::TensorTable& specs = *first.linear->specs();
    std::vector<std::string> names;
    for (const nn::TensorSpec& spec : specs) names.push_back(spec.stored_name());
    float largest = 0;
    int64_t rows = 0;
    const bool rounds = std::ranges::any_of(names, [&](const std::string& name) { return solver_.rounds(name); });
    const bool fits_stream = rounds && first.residual.base && specs.size() == 1 && specs[0].row_order.empty();
    const Tensor inverse_gate = fits_stream ? inverse_of(first.residual.gate) : Tensor();
    const Tensor bias = fits_stream ? upload(ctx_, solver_.bias(names[0])) : Tensor();
    std::optional<Moments> moments;
    if (rounds)
      moments.emplace(ctx_, first.linear->inputs(), fits_stream ? first.linear->outputs() : first.linear->inputs());
    for (int64_t sample = 0; sample < std::ssize(source_); ++sample) {
      const Tensor x = ops::materialize(ctx_, quantised_[sample].stop().x);
      largest = grow_largest(largest, x);
      rows += x.rows();
      std::vector<float> weights = subject_.row_weights(sample, is_first);
      if (moments) {
        const Tensor targets = fits_stream ? target_of(sample, inverse_gate, bias, weights)
                                           : difference(ops::materialize(ctx_, source_[sample].stop().x), x);
        moments->add(x, weights, targets);
      }
      if (!fits_stream) source_[sample].resume({});
      poll_();
    }
    for (const std::string& name : names) solver_.note_input(name, largest, rows);
    if (!moments) return {};

    using enum LayerEvidence::Targets;
    solver_.solve(names, {*moments, fits_stream ? outputs : input_drift, scores_,
                          fits_stream ? subject_.output_metric(first.residual) : Tensor()});
    std::vector<LinearWeights> parts;
    for (const nn::TensorSpec& spec : specs)
      parts.push_back(
          nn::reorder_rows(solver_.weights(spec.stored_name(), spec.shape), spec.row_order, ctx_.threads()));
    nn::Linear& layer = linears_.emplace_back(ctx_, parts);
    upload_all(ctx_, layer.tensors());
    ctx_.synchronize();
    return {.linear = &layer};
  }

  /// The rows that `part` picks from the quantised stream's stops, as one matrix.
  template <class Part>
  Tensor joined(const Part& part) {
    int64_t rows = 0;
    for (const PausedRun& run : quantised_) rows += part(run.stop()).rows();
    const Tensor first = part(quantised_[0].stop());
    Tensor all = ctx_.empty({rows, first.cols()}, first.dtype());
    rows = 0;
    for (const PausedRun& run : quantised_) {
      const Tensor own = part(run.stop());
      ctx_.copy(own, all.slice_rows(rows, rows + own.rows()));
      rows += own.rows();
    }
    return all;
  }

  // The two streams route differently, and an expert sees few rows, so experts are not refitted.
  PausedRun::Weights solve_experts() {
    nn::ExpertSource source = quantised_[0].stop().experts->source();
    const bool is_per_pair = quantised_[0].stop().routed.is_per_pair;
    resume(source_, {});
    const Tensor x = joined([](const Stop& stop) { return stop.routed.x; });
    const Tensor choices = ctx_.download(joined([](const Stop& stop) { return stop.routed.choices; }));
    std::vector<std::vector<int32_t>> rows(source.experts);
    for (int32_t pair = 0; pair < choices.size(); ++pair)
      rows.at(choices.data<int32_t>()[pair])
          .push_back(is_per_pair ? pair : static_cast<int32_t>(pair / choices.cols()));
    // Runtimes quantise the input once for all experts.
    const float largest = grow_largest(0, x);
    for (int64_t index = 0; index < std::ssize(source.names); ++index)
      solver_.note_input(source.names[index], largest, std::ssize(rows[index / source.parts]));
    if (std::ranges::none_of(source.names, [&](const std::string& name) { return solver_.rounds(name); })) return {};

    std::optional<Moments> of_all;
    if (!is_per_pair) of_all.emplace(ctx_, source.cols).add(x);
    std::vector<QuantMatrix> matrices;
    for (int64_t expert = 0; expert < source.experts; ++expert) {
      Moments moments(ctx_, source.cols);
      moments.add_rows(x, rows[expert]);
      if (of_all)
        moments.add_prior(*of_all, std::min(of_all->rows(), kPriorRowsPerInput * static_cast<double>(source.cols)));
      const auto first = source.names.begin() + expert * source.parts;
      const std::vector<std::string> names(first, first + source.parts);
      solver_.solve(names, {moments});
      for (const std::string& name : names)
        matrices.push_back(solver_.weights(name, {source.rows, source.cols}).matrix);
    }
    source.format = matrices[0].format;
    source.matrix_bytes = 0;
    source.stored = nullptr;
    for (const QuantMatrix& matrix : matrices) {
      if (matrix.format != source.format) source.format = Format::dense;
      source.matrix_bytes = std::max(source.matrix_bytes, matrix.bytes());
    }
    source.read = [matrices = std::move(matrices), parts = source.parts](
                      Context& /*ctx*/, int64_t expert, int64_t part) { return matrices[expert * parts + part]; };
    return {.experts = &experts_.emplace_back(ctx_, source, nullptr)};
  }

  PausedRun::Weights solve_grouped() {
    const nn::TensorSpec& spec = *quantised_[0].stop().grouped;
    const std::string& name = spec.stored_name();
    const int64_t cols = spec.shape[1];
    resume(source_, {});
    const Tensor x = joined([](const Stop& stop) { return stop.x.x; });
    solver_.note_input(name, grow_largest(0, x), x.rows());
    if (!solver_.rounds(name)) return {};
    solver_.solve_groups(name, x.cols() / cols, [&](int64_t group) {
      Moments moments(ctx_, cols);
      moments.add(x.slice_cols(group * cols, (group + 1) * cols));
      return moments;
    });
    // Dense, because a group need not be whole tiles.
    const Tensor values = solver_.weights(name, spec.shape).matrix.dequantize(ctx_.threads());
    return {.grouped = &grouped_.emplace_back(QuantMatrix::dense(values.to(ctx_.dtype())).to(ctx_.device()))};
  }

  Subject& subject_;
  Context& ctx_;
  LayerSolver& solver_;
  const std::function<void()>& poll_;
  std::optional<models::ScoreLayers> scores_;
  // Before the runs, which refer to them.
  std::deque<nn::Linear> linears_;
  std::deque<nn::ExpertLinear> experts_;
  std::deque<QuantMatrix> grouped_;
  Runs source_;
  Runs quantised_;
};

}  // namespace

void pass_block(Subject& subject, LayerSolver& solver, Streams& streams, const std::function<void()>& poll) {
  BlockPass pass(subject, solver, poll);
  pass.run(streams);
  subject.ctx().synchronize();
}

}  // namespace halfbyte::jobs
