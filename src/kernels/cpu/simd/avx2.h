// AVX2 with FMA and F16C: eight lanes, sixteen registers. portable.h documents each name.
#pragma once

#include "kernels/cpu/simd/x86.h"

namespace halfbyte::kernels::cpu::avx2 {

constexpr int kLanes = 8;

// Measured on Zen 3.
constexpr int kPanelRows = 3;
constexpr int kDenseRows = 3;
constexpr int kInt8Rows = 2;
constexpr int kInt8PairRows = 2;
constexpr int kDirectRows = 2;

using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

HB_HD __m256i native(Ints values) { return reinterpret_cast<__m256i>(values); }
HB_HD Ints ints(__m256i values) { return reinterpret_cast<Ints>(values); }
HB_HD __m128i load_64(const void* source) { return _mm_loadl_epi64(static_cast<const __m128i*>(source)); }

HB_HD Floats mul_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
HB_HD Floats fused_mul_add(Floats a, Floats b, Floats c) { return mul_add(a, b, c); }

HB_HD Ints load_u8(const void* source) { return ints(_mm256_cvtepu8_epi32(load_64(source))); }
HB_HD Ints load_i8(const void* source) { return ints(_mm256_cvtepi8_epi32(load_64(source))); }
HB_HD Ints load_u16(const void* source) { return ints(_mm256_cvtepu16_epi32(load_128(source))); }

/// Each lane is below 2^16.
HB_HD __m128i pack_halves(Ints values) {
  return _mm_packus_epi32(_mm256_castsi256_si128(native(values)), _mm256_extracti128_si256(native(values), 1));
}

HB_HD void store_u8(Ints values, void* target) {
  const __m128i halves = pack_halves(values & 0xFF);
  _mm_storel_epi64(static_cast<__m128i*>(target), _mm_packus_epi16(halves, halves));
}

HB_HD void store_u16(Ints values, void* target) {
  _mm_storeu_si128(static_cast<__m128i*>(target), pack_halves(values & 0xFFFF));
}

HB_HD Floats load_f16(const void* source) { return _mm256_cvtph_ps(load_128(source)); }

HB_HD Floats load_e4m3_over_256(const void* source) {
  using Halves = uint16_t __attribute__((vector_size(16)));
  const auto bytes = reinterpret_cast<Halves>(_mm_cvtepi8_epi16(load_64(source)));
  return _mm256_cvtph_ps(reinterpret_cast<__m128i>(e4m3_as_f16(bytes)));
}

HB_HD Floats load_quads(const std::byte* source, int64_t stride_bytes) {
  return _mm256_insertf128_ps(_mm256_castps128_ps256(load_quad(source)), load_quad(source + stride_bytes), 1);
}

HB_HD Floats zip_low(Floats a, Floats b) { return _mm256_unpacklo_ps(a, b); }
HB_HD Floats zip_high(Floats a, Floats b) { return _mm256_unpackhi_ps(a, b); }

HB_HD Ints look_up(__m128i table, Ints words) {
  return ints(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), native(words & 0x0F0F0F0F)));
}

HB_HD Ints offset_codes(Ints words) { return look_up(offset_code_table(), words); }

HB_HD Floats doubled_code(Ints words, int column) {
  const __m128i table = _mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12);
  const Ints codes = look_up(table, words >> (4 * (column % 2)));
  return _mm256_cvtepi32_ps(_mm256_srai_epi32(_mm256_slli_epi32(native(codes), 24 - 8 * (column / 2)), 24));
}

/// Two products are at most 2 * 24 * 128, so `maddubs` never saturates.
HB_HD Ints add_products(Ints sums, Ints codes, Ints inputs) {
  return in_register(ints(_mm256_add_epi16(native(sums), _mm256_maddubs_epi16(native(codes), native(inputs)))));
}

HB_HD Ints finish_sums(Ints sums) { return ints(_mm256_madd_epi16(native(sums), _mm256_set1_epi16(1))); }
HB_HD int32_t make_sum(int low, int high) { return high * 0x10000 + (low & 0xFFFF); }

/// The weights' signs move to the inputs. Two products are then at most 2 * 128 * 127, which does not saturate.
constexpr int kWeightOffset = 0;
HB_HD Ints add_int8_products(Ints sums, Ints weights, Ints inputs) {
  const __m256i signed_inputs = _mm256_sign_epi8(native(inputs), native(weights));
  return in_register(sums + finish_sums(ints(_mm256_maddubs_epi16(_mm256_abs_epi8(native(weights)), signed_inputs))));
}

}  // namespace halfbyte::kernels::cpu::avx2
