#pragma once

#include "kernels/delta_net.h"

namespace halfbyte::ops {

/// The largest key or value head that the kernels hold.
constexpr int64_t kMaxDeltaHeadDim = 256;

/// The gated delta rule.  qkv: [rows, channels]  x: [rows, hidden]  result: [rows, value_channels]
///
///   q, k, v = silu(causal convolution of qkv);  each head of q and k is divided by sqrt(its sum of squares + 1e-6);
///             all three are rounded to qkv's dtype
///   b, a    = x gates^T in f32;   beta = sigmoid(b);   g = -decay_rate * softplus(a + step_bias)
///   for each value head and row:  S = exp(g) S;   S += k (beta (v - S^T k))^T;   result = S^T q / sqrt(key_dim)
///
/// The rows are one run of one sequence, or one row each of different sequences. Each goes on where `state` left its
/// sequence, or starts at position 0. Up to 8 tentative rows have the bits of as many single steps, in the tuned
/// kernels and on the CPU.
Tensor delta_net(Context& ctx, const Tensor& qkv, const Tensor& x, const DeltaNetWeights& weights,
                 const TokenPositions& places, const DeltaNetState& state);

}  // namespace halfbyte::ops
