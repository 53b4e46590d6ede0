// The scan of sm80/delta_chunks.cuh on `wgmma`. Bound by one warpgroup's chain of GEMMs in each chunk, so another
// warp does the loading, and whatever is not on that chain runs beside a GEMM.
#include "kernels/gpu/launch.h"
#include "kernels/gpu/sm80/delta_chunks.cuh"
#include "kernels/gpu/sm90/sm90.h"
#include "kernels/gpu/sm90/wgmma.cuh"

namespace halfbyte::kernels::sm90 {
namespace {

using sm80::Fades;
using sm80::kChunkRows;
using sm80::kDeltaHeadDim;
using sm80::ScanPlace;
using sm80::SquareTile;

constexpr int kStages = 3;
constexpr int kThreads = kWarpgroupSize + kWarpSize;
constexpr int kMathsBarrier = 1;
static_assert(sizeof(SquareTile) == sizeof(Box<kChunkRows>), "a tile is a box, with the same swizzle");

struct ScanArgs {
  CUtensorMap convolved, relations, out;
  sm80::ChunkView chunks;
};

struct alignas(1024) Stage {
  SquareTile k[2], q[2], v, t, p;
  Fades fades;
};

struct SharedStorage {
  Stage stages[kStages];
  SquareTile results[2];
  Ring<kStages, 1> ring;
};

__device__ void load_chunks(const ScanArgs& args, const ScanPlace& at, SharedStorage& shared) {
  const DeltaNetSizes& sizes = args.chunks.view.sizes;
  Cursor<kStages> cursor;
  for (int chunk = 0; chunk < args.chunks.chunks; ++chunk, cursor.advance()) {
    Barrier& filled = shared.ring.claim(cursor, offsetof(Stage, fades) + sizeof(Fades));
    Stage& stage = shared.stages[cursor.stage];
    const int row = chunk * kChunkRows, index = at.head * args.chunks.chunks + chunk;
    for (int half = 0; half < 2; ++half) {
      load_box(&stage.k[half], args.convolved, 2 * sizes.key_col(at.head) + half * kBoxBytes, row, filled);
      load_box(&stage.q[half], args.convolved, 2 * sizes.query_col(at.head) + half * kBoxBytes, row, filled);
    }
    load_box(&stage.v, args.convolved, 2 * (sizes.value_col(at.head) + at.block_col), row, filled);
    load_box(&stage.t, args.relations, 0, index * kChunkRows, filled);
    load_box(&stage.p, args.relations, kBoxBytes, index * kChunkRows, filled);
    load_bytes(&stage.fades, args.chunks.fades + index, sizeof(Fades), filled);
  }
}

template <int kCols>
__device__ __forceinline__ auto& in_eights(Sums<float, kCols>& sums) {
  return reinterpret_cast<float(&)[kCols / 8][4]>(sums.values);
}

/// Sums, rounded, as the first operand of GEMMs.
template <int kCols>
struct Operand {
  uint32_t steps[kCols / 16][4];

  __device__ __forceinline__ explicit Operand(Sums<float, kCols>& sums) {
#pragma unroll
    for (int step = 0; step < kCols / 16; ++step) {
      pack_a(steps[step], in_eights(sums), 2 * step);
#pragma unroll
      for (uint32_t& pair : steps[step]) asm volatile("" : "+r"(pair)::"memory");  // made before the GEMMs begin
    }
  }

  /// Starts sums (+)= this b^T, for the boxes from `b` on, as one group.
  __device__ __forceinline__ void multiply(Sums<float, kChunkRows>& sums, const SquareTile* b, bool adds) const {
    const uint64_t first = describe(b);
    sums.pin();
    begin_mmas();
#pragma unroll
    for (int step = 0; step < kCols / 16; ++step) {
      mma_bf16(sums, steps[step], advance(first, step / kStepsPerBox * sizeof(SquareTile) + step % kStepsPerBox * 32),
               adds || step > 0);
    }
    commit_mmas();
  }

