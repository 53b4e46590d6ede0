// Rounding to E2M1 without a branch, for one float or, on the host, for four side by side.
#pragma once

#include "formats/codecs.h"

namespace halfbyte {

/// The power of two at or below |value|.
HB_HD float leading_power(float value) { return from_bits(to_bits(value) & 0x7F800000U); }

HB_HD float smaller(float a, float b) { return a < b ? a : b; }
HB_HD float larger(float a, float b) { return a > b ? a : b; }

#if !defined(__CUDACC__) && !defined(__HIPCC__)
// Four lanes is what every x86-64 and AArch64 processor has, so searches on them need no dispatch.
using FourFloats = float __attribute__((vector_size(16)));
using FourWords = uint32_t __attribute__((vector_size(16)));

HB_HD FourFloats leading_power(FourFloats values) {
  return reinterpret_cast<FourFloats>(reinterpret_cast<FourWords>(values) & 0x7F800000U);
}

// Beside a constant, g++ makes four instructions of either comparison.
#ifdef __SSE2__
HB_HD FourFloats smaller(FourFloats a, FourFloats b) { return __builtin_ia32_minps(a, b); }
HB_HD FourFloats larger(FourFloats a, FourFloats b) { return __builtin_ia32_maxps(a, b); }
#else
HB_HD FourFloats smaller(FourFloats a, FourFloats b) { return a < b ? a : b; }
HB_HD FourFloats larger(FourFloats a, FourFloats b) { return a > b ? a : b; }
#endif
#endif

/// The nearest E2M1 value to one that is at least -6.
template <class Value>
HB_HD Value nearest_e2m1_size(Value value) {
  value = smaller(value, Value{} + kE2m1Max);
  // Adding 1.5 * 2^22 times a value's own power of two leaves one bit of its fraction, rounded to even.
  const Value shifter = larger(leading_power(value), Value{} + 1.0F) * 0x1.8p22F;
  return (value + shifter) - shifter;
}

/// `decode_e2m1(encode_e2m1(value))`, except that a zero is always positive.
template <class Value>
HB_HD Value nearest_e2m1(Value value) {
  return nearest_e2m1_size(larger(Value{} - kE2m1Max, value));
}

}  // namespace halfbyte
