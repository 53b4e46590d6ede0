// FP4 weights times 8-bit integers, for w4a8 and w4a4. A few rows are bound by memory, many by the integer units.
//
// A table turns each code into twice its value plus 12, the unsigned operand. Four activations are broadcast as the
// signed one, and each block's sum starts from -12 times the sum of its activations. The block's sum is exact; it is
// then scaled and added in f32. A few rows decode the weights in registers, and many share a decoded panel: the
// arithmetic is one function, so the bits are the same.
#include "kernels/cpu/simd/fp4_tile.h"

namespace halfbyte::kernels::cpu::HB_ISA {
namespace {

constexpr int64_t kChunkCols = chunk_cols(Method::fp4_int8);
constexpr int64_t kChunkSteps = kChunkCols / kTileCols;
constexpr int64_t kQuadsPerStep = kTileCols / 4;

// Both kinds of weights give 32 columns a step, as quads: the even or the odd columns of one word.
template <int64_t kBlockCols>
struct StoredWeights {
  Fp4Tile<kBlockCols> tile;
  int64_t ahead_cols;

  HB_HD Ints codes(int64_t quad, int64_t v) const { return offset_codes(tile.words(quad / 2, v) >> (4 * (quad % 2))); }
  HB_HD Floats scales(int64_t block, int64_t v) const { return tile.scales(block, v); }
  HB_HD void advance() { tile.advance(ahead_cols); }
};

template <int64_t kBlockCols>
struct DecodedStep {
  Ints codes[kQuadsPerStep][kTileVectors];
  Floats scales[kTileCols / kBlockCols][kTileVectors];
};

template <int64_t kBlockCols>
struct DecodedWeights {
  const DecodedStep<kBlockCols>* step;

  HB_HD Ints codes(int64_t quad, int64_t v) const { return step->codes[quad][v]; }
  HB_HD Floats scales(int64_t block, int64_t v) const { return step->scales[block][v]; }
  HB_HD void advance() { ++step; }
};

template <int64_t kBlockCols>
void decode_panel(StoredWeights<kBlockCols> weights, int64_t steps, DecodedStep<kBlockCols>* panel) {
  for (int64_t step = 0; step < steps; ++step, weights.advance()) {
    HB_UNROLL for (int64_t v = 0; v < kTileVectors; ++v) {
      HB_UNROLL for (int64_t quad = 0; quad < kQuadsPerStep; ++quad) panel[step].codes[quad][v] =
          weights.codes(quad, v);
      HB_UNROLL for (int64_t block = 0; block < kTileCols / kBlockCols; ++block) {
        panel[step].scales[block][v] = weights.scales(block, v);
      }
    }
  }
}

template <int kRows, int64_t kBlockCols, class Weights>
HB_HD void add_block(const Weights& weights, const Int8Block* x, int64_t block, Floats (&sums)[kRows][kTileVectors]) {
  constexpr int64_t kQuads = kBlockCols / 4;
  Ints exact[kRows][kTileVectors];
  HB_UNROLL for (int64_t r = 0; r < kRows; ++r) {
    HB_UNROLL for (int64_t v = 0; v < kTileVectors; ++v) exact[r][v] = splat_int(x[r * kChunkSteps].seeds[block]);
  }
  HB_UNROLL for (int64_t i = 0; i < kQuads; ++i) {
    const int64_t quad = block * kQuads + i;
    HB_UNROLL for (int64_t v = 0; v < kTileVectors; ++v) {
      const Ints codes = weights.codes(quad, v);
      HB_UNROLL for (int64_t r = 0; r < kRows; ++r) {
        exact[r][v] = add_products(exact[r][v], codes, splat_int(load<int32_t>(x[r * kChunkSteps].codes + 4 * quad)));
      }
    }
  }
  HB_UNROLL for (int64_t v = 0; v < kTileVectors; ++v) {
    const Floats scales = weights.scales(block, v);
    HB_UNROLL for (int64_t r = 0; r < kRows; ++r) {
      sums[r][v] = mul_add(to_floats(finish_sums(exact[r][v])), scales * x[r * kChunkSteps].scales[block], sums[r][v]);
    }
  }
}

template <int kRows, int64_t kBlockCols, class Weights>
__attribute__((noinline)) void add_chunk(Weights weights, const Int8Block* x, int64_t steps, float* target) {
  Floats sums[kRows][kTileVectors] = {};
  for (int64_t step = 0; step < steps; ++step, weights.advance()) {
    HB_UNROLL for (int64_t block = 0; block < kTileCols / kBlockCols; ++block) {
      add_block<kRows, kBlockCols>(weights, x + step, block, sums);
    }
  }
  add_to_tile(sums, target);
}

template <int64_t kBlockCols>
void add_tile(const ProductArgs& args, const TileSums& tile, float* output_scales) {
  DecodedStep<kBlockCols> panel[kChunkSteps];
  for (int64_t col = 0; col < args.w.padded_cols; col += kChunkCols) {
    const int64_t steps = least(kChunkCols, args.w.padded_cols - col) / kTileCols;
    const Fp4Tile<kBlockCols> stored(args.w, tile.first_output, col);
    const auto add_with = [&](auto weights) {
      return [&, weights]<int kRows>(int64_t row) {
        add_chunk<kRows, kBlockCols>(weights, args.x.at<Int8Block>(row, col), steps, tile.row(row));
      };
    };
    if (tile.rows.size() <= kDirectRows) {
      for_each_row_group<kDirectRows>(tile.rows, add_with(StoredWeights<kBlockCols>{stored, kPrefetchCols}));
    } else {
      decode_panel<kBlockCols>({stored, kChunkCols}, steps, panel);
      for_each_row_group<kInt8Rows>(tile.rows, add_with(DecodedWeights<kBlockCols>{panel}));
    }
  }
  for (int64_t n = 0; n < kTileRows; ++n) output_scales[n] *= Fp4Tile<kBlockCols>::kUnit;
}

}  // namespace

void add_fp4_int8(const ProductArgs& args, const TileSums& tile, float* output_scales) {
  (args.w.format == Format::nvfp4 ? add_tile<kNvfp4Block> : add_tile<kMxBlock>)(args, tile, output_scales);
}

}  // namespace halfbyte::kernels::cpu::HB_ISA
