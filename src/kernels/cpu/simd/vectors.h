// Vector operations built on one instruction set's header, which the build names in HB_ISA_HEADER.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kernels/cpu/routines.h"
#include "kernels/recipes.h"

#include HB_ISA_HEADER

/// For loops over registers: an array stays in them only if every index is a constant.
#define HB_UNROLL _Pragma("GCC unroll 16")
#define HB_NO_UNROLL _Pragma("GCC unroll 1")
#define HB_INLINE_LAMBDA __attribute__((always_inline))

namespace halfbyte::kernels::cpu::HB_ISA {

using Words = uint32_t __attribute__((vector_size(sizeof(Ints))));
using Quad = float __attribute__((vector_size(16)));
using IntQuad = int32_t __attribute__((vector_size(16)));

/// Vectors across the outputs of one tile.
constexpr int64_t kTileVectors = kTileRows / kLanes;
constexpr int64_t kCacheLineBytes = 64;

HB_HD int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
HB_HD int64_t greatest(int64_t a, int64_t b) { return a > b ? a : b; }

/// Subtracting zero, unlike adding it, changes no value and so compiles to nothing.
HB_HD Floats splat(float value) { return value - Floats{}; }
HB_HD Ints splat_int(int32_t value) { return value + Ints{}; }
HB_HD Floats as_floats(Ints bits) { return reinterpret_cast<Floats>(bits); }
HB_HD Ints as_ints(Floats values) { return reinterpret_cast<Ints>(values); }
HB_HD Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
HB_HD Ints shift_left(Ints values, int bits) { return reinterpret_cast<Ints>(reinterpret_cast<Words>(values) << bits); }

template <class Vector>
HB_HD Vector larger(Vector a, Vector b) {
  return a > b ? a : b;
}

/// The bits of |value|, which order as `grow_amax` wants: NaN is the largest.
HB_HD Ints magnitude_bits(Floats values) { return as_ints(values) & INT32_MAX; }

template <class Vector = Floats>
HB_HD Vector load(const void* source) {
  Vector values;
  memcpy(&values, source, sizeof values);
  return values;
}

template <class Vector>
HB_HD void store(Vector values, void* target) {
  memcpy(target, &values, sizeof values);
}

/// Keeps loads from `address` inside a loop. Hoisted, a broadcast costs two vector operations instead of none.
template <class Element>
HB_HD const Element* read_anew(const Element* address) {
  asm volatile("" : "+r"(address));
  return address;
}

/// Asks for the cache lines of `bytes` that begin `ahead` past `address`. They need not exist.
HB_HD void prefetch(const void* address, int64_t ahead, int64_t bytes) {
  for (int64_t offset = 0; offset < bytes; offset += kCacheLineBytes) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a pointer may not leave its array
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + ahead + offset));
  }
}

/// Joins a vector's quads into one.
template <class Part, class Vector, class Join>
HB_HD Part join_quads(Vector values, Join join) {
  Part result{values[0], values[1], values[2], values[3]};
  HB_UNROLL for (int i = 4; i < kLanes; i += 4) {
    result = join(result, Part{values[i], values[i + 1], values[i + 2], values[i + 3]});
  }
  return result;
}

HB_HD Quad sum_quads(Floats values) {
  return join_quads<Quad>(values, [](Quad a, Quad b) { return a + b; });
}

HB_HD float sum_lanes(Floats values) {
  const Quad sums = sum_quads(values);
  return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

template <class Part, class Vector>
HB_HD auto largest_lane(Vector values) {
  Part best = join_quads<Part>(values, [](Part a, Part b) { return larger(a, b); });
  best = larger(best, Part{best[2], best[3], best[0], best[1]});
  return larger(best, Part{best[1], best[0], best[3], best[2]})[0];
}

/// Transposes the four by four matrix in each quad.
HB_HD void transpose_quads(Floats (&rows)[4]) {
  const Floats low[2] = {zip_low(rows[0], rows[2]), zip_low(rows[1], rows[3])};
  const Floats high[2] = {zip_high(rows[0], rows[2]), zip_high(rows[1], rows[3])};
  rows[0] = zip_low(low[0], low[1]);
  rows[1] = zip_high(low[0], low[1]);
  rows[2] = zip_low(high[0], high[1]);
  rows[3] = zip_high(high[0], high[1]);
}

/// Calls `body(index, lanes)` for the vectors that cover `count` elements. Only the last has fewer than `kLanes`.
template <class Body>
HB_HD void for_each_vector(int64_t count, Body body) {
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) body(index, int64_t{kLanes});
  if (index < count) body(index, count - index);
}

/// Calls `body.template operator()<rows>(first)` for groups of `kRows` rows, and once for those left over.
template <int kRows, class Body>
HB_HD void for_each_row_group(Range rows, Body body) {
  if constexpr (kRows > 0) {
    for (; rows.size() >= kRows; rows.begin += kRows) body.template operator()<kRows>(rows.begin);
    for_each_row_group<kRows - 1>(rows, body);
  }
}

/// e^x within 2 units in the last place. It is 0 below -87 and infinite above 88, and exactly 1 at 0.
HB_HD Floats exp(Floats x) {
  const Floats shifted = mul_add(x, splat(0x1.715476p0F), splat(0x1.8p23F + 127));
  const Floats exponent = shifted - (0x1.8p23F + 127);
  // ln 2 in two parts, the first short enough for an exact product.
  const Floats rest = mul_add(exponent, splat(-0x1.7F7D1Cp-20F), mul_add(exponent, splat(-0x1.62E4p-1F), x));
  constexpr float kTaylor[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
  Floats series = splat(1.0F / 5040);
  HB_UNROLL for (const float coefficient : kTaylor) series = mul_add(series, rest, splat(coefficient));
  const Floats result = series * as_floats(shift_left(as_ints(shifted), 23));
  return x < -87.0F ? Floats{} : x > 88.0F ? splat(__builtin_inff()) : result;
}

HB_HD Floats silu(Floats x) { return x / (1.0F + exp(-x)); }

}  // namespace halfbyte::kernels::cpu::HB_ISA
