// A GEMM, one tile of outputs at a time: the sums, their scales, the LoRA, the bias and the one rounding.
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

void add_lora(const CpuGemmArgs& args, const TileSums& tile) {
  MatrixView up{};
  up.format = Format::dense;
  up.rows = args.w.rows;
  up.cols = args.rank;
  add_dense(args.lora_input, up, args.lora_weight, tile);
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

// The outputs' global scales, and zeros for those that the matrix lacks.
struct OutputScales {
  float values[kTileRows] = {};

  OutputScales(const MatrixView& w, int64_t first_output) {
    widen(w.global_scales + first_output, DType::f32, least(kTileRows, w.rows - first_output), values);
  }
};

TileSums begin_tile(const CpuGemmArgs& args, Range rows, int64_t index, float* sums) {
  prefetch(args.w.global_scales + index * kTileRows, 0, sizeof(OutputScales));
  memset(sums, 0, rows.size() * kTileRows * sizeof(float));
  return {rows, index * kTileRows, sums};
}

void finish_tile(const CpuGemmArgs& args, const TileSums& tile, const OutputScales& scales) {
  scale_sums(tile, args.row_scales, scales.values);
  if (args.rank > 0) add_lora(args, tile);
  store_sums(tile, least(kTileRows, args.w.rows - tile.first_output), args.bias, args.out);
}

// Returns the first tile that it has left.
int64_t multiply_streams(const CpuGemmArgs& args, Range rows, Range tiles, float* sums) {
  const bool is_bf16 = args.codes.dtype == DType::bf16 && args.w.cols % kTileCols == 0;
  if (rows.size() > kDirectRows || (args.x.method != Method::fp4_int8 && !is_bf16)) return tiles.begin;
  if (is_bf16) tiles.end = least(tiles.end, args.w.rows / kTileRows);
  while (tiles.size() > 0) {
    // Five tiles go as three and two, not as four and one.
    const int64_t count = ceil_div(tiles.size(), ceil_div(tiles.size(), kMostStreams));
    const int64_t length = tiles.size() / count;
    Streams streams{{}, count, length * kTileRows};
    for (int64_t index = tiles.begin; index < tiles.begin + length; ++index) {
      for (int64_t s = 0; s < count; ++s)
        streams.tiles[s] = begin_tile(args, rows, index + s * length, sums + s * kDirectRows * kTileRows);
      (is_bf16 ? stream_bf16 : stream_fp4_int8)(args, streams);
      for (int64_t s = 0; s < count; ++s) finish_tile(args, streams.tiles[s], {args.w, streams.tiles[s].first_output});
    }
    tiles.begin += count * length;
  }
  return tiles.begin;
}

}  // namespace

void multiply(const CpuGemmArgs& args, Range rows, Range tiles) {
  alignas(kCacheLineBytes) float sums[kMostGemmRows * kTileRows];
  for (int64_t index = multiply_streams(args, rows, tiles, sums); index < tiles.end; ++index) {
    const TileSums tile = begin_tile(args, rows, index, sums);
    OutputScales scales(args.w, tile.first_output);
    if (args.x.method == Method::fp4_int8) add_fp4_int8(args, tile);
    if (args.x.method == Method::fp4_wide) add_fp4_wide(args, tile, scales.values);
    if (args.x.method == Method::dense) add_dense(args.x, args.w, args.codes, tile);
    if (args.x.method == Method::dense_int8) add_dense_int8(args, tile, scales.values);
    finish_tile(args, tile, scales);
  }
}

}  // namespace halfbyte::kernels::cpu::HB_ISA
