// The scan of delta_chunks.cuh on `mma.sync`. Bound by one warp's chain of products in each chunk.
#include "kernels/gpu/launch.h"
#include "kernels/gpu/sm80/delta_chunks.cuh"

namespace halfbyte::kernels::sm80 {
namespace {

constexpr int kStages = 2;

struct Stage {
  HeadTile q, k;
  SquareTile v, t, p;
  Fades fades;

  __device__ void start_copy(const ChunkView& args, const ScanPlace& at, int chunk) {
    const DeltaView& view = args.view;
    const int index = at.head * args.chunks + chunk;
    if (threadIdx.x < sizeof(Fades) / sizeof(uint4)) {
      copy_async(reinterpret_cast<uint4*>(&fades) + threadIdx.x,
                 reinterpret_cast<const uint4*>(args.fades + index) + threadIdx.x, true);
    }
    q.start_copy(view.convolved, chunk * kChunkRows, view.run_rows, view.sizes.query_col(at.head));
    k.start_copy(view.convolved, chunk * kChunkRows, view.run_rows, view.sizes.key_col(at.head));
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
      mma_bf16_pair(sums, row / 8, a, b);
    }
  }
}

__device__ __forceinline__ void read_state(const StateSums& state, Stage& stage, ChunkSums& by_key,
                                           ChunkSums& by_query) {
#pragma unroll
  for (int col = 0; col < kDeltaHeadDim; col += 16) {
    uint32_t a[4], k[4], q[4];
    pack_a(a, state, col / 8);
#pragma unroll
    for (int row = 0; row < kChunkRows; row += 16) {
      stage.k.load_b(k, row, col);
      stage.q.load_b(q, row, col);
      mma_bf16_pair(by_key, row / 8, a, k);
      mma_bf16_pair(by_query, row / 8, a, q);
    }
  }
}

__device__ __forceinline__ void write_state(StateSums& state, Stage& stage, const ChunkSums& updates) {
#pragma unroll
  for (int row = 0; row < kChunkRows; row += 16) {
    uint32_t a[4], k[4];
    pack_a(a, updates, row / 8);
#pragma unroll
    for (int col = 0; col < kDeltaHeadDim; col += 16) {
      stage.k.load_b_transposed(k, row, col);
      mma_bf16_pair(state, col / 8, a, k);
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
  auto& stages = shared_storage<Stage[kStages]>();
  await_earlier_kernels();
  const ScanPlace at;
  stages[0].start_copy(args, at, 0);
  StateSums state;
  at.load_state(args.view, state);
  for (int chunk = 0; chunk < args.chunks; ++chunk) {
    await_copies<0>();
    __syncthreads();
    if (chunk + 1 < args.chunks) stages[(chunk + 1) % kStages].start_copy(args, at, chunk + 1);
    Stage& stage = stages[chunk % kStages];
    ChunkSums surprises = {}, results = {}, updates = {};
    read_state(state, stage, surprises, results);
    at.subtract_from(stage.v, stage.fades, surprises);
    add_triangle(updates, surprises, stage.t);
    at.scale(results, stage.fades.since_start);
    add_triangle(results, updates, stage.p);
    store_results(args.view, at, results, chunk);
    at.scale(updates, stage.fades.until_end);
    ScanPlace::decay(state, stage.fades);
    write_state(state, stage, updates);
  }
  at.store_state(args.view, state);
}

}  // namespace

bool has_room_for_scan(const gpu::Properties& card) {
  static_assert(kStages * sizeof(Stage) <= 163 * 1024, "an A100's limit; cards not named below have 99 KB");
  return card.capability == 80 || card.capability == 87 || card.capability / 10 == 9 || card.capability / 10 == 10;
}

void scan_chunks(Context& ctx, const DeltaNetCall& call, const Tensor& convolved, const ChunkRelations& relations) {
  ctx.note_use("sm80.delta_scan");
  launch(ctx, scan_in_warps,
         {.blocks_x = 2 * call.weights.sizes.value_heads,
          .threads = HeadTile::kThreads,
          .shared_bytes = kStages * sizeof(Stage)},
         ChunkView(DeltaView(call, convolved), relations));
}

}  // namespace halfbyte::kernels::sm80
