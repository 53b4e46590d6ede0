// The delta rule one row at a time, so that a row has the same bits however the text is cut into calls. Bound by the
// caches: each band of the matrix's columns is read twice and written once.
#include "kernels/cpu/delta_routines.h"
#include "kernels/cpu/simd/simd.h"

namespace halfbyte::kernels::cpu::HB_ISA {
namespace {

float dot(const float* a, const float* b, int64_t count) {
  Floats sums{};
  for (int64_t i = 0; i < count; i += kLanes) sums = mul_add(load(a + i), load(b + i), sums);
  return sum_lanes(sums);
}

HB_HD void scale(float* values, int64_t count, float factor) {
  for (int64_t i = 0; i < count; i += kLanes) store(load(values + i) * factor, values + i);
}

void convolve_row(const ConvolveArgs& args, float* scratch) {
  for (int64_t col = 0; col < args.channels; col += kLanes) {
    Floats sums{};
    for (int64_t tap = 0; tap < args.taps; ++tap) {
      if (args.sources[tap] == nullptr) continue;
      sums = mul_add(load(args.filters + tap * args.channels + col),
                     load_part(args.sources[tap], args.dtype, col, kLanes), sums);
    }
    store(silu(sums), scratch + col);
  }
  for (float* head = scratch; head < scratch + args.normalized_channels; head += args.key_dim)
    scale(head, args.key_dim, 1 / __builtin_sqrtf(dot(head, head, args.key_dim) + args.eps));
  narrow(scratch, args.channels, args.dtype, args.out);
}

/// Columns do not mix, so each band of them is finished while it is in the first-level cache.
template <int kVectors>
void advance_band(const DeltaRowArgs& args, const float* q, const float* k, float decay, int64_t col) {
  const int64_t depth = args.key_dim, stride = args.value_dim;
  const float* before = args.before + col;
  float* after = args.after + col;
  Floats writes[kVectors] = {}, reads[kVectors] = {};
  for (int64_t d = 0; d < depth; ++d) {
    const Floats key = splat(k[d]);
    HB_UNROLL for (int i = 0; i < kVectors; ++i) {
      writes[i] = mul_add(key, load(before + d * stride + i * kLanes), writes[i]);
    }
  }
  HB_UNROLL for (int i = 0; i < kVectors; ++i) {
    const Floats value = load_part(args.v, args.dtype, col + i * kLanes, kLanes);
    writes[i] = mul_add(splat(-decay), writes[i], value) * args.strength;
  }
  for (int64_t d = 0; d < depth; ++d) {
    const Floats key = splat(k[d]), query = splat(q[d]);
    HB_UNROLL for (int i = 0; i < kVectors; ++i) {
      const Floats updated = mul_add(key, writes[i], load(before + d * stride + i * kLanes) * decay);
      store(updated, after + d * stride + i * kLanes);
      reads[i] = mul_add(query, updated, reads[i]);
    }
  }
  const float unit = 1 / __builtin_sqrtf(static_cast<float>(depth));
  HB_UNROLL for (int i = 0; i < kVectors; ++i) {
    store_part(reads[i] * unit, args.out, args.dtype, col + i * kLanes, kLanes);
  }
}

void advance_row(const DeltaRowArgs& args, float* scratch) {
  float* q = scratch;
  float* k = scratch + args.key_dim;
  widen(args.q, args.dtype, args.key_dim, q);
  widen(args.k, args.dtype, args.key_dim, k);
  // Subnormal products would be slow.
  const float decay = args.log_decay < -40 ? 0 : __builtin_expf(args.log_decay);
  int64_t col = 0;
  for (; col + 4 * kLanes <= args.value_dim; col += 4 * kLanes) advance_band<4>(args, q, k, decay, col);
  for (; col < args.value_dim; col += kLanes) advance_band<1>(args, q, k, decay, col);
}

}  // namespace

const DeltaRoutines kDeltaRoutines{convolve_row, advance_row};

}  // namespace halfbyte::kernels::cpu::HB_ISA
