// The gated delta net's operands. `ops/delta_net.h` has the formulas.
#pragma once

#include <cmath>

#include "core/context.h"
#include "core/scalar.h"
#include "kernels/operands.h"

namespace halfbyte {

/// A row holds all of q, then all of k, then all of v. Value head n reads key head n / (value_heads / key_heads).
struct DeltaNetSizes {
  int key_heads = 0;
  int value_heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  int taps = 0;  ///< of the convolution

  HB_HD int key_channels() const { return key_heads * key_dim; }
  HB_HD int value_channels() const { return value_heads * value_dim; }
  HB_HD int channels() const { return 2 * key_channels() + value_channels(); }
  HB_HD int query_col(int value_head) const { return value_head / (value_heads / key_heads) * key_dim; }
  HB_HD int key_col(int value_head) const { return key_channels() + query_col(value_head); }
  HB_HD int value_col(int value_head) const { return 2 * key_channels() + value_head * value_dim; }
};

struct DeltaNetWeights {
  DeltaNetSizes sizes;
  Tensor filters;      ///< f32 [taps, channels]; the last tap meets the newest row
  QuantMatrix gates;   ///< dense [2 * value_heads, hidden]: the rows of b, then those of a
  Tensor decay_rates;  ///< f32 [value_heads]
  Tensor step_biases;  ///< f32 [value_heads]
};

/// What one layer remembers. Nothing in it is read for a sequence that starts at position 0.
struct DeltaNetState {
  Tensor matrices;  ///< f32 [sequences, value_heads, key_dim, value_dim]
  /// [sequences, taps, channels] in the activations' dtype: the row of position p, before the convolution, is in slot
  /// p % taps. One slot is spare, so a step writes none that it reads.
  Tensor history;
  /// Both again, with an entry for each row of a tentative run; or absent. If they are given, the state after row i
  /// goes to their entry i, and the sequence's own stays as it is.
  Tensor matrix_trail{};
  Tensor history_trail{};
};

namespace kernels {

constexpr float kDeltaNormEps = 1e-6F;

HB_HD float write_strength(float b) { return 1 / (1 + expf(-b)); }

HB_HD float log_decay(float a, float rate, float bias) {
  const float step = a + bias;
  return -rate * (fmaxf(step, 0) + log1pf(expf(-fabsf(step))));
}

struct DeltaNetCall {
  const Tensor& qkv;
  const DeltaNetWeights& weights;
  const TokenPositions& places;
  const DeltaNetState& state;
  const Tensor& out;

  /// The rows are `runs` runs of `run_rows` consecutive positions, each of another sequence.
  int64_t run_rows() const { return places.one_run ? qkv.rows() : 1; }
  int64_t runs() const { return qkv.rows() / run_rows(); }
  bool is_tentative() const { return static_cast<bool>(state.matrix_trail); }
  float* matrix_after(int64_t row, int head) const {
    return state.matrix_trail.row<float>(row) + int64_t{head} * weights.sizes.key_dim * weights.sizes.value_dim;
  }
};

}  // namespace kernels
}  // namespace halfbyte
