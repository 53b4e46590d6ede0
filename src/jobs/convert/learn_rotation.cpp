#include "jobs/convert/learn_rotation.h"

#include <algorithm>
#include <cmath>
#include <memory>

#include "core/error.h"
#include "formats/rotate_pairs.h"
#include "jobs/convert/rotation_loss.h"
#include "nn/adamw.h"

namespace halfbyte::jobs {
namespace {

constexpr int64_t kBatchRows = 128;
constexpr int64_t kMostJudgedRows = 1024;
constexpr int64_t kGroupsPerPoll = 4;  // for each thread
/// Of the mean second moment, added to every channel's: one that was silent in the calibration may not always be.
constexpr float kDamping = 0.01F;
/// Keeps the channel scales well inside f16's normal range.
constexpr float kLargestLogAlpha = 6;

nn::AdamWSettings optimiser_for(int64_t steps) {
  return {.learning_rate = 0.05,
          .beta2 = 0.95,
          .eps = 1e-10,
          .weight_decay = 0.01,
          .warmup_steps = steps / 20,
          .total_steps = steps,
          .final_fraction = 0.05};
}

Tensor damped_moments(const Tensor& all, int64_t group) {
  const Shape shape{kRotationGroup, kRotationGroup};
  const Tensor moments =
      all ? all.slice_rows(group, group + 1).reshape(shape).clone() : Tensor::zeros(shape, DType::f32);
  float mean = 0;
  for (int k = 0; k < kRotationGroup; ++k) mean += moments.row<float>(k)[k] / kRotationGroup;
  const float added = all ? kDamping * mean : 1;
  for (int k = 0; k < kRotationGroup; ++k) moments.row<float>(k)[k] += added;
  return moments;
}

/// Brings the largest value near 1, so that the loss stays within f32, and returns the divisor. Being a power of two,
/// that changes no rounding.
double normalise(const Tensor& matrix) {
  const std::span values(matrix.data<float>(), static_cast<size_t>(matrix.size()));
  float largest = 0;
  for (const float value : values) largest = std::max(largest, std::abs(value));
  const double inverse = largest == 0 ? 1 : std::ldexp(1.0, -std::ilogb(largest));
  for (float& value : values) value = static_cast<float>(value * inverse);
  return 1 / inverse;
}

/// `count` rows, or all if there are no more, evenly spaced from a point that `offset` in [0, 1) picks.
std::vector<int64_t> spaced_rows(int64_t rows, int64_t count, double offset) {
  std::vector<int64_t> chosen(std::min(rows, count));
  const auto shift = static_cast<int64_t>(offset * static_cast<double>(rows));
  for (int64_t i = 0; i < std::ssize(chosen); ++i) chosen[i] = (i * rows + shift) / std::ssize(chosen);
  return chosen;
}

GroupParameters descend(RotationLoss& loss, int64_t rows, int64_t steps, double first_loss, bool learns_scales,
                        const Random& random) {
  const GroupParameters parameters = GroupParameters::zeros(kMostRotationRounds);
  const GroupParameters gradient = GroupParameters::zeros(kMostRotationRounds);
  nn::AdamWSettings settings = optimiser_for(steps);
  settings.eps *= first_loss;  // so that the size of the weights and inputs has no say
  nn::AdamW optimiser({parameters.theta, parameters.log_alpha}, settings);
  for (int64_t step = 0; step < steps; ++step) {
    loss(parameters, spaced_rows(rows, kBatchRows, random.uniform(step)), &gradient);
    if (!learns_scales) std::fill_n(gradient.log_alpha.data<float>(), kRotationGroup, 0.0F);
    optimiser.step({gradient.theta, gradient.log_alpha});
    for (float& value : std::span(parameters.log_alpha.data<float>(), kRotationGroup))
      value = std::clamp(value, -kLargestLogAlpha, kLargestLogAlpha);
  }
  return parameters;
}

struct GroupLosses {
  double signal = 0;
  double before = 0;
  double after = 0;
};

GroupLosses learn_group(const Tensor& weights, const Tensor& moments, int64_t group, int64_t steps,
                        const Random& random, const PairRotation& rotation) {
  const int64_t begin = group * kRotationGroup;
  const int64_t end = begin + kRotationGroup;
  const Tensor own_weights = weights.slice_cols(begin, end).clone();
  const Tensor own_moments = damped_moments(moments, group);
  const double unit = std::pow(normalise(own_weights), 2) * normalise(own_moments);
  const auto loss = std::make_unique<RotationLoss>(own_weights, rotation.pairs.slice_cols(begin, end), own_moments);
  const std::vector<int64_t> judged = spaced_rows(weights.rows(), kMostJudgedRows, 0);
  const double before = (*loss)(GroupParameters::zeros(kMostRotationRounds), judged);
  GroupLosses losses{unit * loss->signal(judged), unit * before, unit * before};
  if (before == 0) return losses;
  // Blind to the inputs, scales would shrink the largest weights, whose channels tend to matter most.
  const bool learns_scales = static_cast<bool>(moments);
  const GroupParameters learned = descend(*loss, weights.rows(), steps, before, learns_scales, random.fork(cat(group)));
  if (const double after = (*loss)(learned, judged); after < before) {
    losses.after = unit * after;
    copy(learned.theta, rotation.theta.slice_cols(begin / 2, end / 2));
    for (int k = 0; k < kRotationGroup; ++k)
      rotation.channel_scales.data<float>()[begin + k] = std::exp(-learned.log_alpha.data<float>()[k]);
  }
  return losses;
}

}  // namespace

Tensor empty_moments(int64_t cols) {
  return Tensor::zeros({cols / kRotationGroup, kRotationGroup, kRotationGroup}, DType::f32);
}

void add_moments(const Tensor& x, const Tensor& moments, ThreadPool& threads) {
  HB_ASSERT(x.dtype() == DType::f32 && x.cols() == moments.rows() * kRotationGroup);
  threads.run(moments.rows(), [&](int64_t group, int /*worker*/) {
    // Summed apart first, so that a long calibration does not add small products to large totals.
    std::vector<float> sums(moments.cols());
    for (int64_t row = 0; row < x.rows(); ++row) {
      const float* values = x.row<float>(row) + group * kRotationGroup;
      for (int64_t i = 0; i < kRotationGroup; ++i) {
        const float value = values[i];
        for (int64_t k = 0; k < kRotationGroup; ++k) sums[i * kRotationGroup + k] += value * values[k];
      }
    }
    std::transform(sums.begin(), sums.end(), moments.row<float>(group), moments.row<float>(group), std::plus<>());
  });
}

LearnedRotation learn_rotation(const Tensor& weights, const Tensor& moments, int64_t steps, const Random& random,
                               ThreadPool& threads, const std::function<void()>& poll) {
  const int64_t groups = weights.cols() / kRotationGroup;
  HB_ASSERT(weights.dtype() == DType::f32 && (!moments || moments.rows() == groups));
  const PairRotation rotation = draw_pairs(random.fork("pairs"), kMostRotationRounds, weights.cols());
  std::vector<GroupLosses> losses(groups);
  const int64_t batch = kGroupsPerPoll * threads.size();
  for (int64_t first = 0; first < groups; first += batch) {
    threads.run(std::min(batch, groups - first), [&](int64_t index, int /*worker*/) {
      losses[first + index] = learn_group(weights, moments, first + index, steps, random, rotation);
    });
    if (poll) poll();
  }
  GroupLosses total;
  for (const GroupLosses& group : losses)
    total = {total.signal + group.signal, total.before + group.before, total.after + group.after};
  const auto relative = [&](double loss) { return loss == 0 ? 0 : std::sqrt(loss / total.signal); };
  return {round_for_storage(rotation), relative(total.before), relative(total.after)};
}

}  // namespace halfbyte::jobs
