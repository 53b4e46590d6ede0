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
// Shared among the streams, and measured on Zen 3. More would crowd out the processor's own prefetcher.
constexpr int64_t kCodesAheadCols = 128;
constexpr int64_t kScalesAheadCols = 128;

// Both kinds of weights give 32 columns a step, as quads: the even or the odd columns of one word.
template <int64_t kBlockCols>
struct StoredWeights : Fp4Tile<kBlockCols> {
  using Fp4Tile<kBlockCols>::Fp4Tile;

  HB_HD Ints codes(int64_t quad, int64_t v) const { return offset_codes(this->words(quad / 2, v) >> (4 * (quad % 2))); }
};

template <int64_t kBlockCols>
struct DecodedWeights {
  Ints code_vectors[kQuadsPerStep][kTileVectors];
  Floats scale_vectors[kTileCols / kBlockCols][kTileVectors];

  HB_HD Ints codes(int64_t quad, int64_t v) const { return in_register(code_vectors[quad][v]); }
  HB_HD Floats scales(int64_t block, int64_t v) const { return in_register(scale_vectors[block][v]); }
};

template <int64_t kBlockCols>
void decode_panel(StoredWeights<kBlockCols> weights, int64_t steps, DecodedWeights<kBlockCols>* panel) {
  for (int64_t step = 0; step < steps; ++step, weights.advance()) {
    HB_UNROLL for (int64_t v = 0; v < kTileVectors; ++v) {
      HB_UNROLL for (int64_t quad = 0; quad < kQuadsPerStep; ++quad) {
        panel[step].code_vectors[quad][v] = weights.codes(quad, v);
      }
      HB_UNROLL for (int64_t block = 0; block < kTileCols / kBlockCols; ++block) {
        panel[step].scale_vectors[block][v] = weights.scales(block, v);
      }
    }
  }
}

// Calls `use(row, vector, sums, weight scales)` with the exact sums of one block of a step.
template <int kRows, int64_t kBlockCols, class Weights, class Use>
HB_HD void sum_block(const Weights& weights, const Int8Block* x, int64_t block, Use use) {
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
    HB_UNROLL for (int64_t r = 0; r < kRows; ++r) use(r, v, to_floats(finish_sums(exact[r][v])), scales);
  }
}

// `kInputCols` is the activations' block. Where it spans two of the weights', its scale is applied once to both.
template <int kRows, int64_t kBlockCols, int64_t kInputCols, class Weights>
HB_HD void add_step(const Weights& weights, const Int8Block* x, Floats (&sums)[kRows][kTileVectors]) {
  if constexpr (kInputCols == kBlockCols) {
    HB_UNROLL for (int64_t block = 0; block < kTileCols / kBlockCols; ++block) {
      sum_block<kRows, kBlockCols>(weights, x, block, [&](int64_t r, int64_t v, Floats exact, Floats scales) {
        sums[r][v] = mul_add(exact, scales * x[r * kChunkSteps].scales[block], sums[r][v]);
      });
    }
  } else {
    Floats first[kRows][kTileVectors];
    sum_block<kRows, kBlockCols>(
        weights, x, 0, [&](int64_t r, int64_t v, Floats exact, Floats scales) { first[r][v] = exact * scales; });
    sum_block<kRows, kBlockCols>(weights, x, 1, [&](int64_t r, int64_t v, Floats exact, Floats scales) {
      sums[r][v] = mul_add(mul_add(exact, scales, first[r][v]), splat(x[r * kChunkSteps].scales[0]), sums[r][v]);
    });
  }
}

template <int kRows, int64_t kBlockCols, int64_t kInputCols>
__attribute__((noinline)) void add_panel(const DecodedWeights<kBlockCols>* panel, const Int8Block* x, int64_t steps,
                                         float* target) {
  Floats sums[kRows][kTileVectors] = {};
  for (int64_t step = 0; step < steps; ++step) add_step<kRows, kBlockCols, kInputCols>(panel[step], x + step, sums);
  add_to_tile(sums, target);
}

