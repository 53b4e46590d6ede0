// Row-major weights of 8 to 32 bits times f32. A few rows are bound by memory, many by the multiply-add units.
//
// Lanes run along the columns, so nothing is transposed, and are added up after each chunk. A few rows stream bf16
// where it lies; all else is widened, a few outputs at a time, into the first-level cache. The bits are the same.
#include "kernels/cpu/simd/simd.h"

namespace halfbyte::kernels::cpu::HB_ISA {
namespace {

constexpr int64_t kChunkCols = chunk_cols(Method::dense);
constexpr int64_t kOutputs = 4;
constexpr int64_t kAheadBytes = 512;  // measured on Zen 3
constexpr int64_t kWidenedOutputs = 8;

struct StoredBf16 {
  static constexpr int64_t kStepCols = kCacheLineBytes / 2;

  const std::byte* first;
  int64_t stride_bytes;

  HB_HD Floats at(int64_t output, int64_t col) const { return load_bf16(first + output * stride_bytes + 2 * col); }
  HB_HD void fetch(int64_t output, int64_t col) const {
    prefetch(first + output * stride_bytes + 2 * col, kAheadBytes, kCacheLineBytes);
  }
};

struct Widened {
  static constexpr int64_t kStepCols = kLanes;

  const float* first;

  HB_HD Floats at(int64_t output, int64_t col) const { return in_register(load(first + output * kChunkCols + col)); }
  HB_HD void fetch(int64_t /*output*/, int64_t /*col*/) const {}
};

// Calls `add(row, sums of the four outputs)`. `count` is a multiple of 32.
template <int kRows, class Weights, class Add>
HB_HD void add_dots(const float* x, const Weights& weights, int64_t count, Add add) {
  Floats sums[kRows][kOutputs] = {};
  HB_NO_UNROLL for (int64_t col = 0; col < count; col += Weights::kStepCols) {
    HB_UNROLL for (int64_t n = 0; n < kOutputs; ++n) weights.fetch(n, col);
    HB_UNROLL for (int64_t k = 0; k < Weights::kStepCols; k += kLanes) {
      Floats inputs[kRows];
      HB_UNROLL for (int64_t r = 0; r < kRows; ++r) inputs[r] = in_register(load(x + r * kChunkCols + col + k));
      HB_UNROLL for (int64_t n = 0; n < kOutputs; ++n) {
        const Floats w = weights.at(n, col + k);
        HB_UNROLL for (int64_t r = 0; r < kRows; ++r) sums[r][n] = mul_add(inputs[r], w, sums[r][n]);
      }
    }
  }
  HB_UNROLL for (int64_t r = 0; r < kRows; ++r) {
    Floats lanes[kOutputs] = {sums[r][0], sums[r][1], sums[r][2], sums[r][3]};
    transpose_quads(lanes);
    add(r, sum_quads((lanes[0] + lanes[1]) + (lanes[2] + lanes[3])));
  }
}

// Four runs of `length` outputs from the tile's first. The runs lie `pitch` outputs apart, and their sums `sums_pitch`.
void add_stored_bf16(const CpuGemmArgs& args, const TileSums& tile, int64_t length, int64_t pitch, int64_t sums_pitch) {
  for_each_row_group<kDirectRows>(tile.rows, [&]<int kRows>(int64_t row) {
    for (int64_t n = 0; n < length; ++n) {
      for (int64_t col = 0; col < args.w.cols; col += kChunkCols) {
        const StoredBf16 weights{args.codes.row(tile.first_output + n) + 2 * col, pitch * args.codes.stride_bytes};
        add_dots<kRows>(args.x.at<float>(row, col), weights, least(kChunkCols, args.w.cols - col),
                        [&](int64_t r, Quad sums) HB_INLINE_LAMBDA {
                          HB_UNROLL for (int64_t s = 0; s < kOutputs; ++s) tile.row(row + r)[s * sums_pitch + n] +=
                              sums[s];
                        });
      }
    }
  });
}

}  // namespace

void widen_weights(const MatrixView& w, const Rows& codes, int64_t output, Range cols, float* values) {
  const int64_t bytes = codes.dtype == DType::f32 ? 4 : codes.dtype == DType::bf16 || codes.dtype == DType::f16 ? 2 : 1;
  const int64_t count = output < w.rows ? cols.size() : 0;
  if (is_packed_int(w.format)) {
    alignas(kCacheLineBytes) int8_t unpacked[kChunkCols];
    unpack_weights(w, output, {cols.begin, cols.begin + count}, unpacked);
    widen(unpacked, DType::i8, count, values);
  } else if (count > 0) {
    const std::byte* source = codes.row(output) + cols.begin * bytes;
    prefetch(source, kWidenedOutputs * codes.stride_bytes, count * bytes);
    widen(source, codes.dtype, count, values);
  }
  for (int64_t k = count; k < round_up(cols.size(), kTileCols); ++k) values[k] = 0;
  for (int64_t k = 0; w.block_cols != 0 && !is_packed_int(w.format) && k < count;) {
    const float scale = w.block_scale(output, cols.begin + k);
    const int64_t end = least(count, round_up(cols.begin + k + 1, w.block_cols) - cols.begin);
    for (; k < end; ++k) values[k] *= scale;
  }
}

void add_dense(const PackedInput& x, const MatrixView& w, const Rows& codes, const TileSums& tile) {
  alignas(kCacheLineBytes) float widened[kWidenedOutputs * kChunkCols];
  for (int64_t first = 0; first < least(kTileRows, w.rows - tile.first_output); first += kWidenedOutputs) {
    for (int64_t col = 0; col < w.cols; col += kChunkCols) {
      const Range cols{col, least(w.cols, col + kChunkCols)};
      for (int64_t n = 0; n < kWidenedOutputs; ++n)
        widen_weights(w, codes, tile.first_output + first + n, cols, widened + n * kChunkCols);
      for_each_row_group<kDenseRows>(tile.rows, [&]<int kRows>(int64_t row) {
        HB_NO_UNROLL for (int64_t n = 0; n < kWidenedOutputs; n += kOutputs) {
          float* target = tile.row(row) + first + n;
          add_dots<kRows>(x.at<float>(row, col), Widened{widened + n * kChunkCols}, round_up(cols.size(), kTileCols),
                          [target](int64_t r, Quad sums) HB_INLINE_LAMBDA {
                            store(load<Quad>(target + r * kTileRows) + sums, target + r * kTileRows);
                          });
        }
      });
    }
  }
}

void stream_bf16(const CpuGemmArgs& args, const Streams& streams) {
  if (streams.count == kOutputs) {
    const TileSums& first = streams.tiles[0];
    add_stored_bf16(args, first, kTileRows, streams.pitch, streams.tiles[1].sums - first.sums);
    return;
  }
  // With fewer tiles, the streams are the quarters of one.
  constexpr int64_t kQuarter = kTileRows / kOutputs;
  for (int64_t s = 0; s < streams.count; ++s) add_stored_bf16(args, streams.tiles[s], kQuarter, kQuarter, kQuarter);
}

}  // namespace halfbyte::kernels::cpu::HB_ISA
