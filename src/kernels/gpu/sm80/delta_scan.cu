// The scan of delta_chunks.cuh on `mma.sync`. Bound by one warp's chain of GEMMs in each chunk.
#include "kernels/gpu/launch.h"
#include "kernels/gpu/sm80/delta_chunks.cuh"

namespace halfbyte::kernels::sm80 {
namespace {

/// What a chunk needs first, and is copied during the chunk before it.
struct ChunkHeads {
  HeadTile q, k;

  __device__ void start_copy(const DeltaView& view, const ScanPlace& at, int chunk) {
    q.start_copy(view.convolved, chunk * kChunkRows, view.run_rows, view.sizes.query_col(at.head));
    k.start_copy(view.convolved, chunk * kChunkRows, view.run_rows, view.sizes.key_col(at.head));
  }
};

struct SharedStorage {
  ChunkHeads heads[2];
  SquareTile v, t, p;
  Fades fades;

  /// All but the heads. It arrives while they meet the state.
  __device__ void start_copy(const ChunkView& args, const ScanPlace& at, int chunk) {
    const DeltaView& view = args.view;
    const int index = at.head * args.chunks + chunk;
    if (threadIdx.x < sizeof(Fades) / sizeof(uint4)) {
      copy_async(reinterpret_cast<uint4*>(&fades) + threadIdx.x,
                 reinterpret_cast<const uint4*>(args.fades + index) + threadIdx.x, true);
    }
    v.start_copy(view.convolved, chunk * kChunkRows, view.run_rows, view.sizes.value_col(at.head) + at.block_col);
    t.start_copy(args.relations, index * kChunkRows, (index + 1) * kChunkRows, 0);
    p.start_copy(args.relations, index * kChunkRows, (index + 1) * kChunkRows, kChunkRows);
  }
};

/// sums += x lower^T, for a lower triangle.
__device__ __forceinline__ void add_triangle(ChunkSums& sums, const ChunkSums& x, SquareTile& lower) {
#pragma unroll
  for (int col = 0; col < kChunkRows; col += 16) {
    uint32_t a[4], b[4];
    pack_a(a, x, col / 8);
#pragma unroll
    for (int row = col; row < kChunkRows; row += 16) {
      lower.load_b(b, row, col);
      mma_pair(sums, row / 8, a, b);
    }
  }
}

__device__ __forceinline__ void read_state(const StateSums& state, ChunkHeads& heads, ChunkSums& by_key,
                                           ChunkSums& by_query) {
#pragma unroll
  for (int col = 0; col < kDeltaHeadDim; col += 16) {
    uint32_t a[4], k[4], q[4];
    pack_a(a, state, col / 8);
#pragma unroll
    for (int row = 0; row < kChunkRows; row += 16) {
      heads.k.load_b(k, row, col);
      heads.q.load_b(q, row, col);
      mma_pair(by_key, row / 8, a, k);
      mma_pair(by_query, row / 8, a, q);
    }
  }
}

__device__ __forceinline__ void write_state(StateSums& state, ChunkHeads& heads, const ChunkSums& updates) {
#pragma unroll
  for (int row = 0; row < kChunkRows; row += 16) {
    uint32_t a[4], k[4];
    pack_a(a, updates, row / 8);
#pragma unroll
    for (int col = 0; col < kDeltaHeadDim; col += 16) {
      heads.k.load_b_transposed(k, row, col);
      mma_pair(state, col / 8, a, k);
    }
  }
}

__device__ __forceinline__ void store_results(const DeltaView& view, const ScanPlace& at, const ChunkSums& results,
                                              int chunk) {
  const int col = at.head * kDeltaHeadDim + at.block_col + at.warp_col;
#pragma unroll
  for (int n = 0; n < kChunkRows / 4; ++n) {
    const uint32_t pair = transpose_matrix(ScanPlace::result(results, n / 2, n % 2));
    const int row = chunk * kChunkRows + n / 2 * 8 + at.lane / 4;
    if (row < view.run_rows) *view.out.at<uint32_t>(row, (col + n % 2 * 8) / 2 + at.lane % 4) = pair;
  }
}

__global__ void __launch_bounds__(HeadTile::kThreads, 1) scan_in_warps(const __grid_constant__ ChunkView args) {
  auto& shared = shared_storage<SharedStorage>();
  await_earlier_kernels();
  const ScanPlace at;
  shared.heads[0].start_copy(args.view, at, 0);
  StateSums state;
  at.load_state(args.view, state);
  for (int chunk = 0; chunk < args.chunks; ++chunk) {
    await_copies<0>();
    __syncthreads();
    shared.start_copy(args, at, chunk);
    ChunkHeads& heads = shared.heads[chunk % 2];
    ChunkSums surprises = {}, results = {}, updates = {};
    read_state(state, heads, surprises, results);
    await_copies<0>();
    __syncthreads();
    if (chunk + 1 < args.chunks) shared.heads[(chunk + 1) % 2].start_copy(args.view, at, chunk + 1);
    at.subtract_from(shared.v, shared.fades, surprises);
    add_triangle(updates, surprises, shared.t);
    at.scale(results, shared.fades.since_start);
    add_triangle(results, updates, shared.p);
    store_results(args.view, at, results, chunk);
    at.scale(updates, shared.fades.until_end);
    ScanPlace::decay(state, shared.fades);
    write_state(state, heads, updates);
  }
  at.store_state(args.view, state);
}

}  // namespace

void scan_chunks(Context& ctx, const DeltaNetCall& call, const Tensor& convolved, const ChunkRelations& relations) {
  ctx.note_use("sm80.delta_scan");
  launch(ctx, scan_in_warps,
         {.blocks_x = 2 * call.weights.sizes.value_heads,
          .threads = HeadTile::kThreads,
          .shared_bytes = sizeof(SharedStorage)},
         ChunkView(DeltaView(call, convolved), relations));
}

}  // namespace halfbyte::kernels::sm80
