// What AVX2 and AVX-512 share.
#pragma once

// GCC 12 takes the deliberately undefined operands inside its own AVX-512 intrinsics for mistakes.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstddef>
#include <cstdint>

#include "core/scalar.h"

namespace halfbyte::kernels::cpu::HB_ISA {

HB_HD __m128i load_128(const void* source) { return _mm_loadu_si128(static_cast<const __m128i*>(source)); }

HB_HD __m128 load_quad(const void* source) { return _mm_castsi128_ps(load_128(source)); }

template <class Vector>
HB_HD Vector in_register(Vector values) {
  asm("" : "+v"(values));
  return values;
}

HB_HD __m128i offset_code_table() { return _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0); }

/// Sign-extended E4M3 bytes as f16 bits. The shift leaves a copy of the sign in the exponent's top bit, which must be
/// set for NaN alone: adding one unit carries into that bit exactly when the magnitude is 0x7F.
template <class Halves>
HB_HD Halves e4m3_as_f16(Halves bytes) {
  const Halves shifted = bytes << 7;
  return shifted ^ ((shifted + 0x80) & 0x4000);
}

HB_HD void split_inputs(const int8_t* source, int8_t* target, int& low, int& high) {
  const __m128i order = _mm_setr_epi8(0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
  const __m128i inputs = _mm_shuffle_epi8(load_128(source), order);
  _mm_storeu_si128(reinterpret_cast<__m128i*>(target), inputs);
  __m128i sums = _mm_maddubs_epi16(_mm_set1_epi8(1), inputs);
  sums = _mm_add_epi16(sums, _mm_srli_si128(sums, 8));
  const int both = _mm_cvtsi128_si32(_mm_add_epi16(sums, _mm_srli_si128(sums, 4)));
  low += static_cast<int16_t>(both);
  high += both >> 16;
}

}  // namespace halfbyte::kernels::cpu::HB_ISA
