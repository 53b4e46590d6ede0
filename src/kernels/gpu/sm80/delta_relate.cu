// T and P of delta_chunks.cuh. Bound by memory. A block takes one chunk of one key head, whose K K^T and Q K^T serve
// all its value heads, and a warp 16 rows. Only the 16 x 16 blocks on the diagonal are inverted by substitution, in
// f32; the rest of T follows from them on tensor cores, in f16 for its three more bits.
#include <cuda_fp16.h>

#include "kernels/gpu/launch.h"
#include "kernels/gpu/sm80/delta_chunks.cuh"

namespace halfbyte::kernels::sm80 {
namespace {

constexpr int kBlock = 16;
constexpr int kWarps = kChunkRows / kBlock;

struct WarpStorage {
  alignas(16) float diagonal[kBlock][kBlock + 4];  ///< of -A, where T = (1 + A)^-1 diag(beta)
  float decay_sums[kChunkRows];
  float strengths[kChunkRows];
};

struct SharedStorage {
  HeadTile queries;  ///< then [T | P] on its way out: a warp reads only its own rows
  HeadTile keys;
  SquareTile factors;  ///< f16: -A below the diagonal blocks, and their inverses in their place
  WarpStorage warps[kWarps];
};

__device__ __forceinline__ uint32_t pack_f16(float low, float high) {
  const __half2 pair = __floats2half2_rn(low, high);
  return *reinterpret_cast<const uint32_t*>(&pair);
}

/// 16 x 16 sums.
struct Block {
  float sums[2][4] = {};

  __device__ __forceinline__ void pack(uint32_t (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = pack_f16(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]);
  }

  /// Adds `a` times a block of `factors`.
  __device__ __forceinline__ void add(const uint32_t (&a)[4], SquareTile& factors, int block_row, int block_col) {
    uint32_t b[4];
    factors.load_b_transposed(b, block_row * kBlock, block_col * kBlock);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float(&d)[4] = sums[half];
      asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
          "{%0, %1, %2, %3};"
          : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
          : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * half]), "r"(b[2 * half + 1]));
    }
  }
};

struct WarpRelations {
  SharedStorage& shared;
  const int chunk = blockIdx.y;
  const int lane = threadIdx.x % kWarpSize;
  const int warp = threadIdx.x / kWarpSize;
  const int first = warp * kBlock;
  WarpStorage& own = shared.warps[warp];
  ChunkSums by_query = {}, by_key = {};

  template <class Tile>
  __device__ __forceinline__ uint32_t& pair_in(Tile& tile, int row, int eight) const {
    return reinterpret_cast<uint32_t*>(tile.at(row, eight))[lane % 4];
  }

  __device__ __forceinline__ void multiply() {
#pragma unroll
    for (int col = 0; col < kDeltaHeadDim; col += 16) {
      uint32_t q[4], k[4], earlier[4];
      shared.queries.load_a(q, first, col);
      shared.keys.load_a(k, first, col);
#pragma unroll
      for (int row = 0; row < kChunkRows; row += 16) {
        if (row > first) continue;
        shared.keys.load_b(earlier, row, col);
        mma_pair(by_query, row / 8, q, earlier);
        mma_pair(by_key, row / 8, k, earlier);
      }
    }
  }

