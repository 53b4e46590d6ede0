// The delta rule over a run, in chunks of 64 rows on tensor cores. With G the running sum of a chunk's log decays and
// D[i, j] = exp(G[i] - G[j]) for j <= i:
//
//   T = (1 + beta (K K^T * D) below the diagonal)^-1 diag(beta)      P = Q K^T * D
//   U = T (V - exp(G) K S)      O = exp(G) Q S + P U      S = exp(G[63]) S + (D[63, :] K)^T U
//
// One kernel makes T and P for all chunks at once. A scan then walks the chunks in order. It works on transposes, so
// that a warp keeps 16 columns of S in its accumulators, and each GEMM's result is the next one's first operand.
#pragma once

#include "kernels/gpu/delta_view.cuh"
#include "kernels/gpu/sm80/delta_net.h"
#include "kernels/gpu/sm80/shared_tile.cuh"

namespace halfbyte::kernels::sm80 {

constexpr int kChunkRows = 64;
constexpr int kScanCols = kDeltaHeadDim / 2;  ///< of S, in a block of the scan
using HeadTile = SharedTile<kChunkRows, kDeltaHeadDim>;
using SquareTile = SharedTile<kChunkRows, kChunkRows>;

/// 16 rows by a chunk's 64. A thread holds [eight][2 * line + i] for row 8 * line + lane / 4 and column
/// 8 * eight + 2 * (lane % 4) + i.
using ChunkSums = float[kChunkRows / 8][4];
/// A warp's 16 rows of S^T, likewise.
using StateSums = float[kDeltaHeadDim / 8][4];

struct Fades {
  float since_start[kChunkRows];  ///< exp(G)
  float until_end[kChunkRows];    ///< D[63, :]
};

struct ChunkView {
  DeltaView view;
  Rows relations;
  Fades* fades;
  int chunks;

  ChunkView(const DeltaView& view, const ChunkRelations& made)
      : view(view),
        relations(made.matrices),
        fades(made.fades.data<Fades>()),
        chunks(static_cast<int>(ceil_div(view.run_rows, kChunkRows))) {}
};

/// A maths thread's place in a scan, and the steps that need no GEMM.
struct ScanPlace {
  const int head = blockIdx.x / 2;
  const int block_col = blockIdx.x % 2 * kScanCols;
  const int warp_col = threadIdx.x / kWarpSize * 16;  ///< within the block's
  const int lane = threadIdx.x % kWarpSize;

  __device__ __forceinline__ void load_state(const DeltaView& view, StateSums& state) const {
    const bool is_fresh = view.positions[0] == 0;
    const float* first = first_element(view);
#pragma unroll
    for (int i = 0; i < kDeltaHeadDim / 2; ++i) {
      const float stored = first[offset_of(i)];
      state[i / 4][i % 4] = is_fresh ? 0 : stored;
    }
  }

  __device__ __forceinline__ void store_state(const DeltaView& view, const StateSums& state) const {
    float* first = first_element(view);
#pragma unroll
    for (int i = 0; i < kDeltaHeadDim / 2; ++i) first[offset_of(i)] = state[i / 4][i % 4];
  }

  __device__ __forceinline__ static void decay(StateSums& state, const Fades& fades) {
    const float factor = fades.since_start[kChunkRows - 1];
#pragma unroll
    for (int i = 0; i < kDeltaHeadDim / 2; ++i) state[i / 4][i % 4] *= factor;
  }

  /// A factor for each row of the chunk.
  __device__ __forceinline__ void scale(ChunkSums& sums, const float* factors) const {
#pragma unroll
    for (int eight = 0; eight < kChunkRows / 8; ++eight) {
      const float2 two = *reinterpret_cast<const float2*>(factors + eight * 8 + lane % 4 * 2);
      sums[eight][0] *= two.x, sums[eight][1] *= two.y, sums[eight][2] *= two.x, sums[eight][3] *= two.y;
    }
  }

  /// Turns (K S)^T into (V - exp(G) K S)^T.
  __device__ __forceinline__ void subtract_from(SquareTile& values, const Fades& fades, ChunkSums& sums) const {
    scale(sums, fades.since_start);
#pragma unroll
    for (int row = 0; row < kChunkRows; row += 16) {
      uint32_t v[4];
      values.load_b_transposed(v, row, warp_col);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float* two = &sums[row / 8 + i % 2][i / 2 * 2];
        two[0] = low_bf16(v[i]) - two[0], two[1] = high_bf16(v[i]) - two[1];
      }
    }
  }

  /// Two neighbours of O^T, finished.
  __device__ __forceinline__ static uint32_t result(const ChunkSums& sums, int eight, int line) {
    const float unit = 1 / sqrtf(kDeltaHeadDim);
    return pack_bf16(sums[eight][line * 2] * unit, sums[eight][line * 2 + 1] * unit);
  }

 private:
  __device__ __forceinline__ float* first_element(const DeltaView& view) const {
    return view.matrix(view.sequences[0], head) + lane % 4 * 2 * kDeltaHeadDim + block_col + warp_col + lane / 4;
  }
  __device__ static constexpr int offset_of(int i) { return (i / 4 * 8 + i % 2) * kDeltaHeadDim + i / 2 % 2 * 8; }
};

}  // namespace halfbyte::kernels::sm80
