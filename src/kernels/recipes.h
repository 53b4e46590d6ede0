// Every rounding that a result depends on, written once for the reference, CPU and GPU kernels.
//
// A recipe says how a linear layer rounds its operands; sums are exact or in f32. With w the weight before its global
// scale:
//
//   recipe         activations                                         weights
//   wide           left in their dtype                                 w
//   int8-block     int8, one scale per 32 columns                      w
//   int8-hadamard  zero-padded, `rotate_groups` of 256, int8 per row   the same
//   e4m3-token     E4M3, one scale per row                             e4m3(w / unit) * unit, see `e4m3_units`
//   nvfp4          E2M1, an E4M3 scale per 16, one f32 for the tensor  w
//   mxfp4          E2M1, an E8M0 scale per 32 by the even rule         w
//
// A weight that is stored as its recipe wants it is not rounded again: ConvRot's integers under int8-hadamard, and FP8
// under e4m3-token.
#pragma once

#include <cmath>

#include "core/options.h"
#include "formats/codecs.h"

namespace halfbyte {

constexpr int kInt8Block = 32;
constexpr int kHadamardGroup = 256;

/// Columns of a quantised row, with the zeros that fill its last block or group.
HB_HD constexpr int64_t padded_cols(Recipe recipe, int64_t cols) {
  return round_up(cols, recipe == Recipe::int8_hadamard ? kHadamardGroup
                        : recipe == Recipe::int8_block  ? kInt8Block
                                                        : 1);
}

/// Hopper's MMA gives a thread 4 of every 16 columns. In this order they come from one block of the weight.
constexpr int kInterleavedGroup = 64;
HB_HD constexpr int interleaved_col(int col) { return (col & ~0x3C) | (col & 0x30) >> 2 | (col & 0x0C) << 2; }

/// max(amax, |value|) for amax >= 0. NaN wins, so that it reaches the scale and quantising cannot hide it.
HB_HD float grow_amax(float amax, float value) {
  const uint32_t size = to_bits(value) & 0x7FFFFFFFU;
  return from_bits(size > to_bits(amax) ? size : to_bits(amax));
}

/// code = rint(value * inverse), and value is about code * scale.
struct Int8Scale {
  float scale;
  float inverse;

  HB_HD explicit Int8Scale(float amax) : scale(amax / 127), inverse(amax > 0x1p-120F ? 127 / amax : 0) {}
  /// The code is the low byte: adding 1.5 * 2^23 rounds to an integer, ties to even.
  HB_HD uint32_t encode(float value) const { return to_bits(fmaf(value, inverse, 0x1.8p23F)); }
};

/// An int8-hadamard row's scale over the mean size of its values before the rotation. It is about 0.04 for normal
/// values, and grows as a few channels use up the range.
HB_HD float coarseness_of(float scale, float sum_of_sizes, int64_t cols) {
  return sum_of_sizes > 0 ? scale * static_cast<float>(cols) / sum_of_sizes : 0;
}

/// code = e4m3(value * inverse).
struct E4m3Scale {
  float scale;
  float inverse;

  HB_HD explicit E4m3Scale(float amax) : scale(grow_amax(1e-10F, amax * (1 / kE4m3Max))), inverse(1 / scale) {}
};

HB_HD float nvfp4_global_scale(float amax) { return amax / (kE2m1Max * kE4m3Max); }

HB_HD uint8_t nvfp4_block_scale(float amax, float global_scale) {
  return global_scale == 0 ? 0 : encode_e4m3(amax / kE2m1Max / global_scale);
}

HB_HD uint8_t mxfp4_block_scale(float amax) { return amax <= 0x1.FFFFFEp127F ? mxfp4_scale_even(amax) : 0xFF; }

/// A true division, as the runtimes that w4a4 reproduces have it; a reciprocal would move values that lie on a tie.
HB_HD uint8_t fp4_code(float value, float step) { return step == 0 ? 0 : encode_e2m1(value / step); }

/// The formulas below take `round`, which rounds to the activation dtype. In bf16 they give PyTorch's eager bits.
struct KeepF32 {
  HB_HD float operator()(float value) const { return value; }
};

struct RoundToBf16 {
  HB_HD float operator()(float value) const { return decode_bf16(encode_bf16(value)); }
};

template <class Round>
HB_HD float normalize(float value, float inverse_rms, float gain, Round round) {
  return round(value * inverse_rms * gain);
}

template <class Round>
HB_HD float modulate(float normed, float scale, float shift, Round round) {
  return round(round(normed * round(1 + scale)) + shift);
}

HB_HD float silu(float value) {
#ifdef __CUDA_ARCH__
  return __fdividef(value, 1 + __expf(-value));
#else
  return value / (1 + expf(-value));
#endif
}

template <class Round>
HB_HD float swiglu(float gate, float value, Round round) {
  return round(round(silu(gate)) * value);
}

HB_HD float sigmoid(float value) {
#ifdef __CUDA_ARCH__
  return __fdividef(1, 1 + __expf(-value));
#else
  return 1 / (1 + expf(-value));
#endif
}

template <class Round>
HB_HD float sigmoid_gate(float value, float gate, Round round) {
  return round(value * round(sigmoid(gate)));
}

template <class Round>
HB_HD float normalize_gated(float value, float inverse_rms, float gain, float gate, Round round) {
  return round(value * inverse_rms * gain * silu(gate));
}

/// One turn of a `PairRotation`.
HB_HD void turn_pair(float& first, float& second, float cosine, float sine) {
  const float turned = fmaf(cosine, first, sine * second);
  second = fmaf(cosine, second, -sine * first);
  first = turned;
}

template <class Round>
HB_HD float add_gated(float residual, float gate, float value, Round round) {
  return round(residual + round(gate * value));
}

/// GELU, through erf or by the tanh approximation.
HB_HD float gelu_of(float x, bool is_exact) {
  constexpr float kRootHalf = 0.70710678F;
  constexpr float kRootTwoOverPi = 0.79788456F;
  const float odd = is_exact ? erff(x * kRootHalf) : tanhf(kRootTwoOverPi * (x + 0.044715F * x * x * x));
  return 0.5F * x * (1 + odd);
}

}  // namespace halfbyte
