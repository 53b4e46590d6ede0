#include "jobs/convert/rotation_loss.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "formats/quantize.h"

namespace halfbyte::jobs {
namespace {

template <class Channel>
void turn_channels(Channel& first, Channel& second, float cosine, float sine) {
  for (size_t q = 0; q < first.size(); ++q) {
    const auto turned = cosine * first[q] + sine * second[q];
    second[q] = cosine * second[q] - sine * first[q];
    first[q] = turned;
  }
}

template <class Channel>
float dot(const Channel& a, const Channel& b) {
  typename Channel::value_type sum{};
  for (size_t q = 0; q < a.size(); ++q) sum += a[q] * b[q];
  return (sum[0] + sum[1]) + (sum[2] + sum[3]);
}

template <class Visit>
void for_each_strip(std::span<const int64_t> rows, size_t strip_rows, const Visit& visit) {
  for (size_t first = 0; first < rows.size(); first += strip_rows)
    visit(rows.subspan(first, std::min(strip_rows, rows.size() - first)));
}

}  // namespace

GroupParameters GroupParameters::zeros(int64_t rounds) {
  return {Tensor::zeros({rounds, kRotationGroup / 2}, DType::f32), Tensor::zeros({kRotationGroup}, DType::f32)};
}

RotationLoss::RotationLoss(Tensor weights, Tensor pairs, Tensor moments)
    : weights_(std::move(weights)), pairs_(std::move(pairs)), moments_(std::move(moments)) {
  HB_ASSERT(weights_.cols() == kRotationGroup && pairs_.cols() == kRotationGroup &&
            moments_.size() == int64_t{kRotationGroup} * kRotationGroup);
}

double RotationLoss::operator()(const GroupParameters& parameters, std::span<const int64_t> rows,
                                const GroupParameters* gradient) {
  set(parameters);
  if (gradient != nullptr) {
    for (const Tensor& part : {gradient->theta, gradient->log_alpha})
      std::fill_n(part.data<float>(), part.size(), 0.0F);
  }
  double loss = 0;
  for_each_strip(rows, kStripRows, [&](std::span<const int64_t> some) {
    load(some, values_);
    scale(values_, /*divides=*/false);
    rotate(values_, /*inverse=*/false);
    find_rounding_errors();
    rotate(errors_, /*inverse=*/true);
    scale(errors_, /*divides=*/true);
    loss += weigh_errors();
    if (gradient != nullptr) backward(*gradient);
  });
  return loss;
}

double RotationLoss::signal(std::span<const int64_t> rows) {
  double sum = 0;
  for_each_strip(rows, kStripRows, [&](std::span<const int64_t> some) {
    load(some, errors_);
    sum += weigh_errors();
  });
  return sum;
}

void RotationLoss::set(const GroupParameters& parameters) {
  turns_.clear();
  for (int64_t round = 0; round < pairs_.rows(); ++round) {
    const auto* pairs = pairs_.row<int16_t>(round);
    for (int k = 0; k < kRotationGroup; k += 2) {
      const float angle = parameters.theta.row<float>(round)[k / 2];
      turns_.push_back({pairs[k], pairs[k + 1], std::cos(angle), std::sin(angle)});
    }
  }
  for (int k = 0; k < kRotationGroup; ++k) alpha_[k] = std::exp(parameters.log_alpha.data<float>()[k]);
}

// Lanes without a row hold zeros, which add nothing to the loss or the gradient.
void RotationLoss::load(std::span<const int64_t> rows, Strip& strip) const {
  if (std::ssize(rows) < kStripRows) strip = {};
  for (size_t r = 0; r < rows.size(); ++r) {
    const auto* row = weights_.row<float>(rows[r]);
    for (int k = 0; k < kRotationGroup; ++k) strip[k][r / 4][r % 4] = row[k];
  }
}

void RotationLoss::scale(Strip& strip, bool divides) const {
  for (int k = 0; k < kRotationGroup; ++k) {
    const float factor = divides ? 1 / alpha_[k] : alpha_[k];
    for (Quad& quad : strip[k]) quad *= factor;
  }
}

void RotationLoss::rotate(Strip& strip, bool inverse) const {
  for (size_t step = 0; step < turns_.size(); ++step) {
    const Turn turn = turns_[inverse ? turns_.size() - 1 - step : step];
    turn_channels(strip[turn.first], strip[turn.second], turn.cosine, inverse ? -turn.sine : turn.sine);
  }
}

void RotationLoss::find_rounding_errors() {
  std::array<std::array<float, kRotationGroup>, 4> rows{};
  for (int64_t q = 0; q < kQuads; ++q) {
    for (int k = 0; k < kRotationGroup; ++k) {
      for (int lane = 0; lane < 4; ++lane) rows[lane][k] = values_[k][q][lane];
    }
    for (auto& row : rows) round_to_mxfp4(row.data(), kRotationGroup);
    for (int k = 0; k < kRotationGroup; ++k)
      errors_[k][q] = Quad{rows[0][k], rows[1][k], rows[2][k], rows[3][k]} - values_[k][q];
  }
}

double RotationLoss::weigh_errors() {
  double loss = 0;
  for (int64_t i = 0; i < kRotationGroup; ++i) {
    const float* moments = moments_.data<float>() + i * kRotationGroup;
    Channel sum{};
    for (int k = 0; k < kRotationGroup; ++k) {
      for (int64_t q = 0; q < kQuads; ++q) sum[q] += moments[k] * errors_[k][q];
    }
    for (int64_t q = 0; q < kQuads; ++q) slopes_[i][q] = 2 * sum[q];
    loss += dot(slopes_[i], errors_[i]) / 2;
  }
  return loss;
}

// A turn is orthogonal, so undoing it gives both its input and the slopes by that input: nothing was saved.
void RotationLoss::back_through_rounds(Strip& values, bool inverse, float* theta_gradient) {
  const float sign = inverse ? -1 : 1;
  for (size_t step = 0; step < turns_.size(); ++step) {
    const size_t slot = inverse ? step : turns_.size() - 1 - step;
    const auto [i, j, cosine, sine] = turns_[slot];
    theta_gradient[slot] += sign * (dot(slopes_[i], values[j]) - dot(slopes_[j], values[i]));
    turn_channels(values[i], values[j], cosine, -sign * sine);
    turn_channels(slopes_[i], slopes_[j], cosine, -sign * sine);
  }
}

// A block's d is proportional to its largest magnitude, so that element takes the whole block's slope.
void RotationLoss::back_through_maxima() {
  for (int begin = 0; begin < kRotationGroup; begin += kMxBlock) {
    for (int64_t q = 0; q < kQuads; ++q) {
      Quad total{};
      Quad largest{};
      for (int k = begin; k < begin + kMxBlock; ++k) {
        const Quad value = values_[k][q];
        total += slopes_[k][q] * errors_[k][q];
        largest = value * value > largest * largest ? value : largest;
      }
      const Quad slope = largest == 0 ? Quad{} : total / largest;
      for (int k = begin; k < begin + kMxBlock; ++k) slopes_[k][q] = values_[k][q] == largest ? slope : Quad{};
    }
  }
}

void RotationLoss::backward(const GroupParameters& gradient) {
  auto* by_log_alpha = gradient.log_alpha.data<float>();
  for (int k = 0; k < kRotationGroup; ++k) by_log_alpha[k] -= dot(slopes_[k], errors_[k]);
  scale(slopes_, /*divides=*/true);
  scale(errors_, /*divides=*/false);
  back_through_rounds(errors_, /*inverse=*/true, gradient.theta.data<float>());
  back_through_maxima();
  back_through_rounds(values_, /*inverse=*/false, gradient.theta.data<float>());
  for (int k = 0; k < kRotationGroup; ++k) by_log_alpha[k] += dot(slopes_[k], values_[k]);
}

}  // namespace halfbyte::jobs
