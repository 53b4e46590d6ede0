#include "kernels/cpu/driver.h"
#include "kernels/recipes.h"

namespace halfbyte::kernels::cpu {
namespace {

// Rows that are packed at a time, which bounds the scratch memory.
constexpr int64_t kSlabRows = 2 * kMostProductRows;
// Fewer rows than this would not repay the decoding of their weights.
constexpr int64_t kFewestSplitRows = 24;

Method method_for(Recipe recipe, Format format) {
  if (!is_fp4(format)) return Method::dense;
  // An integer sum must not span two scales of either operand.
  const bool is_integer =
      recipe == Recipe::int8_block || recipe == Recipe::mxfp4 || (recipe == Recipe::nvfp4 && format == Format::nvfp4);
  return is_integer ? Method::fp4_int8 : Method::fp4_wide;
}

void note_method(Context& ctx, Method method) {
  if (method == Method::fp4_int8) HB_NOTE_CPU_KERNEL(ctx, "linear_int8");
  if (method == Method::fp4_wide) HB_NOTE_CPU_KERNEL(ctx, "linear_wide");
  if (method == Method::dense) HB_NOTE_CPU_KERNEL(ctx, "linear_dense");
}

struct Packed {
  Tensor memory;
  PackedInput input{};
};

Packed pack(Context& ctx, const PreparedRows& x, int64_t rows, Method method, int64_t block_cols) {
  const Routines& simd = routines(ctx);
  const int64_t chunks = ceil_div(padded_cols(x.recipe, x.cols), chunk_cols(method));
  Packed packed{ctx.empty({chunks, rows, chunk_bytes(method)}, DType::u8)};
  packed.input = {method, packed.memory.data<std::byte>(), rows};
  for_row_ranges(ctx, rows, x.cols,
                 [&](Range range, int /*worker*/) { simd.pack_input(x, block_cols, packed.input, range); });
  return packed;
}

// Tasks are runs of tiles, so that each reads one stream of weights. Rows are split only to give every thread work.
void multiply(Context& ctx, const ProductArgs& args) {
  const Routines& simd = routines(ctx);
  const int64_t rows = args.x.rows;
  const int64_t threads = ctx.threads().size();
  const int64_t tiles = ceil_div(args.w.rows, kTileRows);
  const bool is_few = rows < kFewestSplitRows;
  // A few rows are bound by memory, which wants long streams; many rows gain more from tasks that end together.
  const int64_t unit = is_few && tiles >= kStreams * threads ? kStreams : 1;
  const int64_t units = ceil_div(tiles, unit);
  const int64_t tile_parts = std::min(units, threads * (is_few ? 2 : 32));
  const int64_t row_parts =
      std::max(ceil_div(rows, kMostProductRows), std::min(rows / kFewestSplitRows, ceil_div(8 * threads, tile_parts)));
  ctx.threads().run(row_parts * tile_parts, [&](int64_t task, int /*worker*/) {
    const Range own = part_of(units, tile_parts, task % tile_parts);
    simd.multiply(args, part_of(rows, row_parts, task / tile_parts),
                  {own.begin * unit, std::min(tiles, own.end * unit)});
  });
}

}  // namespace

void Cpu::linear(Context& ctx, const Product& product) const {
  const QuantMatrix& w = product.w;
  const Epilogue& epilogue = product.epilogue;
  const Method method = method_for(product.x.recipe, w.format);
  const int64_t rank = epilogue.branch_input.cols();
  note_method(ctx, method);
  for (int64_t first = 0; first < product.x.rows && w.rows > 0; first += kSlabRows) {
    const int64_t rows = std::min(kSlabRows, product.x.rows - first);
    const PreparedRows x = rows_of(product.x, first);
    const Packed input = pack(ctx, x, rows, method, w.block_cols);
    const PreparedRows branch_rows{Recipe::wide, rank, rows_of(epilogue.branch_input, first), {}, nullptr};
    const Packed branch = rank > 0 ? pack(ctx, branch_rows, rows, Method::dense, 0) : Packed{};
    multiply(ctx, {.x = input.input,
                   .recipe = x.recipe,
                   .row_scales = x.row_scales,
                   .w = w.view(),
                   .codes = rows_of(w.codes),
                   .branch_input = branch.input,
                   .branch_weight = rows_of(epilogue.branch_weight),
                   .rank = rank,
                   .bias = epilogue.bias.data<float>(),
                   .out = rows_of(product.out, first)});
  }
}

}  // namespace halfbyte::kernels::cpu