  /// A lane takes two rows. Those past the end neither write nor decay.
  __device__ __forceinline__ void read_gates(const ChunkView& args, int head) const {
    float logs[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = chunk * kChunkRows + 2 * lane + i, inside = min(row, args.view.run_rows - 1);
      const float log = args.view.log_decay_at(inside, head), strength = args.view.strength_at(inside, head);
      logs[i] = row == inside ? log : 0;
      own.strengths[2 * lane + i] = row == inside ? strength : 0;
    }
    float through = logs[0] + logs[1];
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2) {
      const float earlier = shuffle_from(through, lane - step);
      if (lane >= step) through += earlier;
    }
    const float before = shuffle_from(through, lane - 1), total = shuffle_from(through, kWarpSize - 1);
    const float sums[] = {(lane > 0 ? before : 0) + logs[0], through};
    Fades& fades = args.fades[head * args.chunks + chunk];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      own.decay_sums[2 * lane + i] = sums[i];
      if (warp == 0) fades.since_start[2 * lane + i] = __expf(sums[i]);
      if (warp == 1) fades.until_end[2 * lane + i] = __expf(total - sums[i]);
    }
    __syncwarp();
  }

  /// Writes P and -A.
  __device__ __forceinline__ void fade() const {
#pragma unroll
    for (int n = 0; n < kChunkRows / 4; ++n) {
      const int eight = n / 2, i = first + n % 2 * 8 + lane / 4, j = eight * 8 + lane % 4 * 2;
      const auto since = [&](int from) { return from <= i ? __expf(own.decay_sums[i] - own.decay_sums[from]) : 0; };
      const float fades[] = {since(j), since(j + 1)};
      const float *q = &by_query[eight][n % 2 * 2], *k = &by_key[eight][n % 2 * 2];
      pair_in(shared.queries, i, kChunkRows / 8 + eight) = pack_bf16(q[0] * fades[0], q[1] * fades[1]);
      const float factor = -own.strengths[i];
      const float2 below{j < i ? factor * k[0] * fades[0] : 0, j + 1 < i ? factor * k[1] * fades[1] : 0};
      if (eight / 2 < warp) pair_in(shared.factors, i, eight) = pack_f16(below.x, below.y);
      if (eight / 2 == warp) *reinterpret_cast<float2*>(&own.diagonal[i - first][j - first]) = below;
    }
    __syncwarp();
  }

  /// A lane finds one column.
  __device__ __forceinline__ void invert_diagonal() const {
    const int col = lane % kBlock;
    float column[kBlock];
#pragma unroll
    for (int i = 0; i < kBlock; ++i) {
      column[i] = i == col ? 1 : 0;
#pragma unroll
      for (int j = 0; j < i; ++j) column[i] = fmaf(own.diagonal[i][j], column[j], column[i]);
    }
#pragma unroll
    for (int i = 0; i < kBlock; i += 2) {
      const bool is_odd = lane >= kBlock;
      reinterpret_cast<__half*>(shared.factors.at(first + i + is_odd, (first + col) / 8))[col % 8] =
          __float2half(is_odd ? column[i + 1] : column[i]);
    }
  }

  /// This warp's rows of X (1 + A) = 1, block by block from the right. Blocks above the diagonal come out as zeros.
  __device__ __forceinline__ void solve() const {
    uint32_t solved[kWarps][4];
#pragma unroll
    for (int col = kWarps - 1; col >= 0; --col) {
      Block known, block;
#pragma unroll
      for (int i = 0; i < 2; ++i) known.sums[0][i] = known.sums[1][2 + i] = col == warp && lane / 4 == lane % 4 * 2 + i;
#pragma unroll
      for (int later = col + 1; later < kWarps; ++later) known.add(solved[later], shared.factors, later, col);
      known.pack(solved[col]);
      block.add(solved[col], shared.factors, col, col);
      block.pack(solved[col]);
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const int eight = 2 * col + n / 2;
        const float *two = &block.sums[n / 2][n % 2 * 2], *strengths = &own.strengths[eight * 8 + lane % 4 * 2];
        pair_in(shared.queries, first + n % 2 * 8 + lane / 4, eight) =
            pack_bf16(two[0] * strengths[0], two[1] * strengths[1]);
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ void store(const ChunkView& args, int head) const {
#pragma unroll
    for (int i = 0; i < kBlock; i += 2) {
      const int row = first + i + lane / HeadTile::kPieces, piece = lane % HeadTile::kPieces;
      *args.relations.at<uint4>((head * args.chunks + chunk) * kChunkRows + row, piece) =
          *shared.queries.at(row, piece);
    }
  }
};

__global__ void __launch_bounds__(HeadTile::kThreads, 4) relate_rows(const __grid_constant__ ChunkView args) {
  __shared__ SharedStorage shared;
  await_earlier_kernels();
  const DeltaView& view = args.view;
  const int group = view.sizes.value_heads / view.sizes.key_heads, first_head = blockIdx.x * group;
  WarpRelations warp{shared};
  shared.queries.start_copy(view.convolved, warp.chunk * kChunkRows, view.run_rows, view.sizes.query_col(first_head));
  shared.keys.start_copy(view.convolved, warp.chunk * kChunkRows, view.run_rows, view.sizes.key_col(first_head));
  await_copies<0>();
  __syncthreads();
  warp.multiply();
  for (int head = first_head; head < first_head + group; ++head) {
    warp.read_gates(args, head);
    warp.fade();
    warp.invert_diagonal();
    __syncthreads();
    warp.solve();
    warp.store(args, head);
    __syncthreads();
  }
}

}  // namespace

ChunkRelations relate_chunks(Context& ctx, const DeltaNetCall& call, const Tensor& convolved, const Tensor& gates) {
  const DeltaNetSizes& sizes = call.weights.sizes;
  const int64_t chunks = ceil_div(convolved.rows(), kChunkRows);
  const ChunkRelations made{ctx.empty({sizes.value_heads * chunks * kChunkRows, 2 * kChunkRows}, DType::bf16),
                            ctx.empty({sizes.value_heads * chunks, sizeof(Fades)}, DType::u8)};
  launch(ctx, relate_rows, {.blocks_x = sizes.key_heads, .blocks_y = chunks, .threads = HeadTile::kThreads},
         ChunkView(DeltaView(call, convolved, gates), made));
  return made;
}

}  // namespace halfbyte::kernels::sm80
