// FP4 weights as pairs of bf16 for the tensor cores.
#pragma once

#include "kernels/gpu/sm80/ptx.cuh"
#include "kernels/gpu/weights.cuh"

namespace halfbyte::kernels {

using Pair = __nv_bfloat162;

__device__ __forceinline__ Pair as_pair(uint32_t bits) { return *reinterpret_cast<const Pair*>(&bits); }
__device__ __forceinline__ uint32_t as_bits(Pair pair) { return *reinterpret_cast<const uint32_t*>(&pair); }
__device__ __forceinline__ Pair power_of_two(int exponent) { return as_pair(bf16_pair_of_power(exponent)); }

/// Decoding gives the unscaled weight over `kFactor`, exactly.
template <Format kFormat>
struct Decoder;

template <>
struct Decoder<Format::nvfp4> {
  static constexpr int kBlock = kNvfp4Block;
  static constexpr float kFactor = 0x1p7F;

  /// Bytes 2 * `half` and the next, times 2^119: the most that leaves 448 finite.
  __device__ static Pair scales(uint32_t bytes, int half) {
    return __hmul2(as_pair(decode_e4m3_pair(bytes, half)), power_of_two(119));
  }
  __device__ static Pair weights(uint32_t spread, Pair scale) { return __hmul2(as_pair(spread), scale); }
};

template <>
struct Decoder<Format::mxfp4> {
  static constexpr int kBlock = kMxBlock;
  static constexpr float kFactor = 1;

  __device__ static Pair scales(uint32_t bytes, int half) { return as_pair(decode_e8m0_pair(bytes, half)); }
  __device__ static Pair weights(uint32_t spread, Pair scale) {
    return __hmul2(__hmul2(as_pair(spread), power_of_two(126)), scale);
  }
};

/// A word of each of two rows, whose scales are `scales`, as the weights of two MMAs. Codes decode in pairs of columns
/// j and j + 4, so x must be paired likewise.
template <class Decode>
__device__ __forceinline__ void decode_words(uint2 words, Pair scales, const Decode& decode, uint32_t (&first)[4],
                                             uint32_t (&second)[4]) {
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    uint32_t* rows = (pair < 2 ? first : second) + pair % 2 * 2;
    rows[0] = as_bits(decode(spread_e2m1_pair(words.x, pair), __low2bfloat162(scales)));
    rows[1] = as_bits(decode(spread_e2m1_pair(words.y, pair), __high2bfloat162(scales)));
  }
}

/// Eight bf16 in those pairs.
__device__ __forceinline__ uint4 in_decoded_order(uint4 x) {
  return {__byte_perm(x.x, x.z, 0x5410), __byte_perm(x.x, x.z, 0x7632), __byte_perm(x.y, x.w, 0x5410),
          __byte_perm(x.y, x.w, 0x7632)};
}

/// Rounds to E4M3's four significant bits, with subnormals below `smallest_normal`: adding 24 times a value's leading
/// power of two pushes the other bits out of a bf16.
__device__ __forceinline__ Pair round_to_e4m3(Pair value, Pair smallest_normal) {
  const Pair leading = __hmax2(as_pair(as_bits(value) & 0x7F807F80U), smallest_normal);
  return __hfma2(leading, as_pair(0xC1C0C1C0U), __hfma2(leading, as_pair(0x41C041C0U), value));
}

}  // namespace halfbyte::kernels
