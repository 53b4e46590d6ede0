// FP4 weights times f32, for w4a16 and for the recipes that round the weights again. Bound by the vector units.
//
// Each sum runs over a chunk's columns in order, whether the weights are decoded in registers or into a panel.
#include "kernels/cpu/simd/fp4_tile.h"

namespace halfbyte::kernels::cpu::HB_ISA {
namespace {

constexpr int64_t kChunkCols = chunk_cols(Method::fp4_wide);
constexpr int64_t kPrefetchCols = kChunkCols;

// Calls `use(column, vector, weights)` for `count` columns, a multiple of 32, in order.
template <int64_t kBlockCols, class Use>
HB_HD void decode(Fp4Tile<kBlockCols> stored, int64_t count, Use use) {
  constexpr int64_t kWordsPerBlock = kBlockCols / kCodesPerWord;
  Floats scales[kTileVectors] = {};
  for (int64_t col = 0; col < count; col += kTileCols, stored.advance()) {
    stored.fetch(kPrefetchCols, kTileCols);
    HB_NO_UNROLL for (int64_t word = 0; word < kTileCols / kCodesPerWord; ++word) {
      if (word % kWordsPerBlock == 0) {
        HB_UNROLL for (int64_t v = 0; v < kTileVectors; ++v) {
          scales[v] = stored.scales(word / kWordsPerBlock, v) * fp4_unit(kBlockCols);
        }
      }
      HB_UNROLL for (int j = 0; j < kCodesPerWord; ++j) {
        HB_UNROLL for (int64_t v = 0; v < kTileVectors; ++v) {
          use(col + word * kCodesPerWord + j, v, doubled_code(stored.words(word, v), j) * scales[v]);
        }
      }
    }
  }
}

struct KeepWeights {
  HB_HD Floats operator()(int64_t /*vector*/, Floats weights) const { return weights; }
};

// e4m3(w / unit) * unit, for the outputs of one tile. No weight is large enough to saturate.
class RoundToE4m3 {
 public:
  RoundToE4m3(const MatrixView& w, int64_t first_output) {
    for (int64_t n = 0; n < least(kTileRows, w.rows - first_output); ++n) {
      units_[n] = w.e4m3_units[first_output + n];
      inverses_[n] = 1 / units_[n];  // exact, as units are powers of two
    }
  }

  // Adding 1.5 * 2^20 times a value's own power of two leaves three bits of its fraction, rounded to even.
  HB_HD Floats operator()(int64_t vector, Floats weights) const {
    const Floats values = weights * load(inverses_ + vector * kLanes);
    const Floats power = larger(as_floats(as_ints(values) & 0x7F800000), splat(0x1p-6F));
    return mul_add(power, splat(-0x1.8p20F), mul_add(power, splat(0x1.8p20F), values)) * load(units_ + vector * kLanes);
  }

  // MXFP4's weights are E4M3 values already, but in blocks whose scale is below 2^-8 units.
  HB_HD bool changes(Fp4Tile<kMxBlock> stored, int64_t count) const {
    Ints any{};
    for (int64_t block = 0; block < count / kMxBlock; ++block) {
      HB_UNROLL for (int64_t v = 0; v < kTileVectors; ++v) {
        any |= stored.scales(block, v) < load(units_ + v * kLanes) * 0x1p-8F;
      }
    }
    return largest_lane<IntQuad>(-any) != 0;
  }
  HB_HD static bool changes(Fp4Tile<kNvfp4Block> /*stored*/, int64_t /*count*/) { return true; }

