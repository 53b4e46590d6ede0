// Attention's operands for tests.
#pragma once

#include <cmath>

#include "support/support.h"

namespace halfbyte::test {

/// Views of [q | k | v].
inline Heads split_heads(const Tensor& qkv, int64_t query_heads, int64_t key_heads) {
  const int64_t head_dim = qkv.cols() / (query_heads + 2 * key_heads);
  const int64_t k_begin = query_heads * head_dim;
  const int64_t v_begin = k_begin + key_heads * head_dim;
  return {qkv.slice_cols(0, k_begin), qkv.slice_cols(k_begin, v_begin), qkv.slice_cols(v_begin, qkv.cols()), head_dim};
}

inline HeadTransform random_transform(int64_t rows, int64_t head_dim, int64_t pairs, bool has_norm, Device device) {
  HeadTransform transform{.eps = 1e-2F};
  if (has_norm) {
    transform.q_gain = random_normal({head_dim}, DType::f32, 1, 1).to(device);
    transform.k_gain = random_normal({head_dim}, DType::f32, 2, 1).to(device);
  }
  std::vector<float> rotation;
  for (const float angle : random_normal({rows, pairs}).floats())
    rotation.insert(rotation.end(), {std::cos(angle), std::sin(angle)});
  if (pairs > 0) transform.rotation = Tensor::from(rotation, {rows, pairs, 2}).to(device);
  return transform;
}

}  // namespace halfbyte::test