  /// Starts state += this K.
  __device__ __forceinline__ void add_to_state(Sums<float, kDeltaHeadDim>& state, const SquareTile* keys) const {
    const uint64_t first = describe(keys, sizeof(SquareTile));
    state.pin();
    begin_mmas();
#pragma unroll
    for (int step = 0; step < kCols / 16; ++step)
      mma_bf16_transposed(state, steps[step], advance(first, step * 16 * kBoxBytes), true);
    commit_mmas();
  }
};

__device__ __forceinline__ void store_results(const ScanArgs& args, const ScanPlace& at, const sm80::ChunkSums& results,
                                              int chunk, SquareTile& tile) {
#pragma unroll
  for (int eight = 0; eight < kChunkRows / 8; eight += 2) {
    const auto pair = [&](int i) { return ScanPlace::result(results, eight + i % 2, i / 2); };
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     shared_address(tile.at(eight * 8 + at.lane % 16, at.warp_col / 8 + at.lane / 16))),
                 "r"(pair(0)), "r"(pair(1)), "r"(pair(2)), "r"(pair(3))
                 : "memory");
  }
  publish_to_tma();
  await_stores<0>();  // the other tile is free for the next chunk
  sync_named(kMathsBarrier, kWarpgroupSize);
  if (threadIdx.x == 0) store_box(&tile, args.out, 2 * (at.head * kDeltaHeadDim + at.block_col), chunk * kChunkRows);
}

__device__ __forceinline__ void advance_state(const ScanArgs& args, const ScanPlace& at, SharedStorage& shared) {
  Sums<float, kDeltaHeadDim> state;
  Sums<float, kChunkRows> surprises{}, results{}, updates{};
  at.load_state(args.chunks.view, in_eights(state));
  Cursor<kStages> cursor;
  for (int chunk = 0; chunk < args.chunks.chunks; ++chunk, cursor.advance()) {
    Stage& stage = shared.stages[cursor.stage];
    const Operand<kDeltaHeadDim> old_state(state);
    shared.ring.await(cursor);
    ScanPlace::decay(in_eights(state), stage.fades);
    state.pin();
    old_state.multiply(surprises, stage.k, false);
    old_state.multiply(results, stage.q, false);
    await_mmas<1>();
    surprises.pin();
    at.subtract_from(stage.v, stage.fades, in_eights(surprises));
    Operand<kChunkRows>(surprises).multiply(updates, &stage.t, false);
    await_mmas<1>();
    results.pin();
    at.scale(in_eights(results), stage.fades.since_start);
    await_mmas<0>();
    updates.pin();
    Operand<kChunkRows>(updates).multiply(results, &stage.p, true);
    at.scale(in_eights(updates), stage.fades.until_end);
    Operand<kChunkRows>(updates).add_to_state(state, stage.k);
    await_mmas<1>();
    results.pin();
    store_results(args, at, in_eights(results), chunk, shared.results[chunk % 2]);
    await_mmas<0>();
    state.pin();
    shared.ring.drained[cursor.stage].arrive_as_warp();
  }
  at.store_state(args.chunks.view, in_eights(state));
  await_stores<0>();
}

__global__ void __launch_bounds__(kThreads, 1) scan_in_warpgroup(const __grid_constant__ ScanArgs args) {
  auto& shared = shared_storage<SharedStorage>();
  if (threadIdx.x == 0) shared.ring.init(kWarpgroupSize / kWarpSize);
  publish_to_tma();
  __syncthreads();
  await_earlier_kernels();
  const ScanPlace at;
  if (warpgroup_index() == 0) {
    advance_state(args, at, shared);
  } else if (at.lane == 0) {
    load_chunks(args, at, shared);
  }
}

}  // namespace

void scan_chunks(Context& ctx, const DeltaNetCall& call, const Tensor& convolved, const ChunkRelations& relations) {
  ctx.note_use("sm90.delta_scan");
  launch(ctx, scan_in_warpgroup,
         {.blocks_x = 2 * call.weights.sizes.value_heads, .threads = kThreads, .shared_bytes = sizeof(SharedStorage)},
         ScanArgs{make_tensor_map(convolved, kChunkRows),
                  make_tensor_map(relations.matrices, kChunkRows),
                  make_tensor_map(call.out, kChunkRows),
                  {DeltaView(call, convolved), relations}});
}

}  // namespace halfbyte::kernels::sm90