 private:
  float units_[kTileRows] = {};
  float inverses_[kTileRows] = {};
};

template <int kRows, int64_t kBlockCols, class Round>
void add_directly(Fp4Tile<kBlockCols> stored, const float* x, int64_t count, float* target, const Round& round) {
  Floats sums[kRows][kTileVectors] = {};
  decode(stored, count, [&](int64_t col, int64_t v, Floats exact) HB_INLINE_LAMBDA {
    const Floats weights = round(v, exact);
    HB_UNROLL for (int64_t r = 0; r < kRows; ++r) {
      sums[r][v] = in_register(mul_add(splat(x[r * kChunkCols + col]), weights, sums[r][v]));
    }
  });
  add_to_tile(sums, target);
}

// Fills `count` rows of a panel from column `col`, with zeros past the matrix's end.
template <int64_t kBlockCols, class Round = KeepWeights>
void decode_panel(const MatrixView& w, int64_t first_output, int64_t col, int64_t count, float* panel,
                  const Round& round = {}) {
  const int64_t stored = least(count, w.padded_cols - col);
  decode(Fp4Tile<kBlockCols>(w, first_output, col), stored,
         [panel, &round](int64_t k, int64_t v, Floats weights)
             HB_INLINE_LAMBDA { store(round(v, weights), panel + k * kTileRows + v * kLanes); });
  for (int64_t i = stored * kTileRows; i < count * kTileRows; ++i) panel[i] = 0;
}

// Calls `change(vector, values)` on each vector of `count` rows of a panel.
template <class Change>
HB_HD void change_panel(float* panel, int64_t count, Change change) {
  for (float* row = panel; row < panel + count * kTileRows; row += kTileRows) {
    for (int64_t v = 0; v < kTileVectors; ++v) store(change(v, load(row + v * kLanes)), row + v * kLanes);
  }
}

void add_panel(const CpuGemmArgs& args, const TileSums& tile, const float* panel, int64_t col, int64_t count) {
  multiply_panel(
      {args.x.at<float>(tile.rows.begin, col), kChunkCols, panel, kTileRows, count, tile.sums, kTileRows, true},
      tile.rows.size());
}

template <int64_t kBlockCols, class Round>
void add_chunk(const CpuGemmArgs& args, const TileSums& tile, int64_t col, const Round& round) {
  const int64_t count = least(kChunkCols, args.w.padded_cols - col);
  if (tile.rows.size() <= kDirectRows) {
    for_each_row_group<kDirectRows>(tile.rows, [&]<int kRows>(int64_t row) {
      add_directly<kRows, kBlockCols>({args.w, tile.first_output, col}, args.x.at<float>(row, col), count,
                                      tile.row(row), round);
    });
  } else {
    alignas(kCacheLineBytes) float panel[kChunkCols * kTileRows];
    decode_panel<kBlockCols>(args.w, tile.first_output, col, count, panel, round);
    add_panel(args, tile, panel, col, count);
  }
}

template <int64_t kBlockCols>
void add_e4m3(const CpuGemmArgs& args, const TileSums& tile) {
  const RoundToE4m3 round(args.w, tile.first_output);
  for (int64_t col = 0; col < args.w.padded_cols; col += kChunkCols) {
    if (round.changes(Fp4Tile<kBlockCols>(args.w, tile.first_output, col),
                      least(kChunkCols, args.w.padded_cols - col))) {
      add_chunk<kBlockCols>(args, tile, col, round);
    } else {
      add_chunk<kBlockCols>(args, tile, col, KeepWeights{});
    }
  }
}

// A row's scale needs all of the rotated row, so the weights are decoded and rotated twice.
template <int64_t kBlockCols>
void add_hadamard(const CpuGemmArgs& args, const TileSums& tile, float* output_scales) {
  alignas(kCacheLineBytes) float panel[kHadamardGroup * kTileRows];
  const auto decode_group = [&](int64_t col) {
    decode_panel<kBlockCols>(args.w, tile.first_output, col, kHadamardGroup, panel);
    rotate(panel, kHadamardGroup, kHadamardGroup, kTileRows);
  };
  Ints amax[kTileVectors] = {};
  for (int64_t col = 0; col < args.w.cols; col += kHadamardGroup) {
    decode_group(col);
    change_panel(panel, kHadamardGroup, [&](int64_t v, Floats weights) {
      amax[v] = larger(amax[v], magnitude_bits(weights));
      return weights;
    });
  }
  float inverses[kTileRows];
  for (int64_t n = 0; n < kTileRows; ++n) {
    const Int8Scale scale(from_bits(amax[n / kLanes][n % kLanes]));
    inverses[n] = scale.inverse;
    output_scales[n] *= scale.scale;
  }
  for (int64_t col = 0; col < args.w.cols; col += kHadamardGroup) {
    decode_group(col);
    change_panel(panel, kHadamardGroup, [&](int64_t v, Floats weights) {
      return to_floats(encode_int8(weights, load(inverses + v * kLanes)));
    });
    for (int64_t k = 0; k < kHadamardGroup; k += kChunkCols)
      add_panel(args, tile, panel + k * kTileRows, col + k, kChunkCols);
  }
}

template <int64_t kBlockCols>
void add_tile(const CpuGemmArgs& args, const TileSums& tile, float* output_scales) {
  if (args.recipe == Recipe::int8_hadamard) {
    add_hadamard<kBlockCols>(args, tile, output_scales);
  } else if (args.recipe == Recipe::e4m3_token) {
    add_e4m3<kBlockCols>(args, tile);
  } else {
    for (int64_t col = 0; col < args.w.padded_cols; col += kChunkCols)
      add_chunk<kBlockCols>(args, tile, col, KeepWeights{});
  }
}

}  // namespace

void add_fp4_wide(const CpuGemmArgs& args, const TileSums& tile, float* output_scales) {
  (args.w.format == Format::nvfp4 ? add_tile<kNvfp4Block> : add_tile<kMxBlock>)(args, tile, output_scales);
}

}  // namespace halfbyte::kernels::cpu::HB_ISA
