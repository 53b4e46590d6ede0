// The sums of a packed product on their way out: through the epilogue, or first to the blocks that share their tile.
#pragma once

#include "kernels/gpu/epilogue.cuh"
#include "kernels/gpu/sm90/wgmma.cuh"

namespace halfbyte::kernels::sm90 {

/// A tile's rows of x come in octets. Of each, a thread holds a quad of sums: two outputs by two rows.
constexpr int kOctetRows = 8;

template <int kRows>
__device__ __forceinline__ float4 quad_of(const Sums<float, kRows>& sums, int octet) {
  return make_float4(sums[4 * octet], sums[4 * octet + 1], sums[4 * octet + 2], sums[4 * octet + 3]);
}

/// Where a block's part of a tile lies.
struct TilePlace {
  int row;         ///< of x and the result
  int copy_row;    ///< where the partition's copy of x begins
  int output;      ///< the first weight row
  int end_output;  ///< of the partition

  /// The first of the thread's two rows in an octet, and of its two outputs in a warp's 16.
  __device__ int thread_row(int octet) const { return row + octet * kOctetRows + threadIdx.x % 4 * 2; }
  __device__ int thread_output(int warp) const { return output + warp * 16 + threadIdx.x % kWarpSize / 4 * 2; }
};

__device__ __forceinline__ float2 load_pair(const float* values, int index) {
  return make_float2(values[index], values[index + 1]);
}

/// Loading and storing are apart because the result may be the residual, so no load can pass a store.
class QuadWriter {
 public:
  struct Operands {
    float x_scales[2];
    uint32_t bases[2];
  };

  __device__ QuadWriter(const EpilogueView& epilogue, const float* e4m3_units, const TilePlace& place, int warp)
      : epilogue_(epilogue),
        x_scales_(epilogue.x_scales + place.copy_row),
        first_row_(place.thread_row(0)),
        rows_(place.thread_output(warp) < place.end_output ? static_cast<int>(epilogue.out_rows) : 0),
        output_(min(place.thread_output(warp), place.end_output - 2)) {
    const float2 global = load_pair(epilogue.w_scales, output_), units = load_pair(e4m3_units, output_);
    scales_ = make_float2(global.x * units.x, global.y * units.y);
    bias_ = epilogue.bias != nullptr ? load_pair(epilogue.bias, output_) : float2{};
  }

  __device__ __forceinline__ Operands load(int octet) const {
    Operands operands{};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = first_row_ + octet * kOctetRows + i;
      if (row < rows_) operands.x_scales[i] = x_scales_[row];
      if (row < rows_ && epilogue_.base)
        operands.bases[i] = *reinterpret_cast<const uint32_t*>(epilogue_.base.at<uint16_t>(row, output_));
    }
    return operands;
  }

  template <bool kIsBf16>
  __device__ __forceinline__ void store(int octet, float4 quad, const Operands& operands) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = first_row_ + octet * kOctetRows + i;
      const float2 y = make_float2(fmaf((i == 0 ? quad.x : quad.y) * scales_.x, operands.x_scales[i], bias_.x),
                                   fmaf((i == 0 ? quad.z : quad.w) * scales_.y, operands.x_scales[i], bias_.y));
      if constexpr (kIsBf16) {
        const uint32_t pair = pack_bf16(y.x, y.y);
        const uint32_t result = epilogue_.base ? add_bf16_pairs(operands.bases[i], pair) : pair;
        if (row < rows_) *reinterpret_cast<uint32_t*>(epilogue_.out.at<uint16_t>(row, output_)) = result;
      } else if (row < rows_) {
        *reinterpret_cast<float2*>(epilogue_.out.at<float>(row, output_)) = y;
      }
    }
  }

  template <int kRows>
  __device__ __forceinline__ void store_all(const Sums<float, kRows>& sums) const {
    constexpr int kOctets = kRows / kOctetRows, kBatch = kOctets % 12 == 0 ? 12 : kOctets < 8 ? kOctets : 8;
#pragma unroll
    for (int first = 0; first < kOctets; first += kBatch) {
      Operands operands[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) operands[i] = load(first + i);
      if (epilogue_.out.is_bf16) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) store<true>(first + i, quad_of(sums, first + i), operands[i]);
      } else {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) store<false>(first + i, quad_of(sums, first + i), operands[i]);
      }
    }
  }

 private:
  const EpilogueView& epilogue_;
  const float* x_scales_;
  int first_row_, rows_, output_;
  float2 scales_, bias_;
};

/// Partial sums cross between blocks in global memory that is otherwise all ones, a NaN that no addition gives. So
/// a reader waits for the sums themselves, with no fence and no flag, and then puts the ones back.
namespace mail {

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

}  // namespace mail
}  // namespace halfbyte::kernels::sm90
