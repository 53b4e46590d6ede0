// The codecs of core/scalar.h and formats/codecs.h on vectors, with the same results.
#pragma once

#include "kernels/cpu/simd/vectors.h"

namespace halfbyte::kernels::cpu::HB_ISA {

HB_HD Floats load_bf16(const void* source) { return as_floats(shift_left(load_u16(source), 16)); }

HB_HD Floats round_to_bf16(Floats values) {
  const auto bits = reinterpret_cast<Words>(values);
  const auto rounded = reinterpret_cast<Ints>(bits + 0x7FFFU + ((bits >> 16) & 1U));
  return as_floats((magnitude_bits(values) > 0x7F800000 ? splat_int(INT32_MAX) : rounded) & ~0xFFFF);
}

HB_HD Floats round_to(DType dtype, Floats values) { return dtype == DType::bf16 ? round_to_bf16(values) : values; }

HB_HD Floats load_e8m0(const void* source) {
  const Floats scales = as_floats(larger(load_u8(source) << 23, splat_int(0x00400000)));
  // Byte 255 has become infinite, and this makes it NaN.
  return mul_add(scales, Floats{}, scales);
}

HB_HD Ints encode_e4m3(Floats values) {
  const Ints bits = magnitude_bits(values);
  const Floats size = as_floats(bits);
  const Ints normal = (bits - (120 << 23) + 0x7FFFF + ((bits >> 20) & 1)) >> 20;
  const Ints subnormal = as_ints(size + 0x1p14F) & 0xF;
  const Ints code = size >= kE4m3Max ? splat_int(0x7E) : size < 0x1p-6F ? subnormal : normal;
  return bits > 0x7F800000 ? splat_int(0x7F) : code | ((as_ints(values) >> 24) & 0x80);
}

HB_HD Ints encode_e2m1(Floats values) {
  const Floats size = as_floats(magnitude_bits(values));
  // A true comparison is -1.
  const Ints passed = (size > 0.25F) + (size >= 0.75F) + (size > 1.25F) + (size >= 1.75F) + (size > 2.5F) +
                      (size >= 3.5F) + (size > 5.0F);
  return -passed | ((as_ints(values) >> 28) & 8);
}

/// `Int8Scale::encode`, as a signed integer.
HB_HD Ints encode_int8(Floats values, Floats inverse) {
  return shift_left(as_ints(fused_mul_add(values, inverse, splat(0x1.8p23F))), 24) >> 24;
}

/// `lanes` activations, f32 or bf16, from column `col` of `row`; zeros after them.
HB_HD Floats load_part(const void* row, DType dtype, int64_t col, int64_t lanes) {
  const bool is_bf16 = dtype == DType::bf16;
  const void* source = static_cast<const std::byte*>(row) + col * (is_bf16 ? 2 : 4);
  if (lanes == kLanes) return is_bf16 ? load_bf16(source) : load(source);
  Floats part{};
  memcpy(&part, source, lanes * (is_bf16 ? 2 : 4));
  return is_bf16 ? load_bf16(&part) : part;
}

HB_HD Floats load_part(const float* row, int64_t col, int64_t lanes) { return load_part(row, DType::f32, col, lanes); }

/// Rounds to `dtype` and writes the first `lanes` values from column `col` of `row`.
HB_HD void store_part(Floats values, void* row, DType dtype, int64_t col, int64_t lanes) {
  if (dtype == DType::bf16) {
    uint16_t halves[kLanes];
    store_u16(as_ints(round_to_bf16(values)) >> 16, halves);
    memcpy(static_cast<uint16_t*>(row) + col, halves, lanes * sizeof(uint16_t));
  } else {
    memcpy(static_cast<float*>(row) + col, &values, lanes * sizeof(float));
  }
}

}  // namespace halfbyte::kernels::cpu::HB_ISA
