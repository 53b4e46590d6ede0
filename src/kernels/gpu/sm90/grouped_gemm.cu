// A grouped GEMM of a few rows with bf16 or FP8 weights, in one launch, bound by reading them once.
//
// A block streams 64 rows of the weight through a ring, as the MMA's rows. Attention comes before it and leaves memory
// idle, so each block uses its early start to fill its ring. Prefetching more into L2 gains nothing on an H100.
#include "kernels/gpu/alignment.h"
#include "kernels/gpu/generic/generic.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/rows.cuh"
#include "kernels/gpu/sm90/sm90.h"
#include "kernels/gpu/sm90/wgmma.cuh"

namespace halfbyte::kernels {
namespace {

using namespace sm90;

constexpr int kOutputs = 64;
constexpr int kBoxes = 2;
constexpr int kStageBytes = kBoxes * kBoxBytes;  // of a row
constexpr int kThreads = kWarpgroupSize + kWarpSize;
constexpr int64_t kMostRows = 128;
constexpr int64_t kMostFp8Rows = 32;

/// A block takes `kRows` rows of x. FP8 weights have a scale for each box. The stages fill half a
/// multiprocessor: with room for three blocks, they spread unevenly.
template <int kRowsOfX, bool kHasFp8, int kStageCount>
struct Shared {
  static constexpr int kRows = kRowsOfX, kStages = kStageCount;
  static constexpr bool kIsFp8 = kHasFp8;
  static constexpr int kInputBoxes = kIsFp8 ? 2 * kBoxes : kBoxes;
  struct Stage {
    Box<kOutputs> w[kBoxes];
    Box<kRows> x[kInputBoxes];
  } stages[kStages];
  Ring<kStages, 1> ring;
};

struct GroupedArgs {
  CUtensorMap x, w;

