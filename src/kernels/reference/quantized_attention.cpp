#include <algorithm>
#include <cmath>

#include "kernels/attention_recipe.h"
#include "kernels/reference/reference.h"
#include "kernels/reference/rows.h"

namespace halfbyte::kernels::reference {
namespace {

/// One head in f32, [rows, head_dim].
Tensor head_of(const Tensor& x, int64_t head, int64_t head_dim) {
  return x.slice_cols(head * head_dim, (head + 1) * head_dim).to(DType::f32).clone();
}

/// Subtracts the mean of the sampled rows, and returns it.
std::vector<float> remove_mean(const Tensor& x) {
  std::vector<float> mean(x.cols());
  for (int64_t d = 0; d < x.cols(); ++d) {
    double sum = 0;
    for (int64_t sample = 0; sample < sample_count(x.rows()); ++sample)
      sum += x.row<float>(sampled_row(sample, x.rows()))[d];
    mean[d] = static_cast<float>(sum / static_cast<double>(sample_count(x.rows())));
    for (int64_t row = 0; row < x.rows(); ++row) x.row<float>(row)[d] -= mean[d];
  }
  return mean;
}

void round_to_int8(const Tensor& x, bool classes_share_scales) {
  const auto scale_of = [&](int64_t row) {
    return classes_share_scales ? row / kKeyTile * 4 + key_class(static_cast<int>(row % kKeyTile)) : row;
  };
  std::vector<float> amax(x.rows());
  for (int64_t row = 0; row < x.rows(); ++row)
    amax[scale_of(row)] = grow_amax(amax[scale_of(row)], amax_of(x.row<float>(row), x.cols()));
  for (int64_t i = 0; i < x.size(); ++i) {
    const Int8Scale scale(amax[scale_of(i / x.cols())]);
    x.data<float>()[i] = static_cast<float>(static_cast<int8_t>(scale.encode(x.data<float>()[i]))) * scale.scale;
  }
}

void round_channels_to_e4m3(const Tensor& x) {
  for (int64_t d = 0; d < x.cols(); ++d) {
    const E4m3Scale scale(amax_of(x.slice_cols(d, d + 1).floats().data(), x.rows()));
    for (int64_t row = 0; row < x.rows(); ++row) {
      float& value = x.row<float>(row)[d];
      value = decode_e4m3(encode_e4m3(value * scale.inverse)) * scale.scale;
    }
  }
}

void attend(const float* q, const Tensor& k, const Tensor& v, bool is_fp8, float* out) {
  const int64_t head_dim = k.cols();
  std::vector<double> logits(k.rows());
  for (int64_t key = 0; key < k.rows(); ++key) logits[key] = dot(q, k.row<float>(key), head_dim) / std::sqrt(head_dim);
  const double overall = *std::max_element(logits.begin(), logits.end());
  std::vector<double> sums(head_dim);
  double total = 0;
  double largest = 0;
  for (int64_t first = (k.rows() - 1) / kKeyTile * kKeyTile; first >= 0; first -= kKeyTile) {
    const int64_t end = std::min(k.rows(), first + kKeyTile);
    largest = std::max(largest, *std::max_element(logits.begin() + first, logits.begin() + end));
    for (int64_t key = first; key < end; ++key) {
      const auto weight = static_cast<float>(std::exp(logits[key] - largest));
      const double rounded = is_fp8 ? decode_e4m3(encode_e4m3(kE4m3Max * weight)) / kE4m3Max : RoundToBf16{}(weight);
      const double rescale = std::exp(largest - overall);
      total += weight * rescale;
      for (int64_t d = 0; d < head_dim; ++d) sums[d] += rounded * rescale * v.row<float>(key)[d];
    }
  }
  for (int64_t d = 0; d < head_dim; ++d) out[d] += static_cast<float>(sums[d] / total);
}

}  // namespace

Tensor quantized_attention(const Heads& heads, AttentionMode mode, ThreadPool& threads) {
  const bool is_fp8 = mode == AttentionMode::int8_fp8;
  Tensor out = Tensor::empty(heads.q.shape(), DType::f32);
  for (int64_t head = 0; head < heads.query_heads(); ++head) {
    const int64_t key_head = head / (heads.query_heads() / heads.key_heads());
    const Tensor q = head_of(heads.q, head, heads.head_dim);
    const Tensor k = head_of(heads.k, key_head, heads.head_dim);
    const Tensor v = head_of(heads.v, key_head, heads.head_dim);
    remove_mean(k);
    round_to_int8(q, false);
    round_to_int8(k, is_fp8);
    const std::vector<float> v_mean = is_fp8 ? remove_mean(v) : std::vector<float>(heads.head_dim);
    if (is_fp8) round_channels_to_e4m3(v);
    threads.run(q.rows(), [&](int64_t row, int /*worker*/) {
      float* target = out.row<float>(row) + head * heads.head_dim;
      std::copy(v_mean.begin(), v_mean.end(), target);
      attend(q.row<float>(row), k, v, is_fp8, target);
    });
  }
  return out;
}

}  // namespace halfbyte::kernels::reference
