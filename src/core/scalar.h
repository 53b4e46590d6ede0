// Sixteen-bit floats and integer helpers that host and device code share.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__CUDACC__) || defined(__HIPCC__)
#define HB_HD __host__ __device__ __forceinline__
#else
// Always inlined, so that no copy built for one instruction set is linked into code for another.
#define HB_HD inline __attribute__((always_inline))
#endif

namespace halfbyte {

HB_HD constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
HB_HD constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

HB_HD uint32_t to_bits(float value) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

HB_HD float from_bits(uint32_t bits) {
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

HB_HD float decode_bf16(uint16_t bits) { return from_bits(static_cast<uint32_t>(bits) << 16); }

/// Rounds to nearest, ties to even. NaN stays NaN.
HB_HD uint16_t encode_bf16(float value) {
  const uint32_t bits = to_bits(value);
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return 0x7FFF;
  return static_cast<uint16_t>((bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16);
}

HB_HD float decode_f16(uint16_t bits) {
  const uint32_t sign = static_cast<uint32_t>(bits & 0x8000U) << 16;
  const uint32_t magnitude = bits & 0x7FFFU;
  if (magnitude >= 0x7C00U) return from_bits(sign | 0x7F800000U | (magnitude << 13));
  if (magnitude < 0x0400U) return from_bits(sign | to_bits(static_cast<float>(magnitude) * 0x1p-24F));
  return from_bits(sign | ((magnitude << 13) + (112U << 23)));
}

/// Rounds to nearest, ties to even. Values beyond the range become infinite.
HB_HD uint16_t encode_f16(float value) {
  const uint32_t sign = (to_bits(value) >> 16) & 0x8000U;
  const uint32_t magnitude = to_bits(value) & 0x7FFFFFFFU;
  if (magnitude > 0x7F800000U) return 0x7FFF;
  if (magnitude >= 0x477FF000U) return static_cast<uint16_t>(sign | 0x7C00U);
  // Adding 0.5 leaves a subnormal's count of 2^-24 in the low bits, already rounded.
  if (magnitude < 0x38800000U) return static_cast<uint16_t>(sign | (to_bits(from_bits(magnitude) + 0.5F) & 0x7FFU));
  return static_cast<uint16_t>(sign | ((magnitude - (112U << 23) + 0xFFFU + ((magnitude >> 13) & 1U)) >> 13));
}

}  // namespace halfbyte
