// Split-K reduction between blocks, through global memory. An empty slot holds all ones, a NaN that no addition gives,
// so a reader spins on the partial sums themselves, with no fence and no flag, and then empties the slot.
#pragma once

#include "kernels/gpu/platform.cuh"

namespace halfbyte::kernels::sm90::split_k {

constexpr uint32_t kNone = 0xFFFFFFFF;

__device__ __forceinline__ void post(float4* slot, float4 quad) {
  asm volatile("st.relaxed.gpu.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(slot), "f"(quad.x), "f"(quad.y),
               "f"(quad.z), "f"(quad.w));
}

__device__ __forceinline__ float4 peek(const float4* slot) {
  float4 quad;
  asm volatile("ld.relaxed.gpu.global.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(quad.x), "=f"(quad.y), "=f"(quad.z), "=f"(quad.w)
               : "l"(slot));
  return quad;
}

__device__ __forceinline__ bool is_missing(float4 quad) {
  return __vimax3_u32(to_bits(quad.x), to_bits(quad.y), max(to_bits(quad.z), to_bits(quad.w))) == kNone;
}

/// Adds `senders` quads, `sender_stride` apart, to each of the first `live` sums, whose quads lie `stride` apart.
template <int kSums, int kSendersAtOnce>
__device__ __forceinline__ void collect(float4* slots, int stride, int live, int sender_stride, int senders,
                                        float4 (&sums)[kSums]) {
  constexpr int kQuads = kSums * kSendersAtOnce;
  const float none = from_bits(kNone);
#pragma unroll 1
  for (; senders > 0; senders -= kSendersAtOnce, slots += kSendersAtOnce * sender_stride) {
    const auto slot = [&](int i) { return slots + (i % kSums * stride + i / kSums * sender_stride); };
    const auto exists = [&](int i) { return i % kSums < live && i / kSums < senders; };
    float4 quads[kQuads] = {};
    bool is_waiting = true;
    while (is_waiting) {
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        if (exists(i)) quads[i] = peek(slot(i));
      }
      is_waiting = false;
#pragma unroll
      for (const float4& quad : quads) is_waiting |= is_missing(quad);
    }
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      if (exists(i)) post(slot(i), make_float4(none, none, none, none));
      float4& sum = sums[i % kSums];
      sum = make_float4(sum.x + quads[i].x, sum.y + quads[i].y, sum.z + quads[i].z, sum.w + quads[i].w);
    }
  }
}

}  // namespace halfbyte::kernels::sm90::split_k