template <int64_t kBlockCols, int64_t kInputCols>
void add_tile(const CpuGemmArgs& args, const TileSums& tile) {
  constexpr int kGroupRows = kInputCols == kBlockCols ? kInt8Rows : kInt8PairRows;
  DecodedWeights<kBlockCols> panel[kChunkSteps];
  // The next chunk is fetched a little before each group of rows. All at once, it would stall the core.
  const int64_t fetch_cols = round_up(ceil_div(kChunkCols, ceil_div(tile.rows.size(), kGroupRows)), kTileCols);
  for (int64_t col = 0; col < args.w.padded_cols; col += kChunkCols) {
    const int64_t cols = least(kChunkCols, args.w.padded_cols - col);
    const StoredWeights<kBlockCols> stored(args.w, tile.first_output, col);
    decode_panel(stored, cols / kTileCols, panel);
    int64_t fetched = 0;
    for_each_row_group<kGroupRows>(tile.rows, [&]<int kRows>(int64_t row) {
      if (fetched < cols) stored.fetch(kChunkCols + fetched, fetch_cols);
      fetched += fetch_cols;
      add_panel<kRows, kBlockCols, kInputCols>(panel, args.x.at<Int8Block>(row, col), cols / kTileCols, tile.row(row));
    });
  }
}

// The streams take one step each in turn. Memory answers best when requests alternate between them line by line, so
// every turn asks for some of each stream's coming codes: these columns, counted from the first stream's.
struct FetchPlan {
  static constexpr int64_t kLineCols = 2 * kCacheLineBytes / kTileRows;
  static constexpr int64_t kLinesPerTurn = kTileCols / kLineCols;

  int64_t cols[kMostStreams * kLinesPerTurn] = {};

  FetchPlan(int64_t streams, int64_t pitch_cols) {
    const int64_t ahead = round_up(kCodesAheadCols / streams, kLineCols);
    for (int64_t line = 0; line < kLinesPerTurn; ++line) {
      for (int64_t s = 0; s < streams; ++s) cols[line * streams + s] = s * pitch_cols + ahead + line * kLineCols;
    }
  }
};

template <int kRows, int64_t kBlockCols, int64_t kInputCols>
void stream_tiles(const CpuGemmArgs& args, const Streams& streams) {
  const int64_t count = streams.count;
  const int64_t pitch_cols = streams.pitch / kTileRows * args.w.padded_cols;
  const FetchPlan plan(count, pitch_cols);
  for (int64_t col = 0; col < args.w.padded_cols; col += kChunkCols) {
    const Int8Block* x = args.x.at<Int8Block>(streams.tiles[0].rows.begin, col);
    const int64_t steps = least(kChunkCols, args.w.padded_cols - col) / kTileCols;
    StoredWeights<kBlockCols> first(args.w, streams.tiles[0].first_output, col);
    Floats sums[kMostStreams][kRows][kTileVectors] = {};
    for (int64_t step = 0; step < steps; ++step, first.advance()) {
      HB_NO_UNROLL for (int64_t turn = 0; turn < count; ++turn) {
        HB_UNROLL for (int64_t line = 0; line < FetchPlan::kLinesPerTurn; ++line) {
          first.fetch_codes(plan.cols[turn * FetchPlan::kLinesPerTurn + line], FetchPlan::kLineCols);
        }
        StoredWeights<kBlockCols> weights = first;
        weights.advance(turn * pitch_cols);
        weights.fetch_scales(kScalesAheadCols, kTileCols);
        add_step<kRows, kBlockCols, kInputCols>(weights, read_anew(x + step), sums[turn]);
      }
    }
    for (int64_t s = 0; s < count; ++s) add_to_tile(sums[s], streams.tiles[s].sums);
  }
}

// Calls `body` with the two operands' blocks as template arguments.
template <class Body>
void with_blocks(const CpuGemmArgs& args, Body body) {
  if (args.w.format == Format::mxfp4) {
    body.template operator()<kMxBlock, kMxBlock>();
  } else if (args.recipe == Recipe::nvfp4) {
    body.template operator()<kNvfp4Block, kNvfp4Block>();
  } else {
    body.template operator()<kNvfp4Block, kInt8Block>();
  }
}

}  // namespace

void add_fp4_int8(const CpuGemmArgs& args, const TileSums& tile) {
  with_blocks(args, [&]<int64_t kBlockCols, int64_t kInputCols>() { add_tile<kBlockCols, kInputCols>(args, tile); });
}

void stream_fp4_int8(const CpuGemmArgs& args, const Streams& streams) {
  with_blocks(args, [&]<int64_t kBlockCols, int64_t kInputCols>() {
    for_each_row_group<kDirectRows>(streams.tiles[0].rows, [&]<int kRows>(int64_t /*first*/) {
      stream_tiles<kRows, kBlockCols, kInputCols>(args, streams);
    });
  });
}

}  // namespace halfbyte::kernels::cpu::HB_ISA
