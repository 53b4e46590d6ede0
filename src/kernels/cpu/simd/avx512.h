// AVX-512 F, BW, DQ, VL and VNNI: sixteen lanes, thirty-two registers. portable.h documents each name.
#pragma once

#include "kernels/cpu/simd/x86.h"

namespace halfbyte::kernels::cpu::avx512 {

constexpr int kLanes = 16;

// Two units with a latency of up to five cycles need ten independent sums. These give 16, 16 and 12.
constexpr int kPanelRows = 8;
constexpr int kDenseRows = 4;
constexpr int kInt8Rows = 6;
constexpr int kInt8PairRows = 4;  // measured on Ice Lake, where 6 spill registers and take 7% longer
constexpr int kDirectRows = 4;

using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));

HB_HD __m512i native(Ints values) { return reinterpret_cast<__m512i>(values); }
HB_HD Ints ints(__m512i values) { return reinterpret_cast<Ints>(values); }
HB_HD __m256i load_256(const void* source) { return _mm256_loadu_si256(static_cast<const __m256i*>(source)); }

HB_HD Floats mul_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
HB_HD Floats fused_mul_add(Floats a, Floats b, Floats c) { return mul_add(a, b, c); }

HB_HD Ints load_u8(const void* source) { return ints(_mm512_cvtepu8_epi32(load_128(source))); }
HB_HD Ints load_i8(const void* source) { return ints(_mm512_cvtepi8_epi32(load_128(source))); }
HB_HD Ints load_u16(const void* source) { return ints(_mm512_cvtepu16_epi32(load_256(source))); }

HB_HD void store_u8(Ints values, void* target) {
  _mm_storeu_si128(static_cast<__m128i*>(target), _mm512_cvtepi32_epi8(native(values)));
}

HB_HD void store_u16(Ints values, void* target) {
  _mm256_storeu_si256(static_cast<__m256i*>(target), _mm512_cvtepi32_epi16(native(values)));
}

HB_HD Floats load_f16(const void* source) { return _mm512_cvtph_ps(load_256(source)); }

HB_HD Floats load_e4m3_over_256(const void* source) {
  using Halves = uint16_t __attribute__((vector_size(32)));
  const auto bytes = reinterpret_cast<Halves>(_mm256_cvtepi8_epi16(load_128(source)));
  return _mm512_cvtph_ps(reinterpret_cast<__m256i>(e4m3_as_f16(bytes)));
}

HB_HD Floats load_quads(const std::byte* source, int64_t stride_bytes) {
  __m512 quads = _mm512_castps128_ps512(load_quad(source));
  quads = _mm512_insertf32x4(quads, load_quad(source + stride_bytes), 1);
  quads = _mm512_insertf32x4(quads, load_quad(source + 2 * stride_bytes), 2);
  return _mm512_insertf32x4(quads, load_quad(source + 3 * stride_bytes), 3);
}

HB_HD Floats zip_low(Floats a, Floats b) { return _mm512_unpacklo_ps(a, b); }
HB_HD Floats zip_high(Floats a, Floats b) { return _mm512_unpackhi_ps(a, b); }

HB_HD Ints offset_codes(Ints words) {
  return ints(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(offset_code_table()), native(words & 0x0F0F0F0F)));
}

HB_HD Floats doubled_code(Ints words, int column) {
  const Floats table{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  return _mm512_permutexvar_ps(native(words >> (4 * column)), table);
}

HB_HD Ints add_products(Ints sums, Ints codes, Ints inputs) {
  return ints(_mm512_dpbusd_epi32(native(sums), native(codes), native(inputs)));
}

HB_HD Ints finish_sums(Ints sums) { return sums; }
HB_HD int32_t make_sum(int low, int high) { return low + high; }

constexpr int kWeightOffset = 128;
HB_HD Ints add_int8_products(Ints sums, Ints weights, Ints inputs) {
  return add_products(sums, weights ^ ints(_mm512_set1_epi8(-128)), inputs);
}

}  // namespace halfbyte::kernels::cpu::avx512
