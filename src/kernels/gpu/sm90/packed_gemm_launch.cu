// Chooses the packed GEMM's tile and how its blocks share the work.
#include <optional>

#include "kernels/gpu/alignment.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/sm90/packed_gemm.cuh"
#include "kernels/gpu/sm90/packed_stage.cuh"
#include "kernels/gpu/sm90/sm90.h"

namespace halfbyte::kernels::sm90 {
namespace {

/// A variant's tiles over one GEMM, and its cheapest plan for them.
struct Tiling {
  PackedVariant variant;
  int row_tiles;
  std::array<int, Partitions::kMost> tile_ends{}, output_ends{};
  PricedStreamK priced{};

  Tiling(const PackedVariant& variant, const Prepared& x, const QuantMatrix& w, int multiprocessors)
      : variant(variant), row_tiles(static_cast<int>(ceil_div(x.rows, variant.rows))) {
    for (int p = 0, tiles = 0, begin = 0; p < Partitions::kMost; begin = output_ends[p++]) {
      output_ends[p] = static_cast<int>(p + 1 < x.partitions.count ? x.partitions.ends[p] : w.rows);
      tile_ends[p] = tiles += static_cast<int>(ceil_div(output_ends[p] - begin, variant.outputs * variant.cluster));
    }
    priced = plan_stream_k(row_tiles * tile_ends.back(), static_cast<int>(ceil_div(w.cols, kWindowCols)),
                           multiprocessors / variant.cluster, costs(x.rows));
  }

  // Fitted on an H100 at the shapes of Qwen 27B and DeepSeek-V4-Pro.
  StreamKCosts costs(int64_t rows) const {
    constexpr double kWeightsPerClock = 4200, kSumsPerClock = 3, kExchangeClocks = 1000;
    const double weights = variant.outputs * variant.cluster * kWindowCols;
    const double sums = std::min<double>(rows, variant.rows) * variant.outputs;
    return {static_cast<double>(variant.window_clocks), weights / kWeightsPerClock / row_tiles,
            kExchangeClocks + sums / kSumsPerClock};
  }
};

Tiling choose_tiling(const Gemm& gemm, int multiprocessors) {
  const auto& [x, w, epilogue, out] = gemm;
  const auto inner_ends = std::span(x.partitions.ends).first(x.partitions.count - 1);
  const bool allows_slabs = out.dtype() == DType::bf16 && w.rows % 8 == 0 &&
                            std::ranges::all_of(inner_ends, [](int64_t end) { return end % kGroupOutputs == 0; });
  std::optional<Tiling> best;
  for (const PackedVariant& variant : packed_variants(x.recipe, w.format)) {
    if (variant.has_slabs && !allows_slabs) continue;
    const Tiling tiling(variant, x, w, multiprocessors);
    if (!best || tiling.priced.clocks < best->priced.clocks) best = tiling;
  }
  return *best;
}

/// Kept for the context's life, since a recorded step points into it.
float4* split_k_slots(Context& ctx) {
  struct SplitKSlots {
    Tensor slots;
  };
  Tensor& slots = ctx.backend_state<SplitKSlots>().slots;
  if (!slots) {
    const Tensor fresh = Tensor::empty({2 * ctx.gpu().multiprocessors, kMostBlockSums}, DType::f32, ctx.device());
    gpu::fill_apart(fresh.data(), 0xFF, fresh.bytes());
    slots = fresh;
  }
  return slots.data<float4>();
}

}  // namespace

// A matrix whose width allows it must be aligned, so that where it lies never decides the tile, and with it the bits.
bool suits_packed_gemm(const Tensor& matrix) {
  return matrix.cols() % 8 == 0 ? is_aligned(matrix)
                                : matrix.row_stride() % 2 == 0 && reinterpret_cast<uintptr_t>(matrix.data()) % 8 == 0;
}

void packed_gemm(Context& ctx, const Gemm& gemm) {
  const auto& [x, w, epilogue, out] = gemm;
  ctx.note_use("sm90.packed_gemm");
  const Tiling tiling = choose_tiling(gemm, ctx.gpu().multiprocessors);
  const PackedVariant& variant = tiling.variant;
  const int tiles = variant.outputs / kTileRows;
  const int scale_bytes = static_cast<int>(kTileRows * kStageCols / w.block_cols);
  // Weights that are read once or twice must not push x and the partial sums out of L2.
  const uint64_t weight_policy = tiling.row_tiles <= 2 ? kEvictFirst : kEvictNormally;
  const PackedGemmArgs args{make_tensor_map(x.values, variant.rows / variant.cluster),
                            make_lined_map(w.codes, {kBoxBytes, kBoxBytes, kStageWords, tiles}),
                            make_lined_map(w.block_scales, {w.block_scales.cols(), scale_bytes, 1, tiles}),
                            make_tensor_map(variant.has_slabs ? out : Tensor(), variant.rows),
                            make_tensor_map(variant.has_slabs ? epilogue.residual.base : Tensor(), variant.rows),
                            {x.row_scales, w.global_scales, epilogue, out},
                            w.e4m3_units.data<float>(),
                            split_k_slots(ctx),
                            tiling.priced.plan,
                            tiling.row_tiles,
                            tiling.tile_ends,
                            tiling.output_ends,
                            weight_policy};
  launch(ctx, variant.kernel,
         {.blocks_x = int64_t{args.plan.workers} * variant.cluster,
          .threads = variant.threads,
          .shared_bytes = variant.shared_bytes,
          .cluster_x = variant.cluster},
         args);
}

}  // namespace halfbyte::kernels::sm90
