#include <optional>

#include "kernels/cpu/cpu.h"
#include "kernels/recipes.h"

namespace halfbyte::kernels::cpu {
namespace {

// Rows that are packed at a time, which bounds the scratch memory.
constexpr int64_t kSlabRows = 2 * kMostGemmRows;
constexpr int64_t kFewRows = 4;
// Fewer rows than this would not repay the decoding of their weights.
constexpr int64_t kFewestSplitRows = 24;

struct Packed {
  Tensor memory;
  PackedInput input{};
};

Packed pack(Context& ctx, const PreparedRows& x, int64_t rows, Method method, int64_t block_cols) {
  if (method == Method::dense_int8) return {{}, {method, nullptr, rows}};
  const Routines& simd = routines(ctx);
  const int64_t chunks = ceil_div(padded_cols(x.recipe, x.cols), chunk_cols(method));
  Packed packed{ctx.empty({chunks, rows, chunk_bytes(method)}, DType::u8)};
  packed.input = {method, packed.memory.data<std::byte>(), rows};
  for_row_ranges(ctx, rows, x.cols,
                 [&](Range range, int /*worker*/) { simd.pack_input(x, block_cols, packed.input, range); });
  return packed;
}

/// Runs a GEMM's tasks, each with its worker's scratch memory.
class Tasks {
 public:
  Tasks(Context& ctx, const CpuGemmArgs& args) : simd_(routines(ctx)), args_(args) {
    if (args.x.method == Method::dense_int8)
      scratch_.emplace(ctx, int8_scratch_floats(padded_cols(args.recipe, args.w.cols)));
  }

  void multiply(Range rows, Range tiles, int worker) const {
    CpuGemmArgs own = args_;
    if (scratch_) own.scratch = scratch_->of(worker);
    simd_.multiply(own, rows, tiles);
  }

 private:
  const Routines& simd_;
  const CpuGemmArgs& args_;
  std::optional<Scratch> scratch_;
};

// A few rows are bound by memory, which wants long streams: each thread first takes one long run of tiles, and the
// short runs that follow even out the finish.
void multiply_few_rows(Context& ctx, const CpuGemmArgs& args) {
  const Tasks tasks(ctx, args);
  const int64_t tiles = ceil_div(args.w.rows, kTileRows);
  const int64_t long_runs = std::min<int64_t>(tiles, ctx.threads().size());
  // Two for each thread, which together are a quarter of the work, unless they would be single streams.
  const int64_t short_run_tiles = tiles / (8 * long_runs);
  const int64_t short_runs = long_runs > 1 && short_run_tiles > 1 ? 2 * long_runs : 0;
  const int64_t short_tiles = short_runs * short_run_tiles;
  const int64_t long_tiles = tiles - short_tiles;
  ctx.threads().run(long_runs + short_runs, [&](int64_t task, int worker) {
    const bool is_long = task < long_runs;
    const Range own =
        is_long ? part_of(long_tiles, long_runs, task) : part_of(short_tiles, short_runs, task - long_runs);
    const int64_t first = is_long ? 0 : long_tiles;
    tasks.multiply({0, args.x.rows}, {first + own.begin, first + own.end}, worker);
  });
}

// Rows are split as far as a task's sums need it, and further only to give every thread work.
void multiply_many_rows(Context& ctx, const CpuGemmArgs& args) {
  const Tasks tasks(ctx, args);
  const int64_t rows = args.x.rows;
  const int64_t threads = ctx.threads().size();
  const int64_t tiles = ceil_div(args.w.rows, kTileRows);
  const int64_t tile_parts = std::min(tiles, 32 * threads);
  const int64_t row_parts =
      std::max(ceil_div(rows, kMostGemmRows), std::min(rows / kFewestSplitRows, ceil_div(8 * threads, tile_parts)));
  ctx.threads().run(row_parts * tile_parts, [&](int64_t task, int worker) {
    tasks.multiply(part_of(rows, row_parts, task / tile_parts), part_of(tiles, tile_parts, task % tile_parts), worker);
  });
}

}  // namespace

Method method_for(Recipe recipe, Format format) {
  if (!is_fp4(format)) return recipe == Recipe::int8_hadamard ? Method::dense_int8 : Method::dense;
  // An integer sum must not span two scales of either operand.
  const bool is_integer =
      recipe == Recipe::int8_block || recipe == Recipe::mxfp4 || (recipe == Recipe::nvfp4 && format == Format::nvfp4);
  return is_integer ? Method::fp4_int8 : Method::fp4_wide;
}

void note_method(Context& ctx, Method method) {
  if (method == Method::fp4_int8) HB_NOTE_CPU_KERNEL(ctx, "linear_int8");
  if (method == Method::fp4_wide) HB_NOTE_CPU_KERNEL(ctx, "linear_wide");
  if (method == Method::dense) HB_NOTE_CPU_KERNEL(ctx, "linear_dense");
  if (method == Method::dense_int8) HB_NOTE_CPU_KERNEL(ctx, "linear_dense_int8");
}

void Cpu::linear(Context& ctx, const Gemm& gemm) const {
  const QuantMatrix& w = gemm.w;
  const Epilogue& epilogue = gemm.epilogue;
  const Method method = method_for(gemm.x.recipe, w.format);
  const int64_t rank = epilogue.lora_input.cols();
  note_method(ctx, method);
  for (int64_t first = 0; first < gemm.x.rows && w.rows > 0; first += kSlabRows) {
    const int64_t rows = std::min(kSlabRows, gemm.x.rows - first);
    const PreparedRows x = rows_of(gemm.x, first);
    const Packed input = pack(ctx, x, rows, method, w.block_cols);
    const PreparedRows lora_rows{Recipe::wide, rank, rows_of(epilogue.lora_input, first), {}, nullptr};
    const Packed lora = rank > 0 ? pack(ctx, lora_rows, rows, Method::dense, 0) : Packed{};
    const auto multiply = rows <= kFewRows ? multiply_few_rows : multiply_many_rows;
    multiply(ctx, {.x = input.input,
                   .recipe = x.recipe,
                   .row_scales = x.row_scales,
                   .w = w.view(),
                   .codes = rows_of(w.codes),
                   .lora_input = lora.input,
                   .lora_weight = rows_of(epilogue.lora_weight),
                   .rank = rank,
                   .bias = epilogue.bias.data<float>(),
                   .out = rows_of(gemm.out, first),
                   .x_codes = x.values,
                   .is_rotated = shares_rotation(w, x.recipe),
                   .scratch = nullptr});
  }
}

}  // namespace halfbyte::kernels::cpu
