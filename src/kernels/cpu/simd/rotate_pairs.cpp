// ParoQuant's rotation. Pairs are random, so the lanes are rows and not channels: a turn is then two loads, four
// products and two stores, with no gather. A group of channels stays in the first-level cache for all rounds.
#include "kernels/cpu/simd/simd.h"

namespace halfbyte::kernels::cpu::HB_ISA {
namespace {

/// `kRotationGroup`; its header would bring in tensors, which routines must not see.
constexpr int64_t kGroup = 128;

HB_HD void turn_round(const uint8_t* pairs, const float* turns, float* channels) {
  _Pragma("GCC unroll 4") for (int64_t k = 0; k < kGroup; k += 2) {
    float* at_first = channels + int64_t{pairs[k]} * kLanes;
    float* at_second = channels + int64_t{pairs[k + 1]} * kLanes;
    const Floats first = load(at_first);
    const Floats second = load(at_second);
    const Floats cosine = splat(turns[k]);
    const Floats sine = splat(turns[k + 1]);
    store(fused_mul_add(cosine, first, sine * second), at_first);
    store(fused_mul_add(cosine, second, -(sine * first)), at_second);
  }
}

}  // namespace

void rotate_pairs(const RotationArgs& args, int64_t partition, const float* x, int64_t rows, int64_t cols, float* out) {
  const float* scales = args.channel_scales + partition * cols;
  alignas(kCacheLineBytes) float channels[kGroup * kLanes] = {};
  for (int64_t group = 0; group < cols; group += kGroup) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t k = 0; k < kGroup; ++k) channels[k * kLanes + row] = x[row * cols + group + k] * scales[group + k];
    }
    for (int64_t round = 0; round < args.rounds; ++round) {
      const int64_t first = (partition * args.rounds + round) * cols + group;
      turn_round(args.pairs + first, args.turns + first, channels);
    }
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t k = 0; k < kGroup; ++k) out[row * cols + group + k] = channels[k * kLanes + row];
    }
  }
}

}  // namespace halfbyte::kernels::cpu::HB_ISA
