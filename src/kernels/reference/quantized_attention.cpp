#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "kernels/attention_recipe.h"
#include "kernels/reference/attention_rounding.h"
#include "kernels/reference/reference.h"
#include "kernels/reference/rows.h"

namespace halfbyte::kernels::reference {
namespace {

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
    const Tensor q = copy_head(heads.q, head, heads.head_dim);
    const Tensor k = copy_head(heads.k, key_head, heads.head_dim);
    const Tensor v = copy_head(heads.v, key_head, heads.head_dim);
    const ScoreRounding scores(heads, key_head);
    scores.round_queries(q);
    scores.round_keys(k, 1);
    if (mode == AttentionMode::int8_fp8) {
      const ValueRounding values(v);
      values.round(v);
      values.restore_means(v);
    }
    threads.run(q.rows(), [&](int64_t row, int /*worker*/) {
      attend(q.row<float>(row), k, v, mode, out.row<float>(row) + head * heads.head_dim);
    });
  }
  return out;
}

}  // namespace halfbyte::kernels::reference
