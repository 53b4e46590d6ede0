#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "kernels/attention_recipe.h"
#include "kernels/reference/reference.h"
#include "kernels/reference/rows.h"

namespace halfbyte::kernels::reference {
namespace {

/// One head in f32, [rows, head_dim].
Tensor head_of(const Tensor& x, int64_t head, int64_t head_dim) {
  return x.slice_cols(head * head_dim, (head + 1) * head_dim).to(DType::f32).clone();
}

void subtract_sampled_mean(const Tensor& k) {
  const int64_t samples = sample_count(k.rows());
  for (int64_t d = 0; d < k.cols(); ++d) {
    double sum = 0;
    for (int64_t sample = 0; sample < samples; ++sample) sum += k.row<float>(sampled_row(sample, k.rows()))[d];
    for (int64_t row = 0; row < k.rows(); ++row)
      k.row<float>(row)[d] -= static_cast<float>(sum / static_cast<double>(samples));
  }
}

void round_rows_to_int8(const Tensor& x) {
  for (int64_t row = 0; row < x.rows(); ++row) {
    auto* values = x.row<float>(row);
    const Int8Scale scale(amax_of(values, x.cols()));
    for (int64_t d = 0; d < x.cols(); ++d)
      values[d] = static_cast<float>(static_cast<int8_t>(scale.encode(values[d]))) * scale.scale;
  }
}

float mean_of(const std::vector<float>& values) {
  return static_cast<float>(std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size()));
}

void round_channels_to_e4m3(const Tensor& v) {
  for (int64_t d = 0; d < v.cols(); ++d) {
    std::vector<float> channel = v.slice_cols(d, d + 1).floats();
    const float mean = mean_of(channel);
    const E4m3Scale scale(amax_of(channel.data(), v.rows()) + std::abs(mean));
    for (float& value : channel) value = decode_e4m3(encode_e4m3((value - mean) * scale.inverse)) * scale.scale;
    const float lacking = mean - mean_of(channel);
    for (int64_t row = 0; row < v.rows(); ++row) v.row<float>(row)[d] = channel[row] + lacking;
  }
}

/// Unnormalised weights for base-2 logits. As in exact attention, their rounding to bf16 is left out.
std::vector<double> exact_weights(std::vector<double> logits) {
  const double largest = *std::max_element(logits.begin(), logits.end());
  for (double& logit : logits) logit = std::exp2(logit - largest);
  return logits;
}

std::vector<double> e4m3_weights(const std::vector<double>& logits) {
  const auto keys = std::ssize(logits);
  const double overall = *std::max_element(logits.begin(), logits.end());
  std::vector<double> weights(keys);
  double offset = 0;
  for (int64_t first = (keys - 1) / kKeyTile * kKeyTile, done = 0; first >= 0; first -= kKeyTile, ++done) {
    const int64_t end = std::min(keys, first + kKeyTile);
    const double peak =
        std::rint(kBytesPerDoubling * std::max(0.0, *std::max_element(logits.begin() + first, logits.begin() + end)));
    if (done % kTilesPerWindow == 0 || peak + offset > kHighestByte) offset = kPeakByte - peak;
    for (int64_t key = first; key < end; ++key) {
      const auto byte = static_cast<uint8_t>(std::max(0.0, std::rint(kBytesPerDoubling * logits[key] + offset)));
      weights[key] = decode_e4m3(byte) * std::exp2(-offset / kBytesPerDoubling - overall);
    }
  }
  return weights;
}

void attend(const float* q, const Tensor& k, const Tensor& v, AttentionMode mode, float* out) {
  std::vector<double> logits(k.rows());
  for (int64_t key = 0; key < k.rows(); ++key)
    logits[key] = dot(q, k.row<float>(key), k.cols()) * std::numbers::log2e / std::sqrt(k.cols());
  const std::vector<double> weights = mode == AttentionMode::int8_fp8 ? e4m3_weights(logits) : exact_weights(logits);
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  std::vector<double> sums(v.cols());
  for (int64_t key = 0; key < k.rows(); ++key) {
    const auto* value = v.row<float>(key);
    for (int64_t d = 0; d < v.cols(); ++d) sums[d] += weights[key] * value[d];
  }
  for (int64_t d = 0; d < v.cols(); ++d) out[d] = static_cast<float>(sums[d] / total);
}

}  // namespace

Tensor quantized_attention(const Heads& heads, AttentionMode mode, ThreadPool& threads) {
  Tensor out = Tensor::empty(heads.q.shape(), DType::f32);
  for (int64_t head = 0; head < heads.query_heads(); ++head) {
    const int64_t key_head = head / (heads.query_heads() / heads.key_heads());
    const Tensor q = head_of(heads.q, head, heads.head_dim);
    const Tensor k = head_of(heads.k, key_head, heads.head_dim);
    const Tensor v = head_of(heads.v, key_head, heads.head_dim);
    subtract_sampled_mean(k);
    round_rows_to_int8(q);
    round_rows_to_int8(k);
    if (mode == AttentionMode::int8_fp8) round_channels_to_e4m3(v);
    threads.run(q.rows(), [&](int64_t row, int /*worker*/) {
      attend(q.row<float>(row), k, v, mode, out.row<float>(row) + head * heads.head_dim);
    });
  }
  return out;
}

}  // namespace halfbyte::kernels::reference
