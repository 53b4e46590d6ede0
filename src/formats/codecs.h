// The small floats of the OCP Microscaling and FP8 specifications, for host and device code.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/scalar.h"

namespace halfbyte {

constexpr float kE2m1Max = 6;
constexpr float kE4m3Max = 448;
constexpr int kNvfp4Block = 16;
constexpr int kMxBlock = 32;

/// Bit 3 is the sign; codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4, 6.
HB_HD float decode_e2m1(uint32_t code) {
  constexpr uint32_t kDoubledMagnitudes = 0xC8643210U;
  const float magnitude = 0.5F * static_cast<float>((kDoubledMagnitudes >> (4 * (code & 7U))) & 15U);
  return from_bits(to_bits(magnitude) | (code & 8U) << 28);
}

/// Rounds to nearest, ties to the even code, and saturates at 6. The sign of a zero is kept.
HB_HD uint8_t encode_e2m1(float value) {
  const float size = fabsf(value);
  const int code = int{size > 0.25F} + int{size >= 0.75F} + int{size > 1.25F} + int{size >= 1.75F} + int{size > 2.5F} +
                   int{size >= 3.5F} + int{size > 5.0F};
  return static_cast<uint8_t>(code | (to_bits(value) >> 28 & 8U));
}

HB_HD bool is_nan_e4m3(uint8_t byte) { return (byte & 0x7FU) == 0x7FU; }

HB_HD float decode_e4m3(uint8_t byte) {
  const uint32_t magnitude = byte & 0x7FU;
  uint32_t bits = magnitude < 8 ? to_bits(static_cast<float>(magnitude) * 0x1p-9F) : (magnitude << 20) + (120U << 23);
  if (is_nan_e4m3(byte)) bits = 0x7FC00000U;
  return from_bits(bits | (byte & 0x80U) << 24);
}

/// Rounds to nearest, ties to even, and saturates at 448. NaN stays NaN.
HB_HD uint8_t encode_e4m3(float value) {
  const uint32_t sign = to_bits(value) >> 24 & 0x80U;
  const uint32_t bits = to_bits(value) & 0x7FFFFFFFU;
  if (bits > 0x7F800000U) return 0x7F;
  if (from_bits(bits) >= kE4m3Max) return static_cast<uint8_t>(sign | 0x7EU);
  // Adding 2^14 leaves a subnormal's count of 2^-9 in the low bits, already rounded.
  if (from_bits(bits) < 0x1p-6F) return static_cast<uint8_t>(sign | (to_bits(from_bits(bits) + 0x1p14F) & 0xFU));
  return static_cast<uint8_t>(sign | (bits - (120U << 23) + 0x7FFFFU + (bits >> 20 & 1U)) >> 20);
}

HB_HD float decode_e5m2(uint8_t byte) { return decode_f16(static_cast<uint16_t>(byte << 8)); }

/// 2^(byte - 127). Byte 0 is an f32 subnormal, and 255 is NaN.
HB_HD float decode_e8m0(uint8_t byte) {
  if (byte == 0xFF) return from_bits(0x7FC00000U);
  return from_bits(byte == 0 ? 0x00400000U : static_cast<uint32_t>(byte) << 23);
}

/// The E8M0 scale of an MXFP4 block by the "even" rule: 2^(floor(log2 amax) - 2), doubled when amax's significand is
/// 1.75 or more.
HB_HD uint8_t mxfp4_scale_even(float amax) {
  const uint32_t exponent = (to_bits(amax) + 0x00200000U) >> 23;
  return static_cast<uint8_t>(exponent < 2 ? 0 : exponent - 2);
}

}  // namespace halfbyte
