// A GEMM of a few rows, bound by reading the weight once: a warp takes one of its rows, in any format.
#include "kernels/gpu/alignment.h"
#include "kernels/gpu/epilogue.cuh"
#include "kernels/gpu/generic/generic.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/reduce.cuh"
#include "kernels/gpu/weights.cuh"

namespace halfbyte::kernels {
namespace {

constexpr int kMostRows = 8;
constexpr int kThreads = 256;

struct GemvArgs {
  Rows x;
  MatrixView w;
  bool rounds_weights;
  EpilogueView epilogue;
};

__global__ void __launch_bounds__(kThreads) gemv(const GemvArgs args) {
  await_earlier_kernels();
  const int64_t n = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  if (n >= args.w.rows) return;
  float sums[kMostRows] = {};
  for (int64_t col = lane * kChunk; col < args.w.cols; col += kWarpSize * kChunk) {
    Chunk weights = load_weight_chunk(args.w, n, col);
    if (args.rounds_weights) {
#pragma unroll
      for (float& weight : weights.values) weight = DeviceRoundToBf16{}(weight);
    }
#pragma unroll
    for (int m = 0; m < kMostRows; ++m) {
      if (m >= args.epilogue.out_rows) break;
      const Chunk x = args.x.load_chunk(m, col);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) sums[m] = fmaf(x[i], weights[i], sums[m]);
    }
  }
  float sum = 0;
#pragma unroll
  for (int m = 0; m < kMostRows; ++m) {
    if (m >= args.epilogue.out_rows) break;
    const float total = reduce_lanes<Sum>(sums[m]);
    if (m == lane) sum = total;
  }
  const EpilogueView& epilogue = args.epilogue;
  if (lane < epilogue.out_rows) epilogue.store(lane, n, epilogue.output(lane, n, sum, epilogue.lora(lane, n)));
}

}  // namespace

bool generic::try_gemv(Context& ctx, const Gemm& gemm) {
  const auto& [x, w, epilogue, out] = gemm;
  if (x.rows > kMostRows || x.recipe != Recipe::wide || epilogue.swiglu || !has_whole_chunks(w.view())) return false;
  ctx.note_use("generic.gemv");
  // Larger GEMMs round such weights to the activations' bf16, and a result must not depend on the batch.
  const bool exceeds_bf16 =
      w.format == Format::dense ? w.codes.dtype() != DType::bf16 : w.format == Format::fp8 && w.block_cols > 0;
  const Tensor rows = aligned(ctx, x.values);
  launch(ctx, gemv, {.blocks_x = ceil_div(w.rows, kThreads / kWarpSize), .threads = kThreads},
         GemvArgs{rows, w.view(), exceeds_bf16 && x.dtype == DType::bf16, {{}, w.global_scales, epilogue, out}});
  return true;
}

}  // namespace halfbyte::kernels
