#include "formats/rotate_pairs.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>
#include <numeric>

#include "core/error.h"

namespace halfbyte {
namespace {

void turn(float& first, float& second, float cosine, float sine) {
  const float turned = cosine * first + sine * second;
  second = cosine * second - sine * first;
  first = turned;
}

void fill_uniform(const Tensor& tensor, const Random& random, double centre, double reach) {
  auto* values = tensor.data<float>();
  for (int64_t i = 0, size = tensor.size(); i < size; ++i)
    values[i] = static_cast<float>(centre + reach * (2 * random.uniform(i) - 1));
}

}  // namespace

bool same_rotation(const PairRotation& a, const PairRotation& b) {
  if (!a || !b) return !a && !b;
  return a.pairs.shape() == b.pairs.shape() && a.channel_scales.floats() == b.channel_scales.floats() &&
         a.theta.floats() == b.theta.floats() && a.pairs.floats() == b.pairs.floats();
}

PairRotation slice_rotation(const PairRotation& rotation, int64_t begin, int64_t end) {
  HB_ASSERT(begin % kRotationGroup == 0 && end % kRotationGroup == 0);
  return {rotation.pairs.slice_cols(begin, end).clone(), rotation.theta.slice_cols(begin / 2, end / 2).clone(),
          rotation.channel_scales.slice_rows(begin, end).clone()};
}

PairRotation draw_pairs(const Random& random, int64_t rounds, int64_t cols) {
  HB_ASSERT(cols % kRotationGroup == 0);
  const Tensor pairs = Tensor::empty({rounds, cols}, DType::i16);
  for (int64_t begin = 0; begin < pairs.size(); begin += kRotationGroup) {
    int16_t* group = pairs.data<int16_t>() + begin;
    std::iota(group, group + kRotationGroup, int16_t{0});
    // std::shuffle would give other pairs with another standard library.
    for (uint64_t last = 1; last < kRotationGroup; ++last)
      std::swap(group[last], group[(random.bits(begin + last) >> 32) * (last + 1) >> 32]);
  }
  return {pairs, Tensor::zeros({rounds, cols / 2}, DType::f32), Tensor::from(std::vector<float>(cols, 1))};
}

PairRotation draw_rotation(const Random& random, int64_t rounds, int64_t cols) {
  const PairRotation rotation = draw_pairs(random.fork("pairs"), rounds, cols);
  fill_uniform(rotation.theta, random.fork("theta"), 0, std::numbers::pi);
  fill_uniform(rotation.channel_scales, random.fork("channel_scales"), 1, 0.25);
  return round_for_storage(rotation);
}

PairRotation round_for_storage(const PairRotation& rotation) {
  return {rotation.pairs, rotation.theta.to(DType::f16).to(DType::f32),
          rotation.channel_scales.to(DType::f16).to(DType::f32)};
}

WeightRotator::WeightRotator(const PairRotation& rotation) : scales_(rotation.channel_scales.floats()) {
  turns_.reserve(rotation.theta.size());
  for (int32_t group = 0; group < rotation.cols(); group += kRotationGroup) {
    for (int64_t round = 0; round < rotation.rounds(); ++round) {
      const auto* pairs = rotation.pairs.row<int16_t>(round);
      for (int32_t k = group; k < group + kRotationGroup; k += 2) {
        const float angle = rotation.theta.row<float>(round)[k / 2];
        turns_.push_back({group + pairs[k], group + pairs[k + 1], std::cos(angle), std::sin(angle)});
      }
    }
  }
}

void WeightRotator::rotate(const Tensor& weights, ThreadPool& threads) const {
  HB_ASSERT(weights.dtype() == DType::f32 && weights.cols() == std::ssize(scales_));
  threads.run(weights.rows(), [&](int64_t row, int /*worker*/) {
    auto* values = weights.row<float>(row);
    std::transform(values, values + weights.cols(), scales_.begin(), values, std::divides<>());
    for (const Turn& next : turns_) turn(values[next.first], values[next.second], next.cosine, next.sine);
  });
}

void WeightRotator::unrotate(const Tensor& weights, ThreadPool& threads) const {
  HB_ASSERT(weights.dtype() == DType::f32 && weights.cols() == std::ssize(scales_));
  threads.run(weights.rows(), [&](int64_t row, int /*worker*/) {
    auto* values = weights.row<float>(row);
    for (auto last = turns_.rbegin(); last != turns_.rend(); ++last)
      turn(values[last->first], values[last->second], last->cosine, -last->sine);
    std::transform(values, values + weights.cols(), scales_.begin(), values, std::multiplies<>());
  });
}

}  // namespace halfbyte
