#include "verify/lane.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/random.h"
#include "verify/tally.h"

namespace halfbyte::jobs::compare {
namespace {

/// A few units in f32's last place: all that a reciprocal in place of a division changes.
constexpr float kNudge = 0x1p-21F;
/// Moving every tie is the worst case and not a sample, so it takes next to none of the verdict's margin.
constexpr float kShareOfTies = 0.45F;
/// Hopper's FP8 tensor cores keep about 14 bits of a sum between promotions to f32.
constexpr double kFp8SumNoise = 0x1p-11;

/// Axes of extent 1 do not count, and a row may be split into heads.
bool fits(const Shape& shape, int64_t rows, int64_t cols) {
  const auto first = std::ranges::find_if(shape, [](int64_t extent) { return extent != 1; });
  return element_count(shape) == rows * cols && (rows == 1 || *first == rows);
}

}  // namespace

Bench::Bench(const Graph& graph, const io::TraceSource& captures, std::string prefix)
    : graph_(graph), captures_(captures), prefix_(std::move(prefix)) {
  for (const Step& step : graph.steps) {
    const io::TraceStage* found = stage(step.name);
    if (found == nullptr) continue;
    require(fits(found->shape, graph.rows(), graph.cols(step)), found->where, " has the shape ", found->shape,
            ", but the model gives ", step.name, " the shape ", Shape{graph.rows(), graph.cols(step)});
    require(step_noise(found->dtype) > 0, found->where, " is ", name_of(found->dtype), ", not floating-point");
  }
}

Tensor Bench::captured(const std::string& step) {
  Tensor& kept = captured_[step];
  if (kept) return kept;
  const Tensor rows = captures_.rows(prefix_ + step, 0, stage(step)->rows());
  return kept = rows.reshape({graph_.rows(), rows.size() / graph_.rows()});
}

void Bench::keep_captured(const std::set<std::string>& steps) {
  std::erase_if(captured_, [&](const auto& entry) { return !steps.contains(entry.first); });
}

Tensor Bench::compute(Context& ctx, const Step& step, const std::vector<Tensor>& inputs, const Arithmetic& arithmetic,
                      Mistake mistake) {
  const auto is_same = [](const Tensor& first, const Tensor& second) { return first.data() == second.data(); };
  for (const Result& result : results_) {
    if (result.ctx == &ctx && result.step == &step && result.arithmetic == arithmetic && result.mistake == mistake &&
        std::ranges::equal(result.inputs, inputs, is_same)) {
      return result.value;
    }
  }
  const Tensor value = compare::compute(ctx, graph_, step, inputs, arithmetic, mistake);
  results_.push_back({&ctx, &step, inputs, arithmetic, mistake, value});
  return value;
}

void Lane::keep(const std::set<std::string>& steps) {
  // Later steps read the capture of a stage that is fed, not this lane's output.
  std::erase_if(outputs_,
                [&](const auto& entry) { return !steps.contains(entry.first) || plan_.fed.contains(entry.first); });
}

Tensor Lane::input(const std::string& name) {
  if (plan_.fed.contains(name)) return bench_.captured(name);
  const Step* step = bench_.graph().find(name);
  return step != nullptr ? output(*step) : bench_.graph().given.at(name);
}

Tensor Lane::output(const Step& step) {
  if (const auto found = outputs_.find(step.name); found != outputs_.end()) return found->second;
  std::vector<Tensor> inputs;
  inputs.reserve(step.inputs.size());
  for (const std::string& name : step.inputs) inputs.push_back(input(name));
  const Mistake mistake = plan_.mistaken.contains(step.name) ? plan_.mistake : Mistake::none;
  return outputs_[step.name] = is_noisy_ ? noisy_output(step, inputs, mistake)
                                         : bench_.compute(ctx_, step, inputs, plan_.arithmetic, mistake);
}

Tensor Lane::noisy_output(const Step& step, std::vector<Tensor> inputs, Mistake mistake) {
  const Numbers& numbers = plan_.arithmetic.numbers;
  if (step.kind == Step::Kind::linear) return noisy_linear(step, inputs[0], mistake);
  double noise = step_noise(numbers.dtype);
  if (step.kind == Step::Kind::attention) {
    // Errors in the logits grow with their size, whether from 8-bit operands or from rounding the logits themselves.
    for (const int operand : {0, 1})
      inputs[operand] =
          perturb(inputs[operand], std::hypot(noise, score_noise(numbers.attention)), step.inputs[operand]);
    noise = std::hypot(noise, mixing_noise(numbers.attention));
  }
  if (step.kind == Step::Kind::delta) {
    // The convolution's results are rounded, and tensor cores round the state and two more operands on the way.
    for (const int operand : {0, 1}) inputs[operand] = perturb(inputs[operand], noise, step.inputs[operand]);
    noise *= 2;
  }
  return perturb(bench_.compute(ctx_, step, inputs, plan_.arithmetic, mistake), noise, step.name);
}

Tensor Lane::noisy_linear(const Step& step, Tensor x, Mistake mistake) {
  const Arithmetic& arithmetic = plan_.arithmetic;
  const Numbers& numbers = arithmetic.numbers;
  const auto uses = [&](Recipe recipe) {
    return std::ranges::any_of(step.parts, [&](const LinearWeights& part) {
      return can_quantize(part) && recipe_of(part, numbers, mistake) == recipe;
    });
  };
  const bool is_quantized = std::ranges::any_of(step.parts, can_quantize) && !uses(Recipe::wide);
  const bool is_fed = plan_.fed.contains(step.inputs[0]);
  // Any difference in an input may move a code. In f32 that is too rare for one sample to show, so take bf16's rate.
  if (is_quantized && !is_fed && numbers.dtype == DType::f32) x = perturb(x, step_noise(DType::bf16), "input");

  double noise = step_noise(numbers.dtype);
  if (uses(Recipe::wide) && mistake != Mistake::wide_input) noise = std::hypot(noise, quantizing_noise(numbers));
  if (uses(Recipe::e4m3_token)) noise = std::hypot(noise, kFp8SumNoise);
  if (uses(Recipe::int8_hadamard)) {
    // The order of the rotation's sums may move a code in a row. A step is sqrt(12) of the RMS error that it leaves.
    const double step_size = quantizing_noise({DType::f32, Precision::w4a8, Recipe::int8_block}) * std::sqrt(12.0);
    noise = std::hypot(noise, step_size / std::sqrt(static_cast<double>(x.cols())));
  }
  const Tensor y = bench_.compute(ctx_, step, {x}, arithmetic, mistake);
  Tensor noisy = perturb(y, noise, step.name);
  if (!uses(Recipe::nvfp4) || !is_fed || !arithmetic.may_move_ties) return noisy;
  for (const float nudge : {1 - kNudge, 1 + kNudge}) {
    const Tensor moved = compute(ctx_, bench_.graph(), step, {x}, arithmetic, mistake, nudge);
    for (int64_t i = 0; i < y.size(); ++i)
      noisy.data<float>()[i] += kShareOfTies * (moved.data<float>()[i] - y.data<float>()[i]);
  }
  return noisy;
}

// Each element moves by exactly its RMS error, up or down, so that no floor is raised by an unlucky draw.
Tensor Lane::perturb(const Tensor& x, double relative, std::string_view seed) const {
  const Random random = Random(0).fork(cat(seed, relative));
  Tensor out = Tensor::empty(x.shape(), DType::f32);
  ctx_.threads().run(x.rows(), [&](int64_t row, int /*worker*/) {
    const auto* values = x.row<float>(row);
    const double usual = mean_square(values, x.cols());
    for (int64_t col = 0; col < x.cols(); ++col) {
      const double value = values[col];
      const double error = relative * std::sqrt((value * value + usual) / 2);
      out.row<float>(row)[col] =
          static_cast<float>(value + (random.bits(row * x.cols() + col) % 2 == 0 ? error : -error));
    }
  });
  return out;
}

}  // namespace halfbyte::jobs::compare