  Rows block_scales;
  const float* w_scales;
  Rows out;
  int rows;
  int group_outputs;
  int depth_stages;
};

/// `await_earlier_kernels`, but the next kernel does not start early. Its blocks would crowd onto the multiprocessors
/// that are free first, which costs wo_b 5 us on an H100.
__device__ __forceinline__ void await_without_inviting() { cudaGridDependencySynchronize(); }

template <class Storage>
__device__ void load_stages(const GroupedArgs& args, Storage& shared) {
  constexpr int kStages = Storage::kStages;
  const int first_output = blockIdx.y * kOutputs;
  const int first_depth = first_output / args.group_outputs * args.depth_stages;
  const auto load_weights = [&](const Cursor<kStages>& cursor, int depth) {
    Barrier& filled = shared.ring.claim(cursor, sizeof shared.stages[0]);
    for (int box = 0; box < kBoxes; ++box)
      load_box(&shared.stages[cursor.stage].w[box], args.w, (depth * kBoxes + box) * kBoxBytes, first_output, filled);
  };
  for (int depth = 0; depth < min(kStages, args.depth_stages); ++depth) load_weights({depth, 0}, depth);
  await_without_inviting();
  Cursor<kStages> cursor;
  for (int depth = 0; depth < args.depth_stages; ++depth, cursor.advance()) {
    if (depth >= kStages) load_weights(cursor, depth);
    for (int box = 0; box < Storage::kInputBoxes; ++box) {
      load_box(&shared.stages[cursor.stage].x[box], args.x,
               ((first_depth + depth) * Storage::kInputBoxes + box) * kBoxBytes, blockIdx.x * Storage::kRows,
               shared.ring.filled[cursor.stage]);
    }
  }
}

template <int kRows, class Stage>
__device__ __forceinline__ void add_bf16_stage(Sums<float, kRows>& sums, const Stage& stage) {
  sums.pin();
  begin_mmas();
#pragma unroll
  for (int step = 0; step < kBoxes * kStepsPerBox; ++step) {
    const int box = step / kStepsPerBox, byte = step % kStepsPerBox * 32;
    mma_bf16(sums, advance(describe(&stage.w[box]), byte), advance(describe(&stage.x[box]), byte), true);
  }
  commit_mmas();
  await_mmas<0>();
  sums.pin();
}

/// A thread decodes four neighbouring columns of each 16, and reads the same four of x.
template <class Stage>
__device__ __forceinline__ void add_fp8_stage(Sums<float, 8>& sums, Stage& stage, const float2 (&scales)[2]) {
  const int lane = threadIdx.x % kWarpSize, row = threadIdx.x / kWarpSize * 16 + lane % 16;
#pragma unroll
  for (int box = 0; box < kBoxes; ++box) {
    float parts[2][4] = {};
#pragma unroll
    for (int piece = 0; piece < 8; piece += 2) {
      uint32_t codes[4];
      load_matrices(codes, stage.w[box].at(row, piece + lane / 16));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint4* eight = stage.x[2 * box + piece / 4].at(lane / 4, (piece + i) % 4 * 2 + lane % 4 / 2);
        const uint2 x = reinterpret_cast<const uint2*>(eight)[lane % 2];
        const uint32_t w[] = {decode_e4m3_pair(codes[2 * i], 0), decode_e4m3_pair(codes[2 * i + 1], 0),
                              decode_e4m3_pair(codes[2 * i], 1), decode_e4m3_pair(codes[2 * i + 1], 1)};
        kernels::mma_bf16(parts[i], w, x.x, x.y);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      sums[i] = fmaf(parts[0][i] + parts[1][i], box == 0 ? scales[i / 2].x : scales[i / 2].y, sums[i]);
  }
  __syncwarp();
}

template <class Storage>
__device__ void multiply_stages(const GroupedArgs& args, Storage& shared) {
  constexpr int kRows = Storage::kRows, kStages = Storage::kStages;
  const int lane = threadIdx.x % kWarpSize;
  const int output = blockIdx.y * kOutputs + threadIdx.x / kWarpSize * 16 + lane / 4;
  const float scales[] = {args.w_scales[output], args.w_scales[output + 8]};
  await_without_inviting();

  Sums<float, kRows> sums{};
  Cursor<kStages> cursor;
  for (int depth = 0; depth < args.depth_stages; ++depth, cursor.advance()) {
    if constexpr (Storage::kIsFp8) {
      const float2 block_scales[] = {*args.block_scales.at<float2>(output, depth),
                                     *args.block_scales.at<float2>(output + 8, depth)};
      shared.ring.await(cursor);
      add_fp8_stage(sums, shared.stages[cursor.stage], block_scales);
    } else {
      shared.ring.await(cursor);
      add_bf16_stage(sums, shared.stages[cursor.stage]);
    }
    shared.ring.release(cursor.stage);
  }
#pragma unroll
  for (int i = 0; i < sums.kSize; ++i) {
    const int row = blockIdx.x * kRows + i / 4 * 8 + lane % 4 * 2 + i % 2;
    if (row < args.rows) args.out.store(row, output + i / 2 % 2 * 8, sums[i] * scales[i / 2 % 2]);
  }
}

template <class Storage>
__global__ void __launch_bounds__(kThreads) stream_groups(const __grid_constant__ GroupedArgs args) {
  auto& shared = shared_storage<Storage>();
  if (threadIdx.x == 0) shared.ring.init(4);
  publish_barriers();
  if (warpgroup_index() == 0) {
    multiply_stages(args, shared);
  } else if (threadIdx.x == kWarpgroupSize) {
    load_stages(args, shared);
  }
}

template <class Storage>
void launch_with(Context& ctx, const Tensor& x, const QuantMatrix& w, int64_t group_outputs, const Tensor& out) {
  ctx.note_use("sm90.grouped_product");
  launch(ctx, stream_groups<Storage>,
         {.blocks_x = ceil_div(x.rows(), Storage::kRows),
          .blocks_y = w.rows / kOutputs,
          .threads = kThreads,
          .shared_bytes = sizeof(Storage)},
         GroupedArgs{make_tensor_map(x, Storage::kRows), make_tensor_map(w.codes, kOutputs), w.block_scales,
                     w.global_scales.data<float>(), out, static_cast<int>(x.rows()), static_cast<int>(group_outputs),
                     static_cast<int>(w.codes.bytes() / w.rows / kStageBytes)});
}

}  // namespace

bool Sm90::try_grouped_linear(Context& ctx, const Tensor& x, const QuantMatrix& w, const Tensor& out) const {
  const int64_t group_outputs = w.rows / (x.cols() / w.cols);
  const bool is_readable = x.dtype() == DType::bf16 && is_aligned(x) && is_aligned(w.codes) &&
                           w.cols % kStageBytes == 0 && group_outputs % kGemmOutputs == 0;
  if (!is_readable) return Sm80::try_grouped_linear(ctx, x, w, out);
  const bool is_fp8 = w.format == Format::fp8 && w.codes.dtype() == DType::e4m3 && w.block_cols == kBoxBytes;
  const bool is_bf16 = w.format == Format::dense && w.codes.dtype() == DType::bf16;
  if (is_fp8 && x.rows() <= kMostFp8Rows) {
    launch_with<Shared<8, true, 5>>(ctx, x, w, group_outputs, out);
  } else if (is_bf16 && x.rows() <= 8) {
    launch_with<Shared<8, false, 6>>(ctx, x, w, group_outputs, out);
  } else if (is_bf16 && x.rows() <= kMostRows) {
    launch_with<Shared<64, false, 3>>(ctx, x, w, group_outputs, out);
  } else if (is_fp4(w.format) && x.rows() <= kMostRows) {
    return false;
  } else {
    gemm(ctx, {x}, expand(ctx, w, Recipe::wide, DType::bf16), {}, out);
  }
  return true;
}

}  // namespace halfbyte::kernels
