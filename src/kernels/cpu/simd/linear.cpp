// A product, one tile of outputs at a time: the sums, their scales, the branch, the bias and the one rounding.
#include "kernels/cpu/simd/simd.h"

namespace halfbyte::kernels::cpu::HB_ISA {
namespace {

void scale_sums(const TileSums& tile, const float* row_scales, const float* output_scales) {
  for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row) {
    const float row_scale = row_scales != nullptr ? row_scales[row] : 1;
    HB_UNROLL for (int64_t n = 0; n < kTileRows; n += kLanes) {
      store(load(tile.row(row) + n) * row_scale * load(output_scales + n), tile.row(row) + n);
    }
  }
}

void add_branch(const ProductArgs& args, const TileSums& tile) {
  MatrixView up{};
  up.format = Format::dense;
  up.rows = args.w.rows;
  up.cols = args.rank;
  add_dense(args.branch_input, up, args.branch_weight, tile);
}

void store_sums(const TileSums& tile, int64_t outputs, const float* bias, Rows out) {
  for (int64_t row = tile.rows.begin; row < tile.rows.end; ++row) {
    for_each_vector(outputs, [&](int64_t n, int64_t lanes) HB_INLINE_LAMBDA {
      Floats sums = load(tile.row(row) + n);
      if (bias != nullptr) sums += load_part(bias, tile.first_output + n, lanes);
      store_part(sums, out.row(row), out.dtype, tile.first_output + n, lanes);
    });
  }
}

void add_product(const ProductArgs& args, const TileSums& tile, float* output_scales) {
  if (args.x.method == Method::fp4_int8) {
    add_fp4_int8(args, tile, output_scales);
  } else if (args.x.method == Method::fp4_wide) {
    add_fp4_wide(args, tile, output_scales);
  } else {
    add_dense(args.x, args.w, args.codes, tile);
  }
}

}  // namespace

void multiply(const ProductArgs& args, Range rows, Range tiles) {
  alignas(kCacheLineBytes) float sums[kMostProductRows * kTileRows];
  for (int64_t index = tiles.begin; index < tiles.end; ++index) {
    const TileSums tile{rows, index * kTileRows, sums};
    const int64_t outputs = least(kTileRows, args.w.rows - tile.first_output);
    float output_scales[kTileRows] = {};
    widen(args.w.global_scales + tile.first_output, DType::f32, outputs, output_scales);
    prefetch(args.w.global_scales + tile.first_output, sizeof output_scales, sizeof output_scales);
    memset(sums, 0, rows.size() * kTileRows * sizeof(float));
    add_product(args, tile, output_scales);
    scale_sums(tile, args.row_scales, output_scales);
    if (args.rank > 0) add_branch(args, tile);
    store_sums(tile, outputs, args.bias, args.out);
  }
}

}  // namespace halfbyte::kernels::cpu::HB_ISA
