#include "kernels/reference/attention_rounding.h"

#include <cmath>
#include <numeric>

#include "kernels/attention_recipe.h"
#include "kernels/reference/rows.h"

namespace halfbyte::kernels::reference {
namespace {

float mean_of(const std::vector<float>& values) {
  return static_cast<float>(std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size()));
}

std::vector<float> channel_of(const Tensor& x, int64_t channel) { return x.slice_cols(channel, channel + 1).floats(); }

/// The sampled rows of the `count` heads from `first` on, which take turns.
Tensor sample_rows(const Tensor& x, int64_t first, int64_t count, int64_t head_dim) {
  Tensor samples = Tensor::empty({kMeanSamples, head_dim}, DType::f32);
  for (int64_t sample = 0; sample < kMeanSamples; ++sample) {
    const int64_t col = (first + sample % count) * head_dim;
    store_row(load_row(x.slice_cols(col, col + head_dim), sampled_row(sample, x.rows())), samples, sample);
  }
  return samples;
}

float mean_square(const std::vector<float>& values, float centre) {
  double sum = 0;
  for (const float value : values) sum += std::pow(static_cast<double>(value) - centre, 2);
  return static_cast<float>(sum / static_cast<double>(values.size()));
}

std::vector<float> rotate_and_round(const Tensor& x, int64_t rows_per_scale, float factor) {
  std::vector<float> scales;
  auto* values = x.data<float>();
  for (int64_t i = 0; i < x.size(); i += kScoreRotation) rotate_scores(values + i);
  for (int64_t first = 0; first < x.size(); first += rows_per_scale * x.cols()) {
    const int64_t count = std::min(rows_per_scale * x.cols(), x.size() - first);
    const Int8Scale scale(amax_of(values + first, count));
    for (int64_t i = first; i < first + count; ++i)
      values[i] = static_cast<float>(static_cast<int8_t>(scale.encode(values[i]))) * scale.scale * factor;
    scales.insert(scales.end(), count / x.cols(), scale.scale * factor);
  }
  return scales;
}

}  // namespace

Tensor copy_head(const Tensor& x, int64_t head, int64_t head_dim) {
  return x.slice_cols(head * head_dim, (head + 1) * head_dim).to(DType::f32).clone();
}

ScoreRounding::ScoreRounding(const Heads& heads, int64_t key_head) {
  const int64_t group = heads.query_heads() / heads.key_heads();
  const Tensor q = sample_rows(heads.q, key_head * group, group, heads.head_dim);
  const Tensor k = sample_rows(heads.k, key_head, 1, heads.head_dim);
  std::vector<float> q_squares, k_squares;
  for (int64_t d = 0; d < heads.head_dim; ++d) {
    const float mean = mean_of(channel_of(k, d));
    key_means_.push_back(RoundToBf16{}(mean));
    q_squares.push_back(mean_square(channel_of(q, d), 0));
    k_squares.push_back(mean_square(channel_of(k, d), mean));
  }
  for (int64_t d = 0; d < heads.head_dim; ++d)
    balance_.push_back(channel_balance(q_squares[d] / mean_of(q_squares), k_squares[d] / mean_of(k_squares)));
}

std::vector<float> ScoreRounding::round_queries(const Tensor& q) const {
  for (int64_t i = 0; i < q.size(); ++i) q.data<float>()[i] *= balance_[i % q.cols()];
  return rotate_and_round(q, 1, 1.0F / kScoreRotation);
}

std::vector<float> ScoreRounding::round_keys(const Tensor& k, int64_t rows_per_scale) const {
  auto* values = k.data<float>();
  for (int64_t i = 0; i < k.size(); ++i)
    values[i] = (values[i] - key_means_[i % k.cols()]) * (1 / balance_[i % k.cols()]);
  return rotate_and_round(k, rows_per_scale, 1);
}

ValueRounding::ValueRounding(const Tensor& all_values) {
  for (int64_t d = 0; d < all_values.cols(); ++d) {
    const std::vector<float> channel = channel_of(all_values, d);
    means_.push_back(mean_of(channel));
    amaxes_.push_back(amax_of(channel.data(), all_values.rows()) + std::abs(means_[d]));
  }
}

void ValueRounding::round(const Tensor& v, float weight) const {
  for (int64_t i = 0; i < v.size(); ++i) {
    const float mean = means_[i % v.cols()];
    const E4m3Scale scale(amaxes_[i % v.cols()]);
    float& value = v.data<float>()[i];
    value = decode_e4m3(encode_e4m3((value - mean) * weight * scale.inverse)) * scale.scale / weight + mean;
  }
}

void ValueRounding::restore_means(const Tensor& v) const {
  for (int64_t d = 0; d < v.cols(); ++d) {
    const float lacking = means_[d] - mean_of(channel_of(v, d));
    for (int64_t row = 0; row < v.rows(); ++row) v.row<float>(row)[d] += lacking;
  }
}

}  // namespace halfbyte::kernels::reference
