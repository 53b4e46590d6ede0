// Four lanes in the compiler's own vector types, which become SSE2, NEON or plain loops. This header also documents
// what every instruction set provides.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "formats/codecs.h"

namespace halfbyte::kernels::cpu::portable {

constexpr int kLanes = 4;

/// Rows that share the weights in registers: in a GEMM of f32 panels, of row-major weights and of 8-bit panels.
constexpr int kPanelRows = 1;
constexpr int kDenseRows = 2;
constexpr int kInt8Rows = 1;
/// The same where two blocks of weights share one of activations, which takes a third register for each sum.
constexpr int kInt8PairRows = 1;
/// Up to this many rows, FP4 is decoded in registers and not into a panel.
constexpr int kDirectRows = 1;

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Shorts = int16_t __attribute__((vector_size(16)));
using Bytes = int8_t __attribute__((vector_size(16)));
using UnsignedShorts = uint16_t __attribute__((vector_size(16)));

/// Stops the compiler from loading a value anew for each use, and from reordering the integer sum that it is part of.
template <class Vector>
HB_HD Vector in_register(Vector values) {
  return values;
}

/// a * b + c, rounded once or twice, whichever is faster.
HB_HD Floats mul_add(Floats a, Floats b, Floats c) { return a * b + c; }

/// a * b + c, rounded once.
HB_HD Floats fused_mul_add(Floats a, Floats b, Floats c) {
  return Floats{fmaf(a[0], b[0], c[0]), fmaf(a[1], b[1], c[1]), fmaf(a[2], b[2], c[2]), fmaf(a[3], b[3], c[3])};
}

template <class Element>
HB_HD Ints load_elements(const void* source) {
  Element lanes[kLanes];
  memcpy(lanes, source, sizeof lanes);
  return Ints{lanes[0], lanes[1], lanes[2], lanes[3]};
}

template <class Element>
HB_HD void store_elements(Ints values, void* target) {
  Element lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = static_cast<Element>(values[i]);
  memcpy(target, lanes, sizeof lanes);
}

/// Loads and stores move `kLanes` elements at any alignment. Stores keep each lane's low bits.
HB_HD Ints load_u8(const void* source) { return load_elements<uint8_t>(source); }
HB_HD Ints load_i8(const void* source) { return load_elements<int8_t>(source); }
HB_HD Ints load_u16(const void* source) { return load_elements<uint16_t>(source); }
HB_HD void store_u8(Ints values, void* target) { store_elements<uint8_t>(values, target); }
HB_HD void store_u16(Ints values, void* target) { store_elements<uint16_t>(values, target); }

HB_HD Floats load_f16(const void* source) {
  const Ints bits = load_u16(source);
  return Floats{decode_f16(bits[0]), decode_f16(bits[1]), decode_f16(bits[2]), decode_f16(bits[3])};
}

/// E4M3 values divided by 256, which is what their bits mean in an f16.
HB_HD Floats load_e4m3_over_256(const void* source) {
  const Ints bytes = load_i8(source);
  const Ints size = bytes & 0x7F;
  const Floats subnormal = __builtin_convertvector(size, Floats) * 0x1p-17F;
  const Ints bits = size < 8 ? reinterpret_cast<Ints>(subnormal) : (size << 20) + (112 << 23);
  return reinterpret_cast<Floats>(bits | (size == 0x7F) | (bytes & INT32_MIN));
}

/// Each run of four lanes, a quad, comes from `stride_bytes` after the one before.
HB_HD Floats load_quads(const std::byte* source, int64_t /*stride_bytes*/) {
  Floats quad;
  memcpy(&quad, source, sizeof quad);
  return quad;
}

/// Interleaves the lower or upper halves of each quad.
HB_HD Floats zip_low(Floats a, Floats b) { return Floats{a[0], b[0], a[1], b[1]}; }
HB_HD Floats zip_high(Floats a, Floats b) { return Floats{a[2], b[2], a[3], b[3]}; }

/// For the E2M1 code in the low nibble of each byte, twice its value plus 12: from 0 to 24.
HB_HD Ints offset_codes(Ints words) {
  const auto bytes = reinterpret_cast<Bytes>(words);
  const Bytes index = bytes & 7;
  const Bytes doubled = index + ((index > 4) & (index - 4)) + ((index == 7) & 2);
  return reinterpret_cast<Ints>((bytes & 8) == 0 ? 12 + doubled : 12 - doubled);
}

/// Twice the value of the E2M1 code in nibble `column` of each lane.
HB_HD Floats doubled_code(Ints words, int column) {
  const Ints codes = offset_codes(words >> (4 * (column % 2)));
  return __builtin_convertvector(((codes >> (8 * (column / 2))) & 0xFF) - 12, Floats);
}

/// Adds to each lane's sum the four products of its unsigned `codes` and signed `inputs`. A sum may take any form
/// that `finish_sums` reads; here it is two halves of 16 bits, which wrap on the way and hold 32 columns in the end.
HB_HD Ints add_products(Ints sums, Ints codes, Ints inputs) {
  const auto w = reinterpret_cast<UnsignedShorts>(codes);
  const auto x = reinterpret_cast<UnsignedShorts>(inputs);
  const auto low = reinterpret_cast<UnsignedShorts>(reinterpret_cast<Shorts>(x << 8) >> 8);
  const auto high = reinterpret_cast<UnsignedShorts>(reinterpret_cast<Shorts>(x) >> 8);
  return reinterpret_cast<Ints>(reinterpret_cast<UnsignedShorts>(sums) + (w & 0xFF) * low + (w >> 8) * high);
}

HB_HD Ints finish_sums(Ints sums) { return (sums >> 16) + (((sums & 0xFFFF) ^ 0x8000) - 0x8000); }

/// The sum whose first two bytes of every four gave `low`, and the other two `high`.
HB_HD int32_t make_sum(int low, int high) { return high * 0x10000 + (low & 0xFFFF); }

/// Adds to each lane the four products of its `weights` plus `kWeightOffset` and its `inputs`, which are never -128.
constexpr int kWeightOffset = 0;
HB_HD Ints add_int8_products(Ints sums, Ints weights, Ints inputs) {
  const auto low = [](Ints bytes) {
    return reinterpret_cast<Shorts>(reinterpret_cast<UnsignedShorts>(bytes) << 8) >> 8;
  };
  const auto high = [](Ints bytes) { return reinterpret_cast<Shorts>(bytes) >> 8; };
  return sums + finish_sums(reinterpret_cast<Ints>(low(weights) * low(inputs) + high(weights) * high(inputs)));
}

/// Reorders 16 inputs as `Int8Block` has them, and adds them to `low` and `high` as `make_sum` counts.
HB_HD void split_inputs(const int8_t* source, int8_t* target, int& low, int& high) {
  for (int k = 0; k < 16; ++k) {
    target[k] = source[k / 8 * 8 + k % 4 * 2 + k / 4 % 2];
    (k % 4 < 2 ? low : high) += target[k];
  }
}

}  // namespace halfbyte::kernels::cpu::portable
