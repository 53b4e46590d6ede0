// How a warp copies a unit of a strip to shared memory and multiplies it, in each format.
//
// With g = lane / 4 and t = lane % 4, a thread takes the strip's rows 2g and 2g + 1, which the MMA has as g and g + 8.
// A sum does not care about the order of its columns, so x is staged in the order in which the weights come.
#pragma once

#include "kernels/gpu/sm80/fp4_decoder.cuh"
#include "kernels/gpu/sm80/strips.h"

namespace halfbyte::kernels::sm80 {

/// Sixteen rows of a matrix, and the first staged row of x that they meet.
struct Strip {
  const char* codes;
  const char* scales;
  int rows;  ///< that exist, which may be more than 16
  int x_row;
};

/// Two chains of MMAs, which hide each other's latency, on the weights over their codec's `kFactor`.
struct StripSums {
  float chains[2][4];
  float unscaled[4];  ///< of any weights that `kFactor` does not suit

  __device__ __forceinline__ float total(int i, float factor) const {
    return fmaf(chains[0][i] + chains[1][i], factor, unscaled[i]);
  }
};

/// Where a lane copies from next, and how many columns and rows exist from there on.
struct StripReader {
  const char* codes;
  const char* scales;
  int cols, rows;
};

/// Decoding is one multiplication for each pair, which keeps up with memory where two would not. In MXFP4 that is exact
/// for scales from 2^-31 to 2^32, and a unit with others takes two.
template <Format kFormat>
struct Fp4Codec {
  static constexpr int kUnitCols = 128, kStages = 4, kBlock = Decoder<kFormat>::kBlock;
  static constexpr float kFactor = kFormat == Format::nvfp4 ? Decoder<kFormat>::kFactor : 0x1p31F;

  /// The scales put neighbouring quarters into different banks.
  struct Unit {
    struct {
      uint4 codes[4][kStripRows / 4];
      uint4 scales[2];
    } quarters[4];
  };
  /// Columns 32t to 32t + 31.
  struct Fetched {
    uint2 words[4];
    uint32_t scales[32 / kBlock];
  };

  __device__ static Strip strip_at(const MatrixView& w, int cols, int row, int /*rows*/, int x_row) {
    const int64_t before = int64_t{row / kTileRows * kTileRows} * round_up(cols, kTileCols);
    return {static_cast<const char*>(w.codes) + before / 2 + row % kTileRows * 4,
            static_cast<const char*>(w.block_scales) + before / kBlock + row % kTileRows, kStripRows, x_row};
  }

  __device__ static StripReader reader(const Strip& strip, int cols, int col, unsigned lane) {
    return {strip.codes + (col / kCodesPerWord + lane / 4) * kTileRows * 4 + lane % 4 * 16,
            strip.scales + (col / kBlock + lane / kBlockLanes) * kTileRows,
            cols - col - static_cast<int>(lane / 4) * kCodesPerWord};
  }

  // A lane copies two words of codes, 64 columns apart. The first lanes of their blocks also copy the scales.
  __device__ __forceinline__ static void start_copy(Unit& unit, StripReader& from, int /*cols*/, int units,
                                                    unsigned lane) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      auto& quarter = unit.quarters[2 * i + lane / 16];
      copy_async(&quarter.codes[0][0] + lane % 16, from.codes + i * 64 * kTileRows / 2, 64 * i < from.cols);
      if (lane % kBlockLanes == 0)
        copy_async(&quarter.scales[lane % 16 / kBlockLanes], from.scales + i * 64 / kBlock * kTileRows,
                   64 * i < from.cols);
    }
    from.codes += units * (kUnitCols * kTileRows / 2);
    from.scales += units * (kUnitCols / kBlock * kTileRows);
    from.cols -= units * kUnitCols;
  }

  __device__ __forceinline__ static Fetched fetch(const Unit& unit, unsigned g, unsigned t) {
    Fetched fetched;
#pragma unroll
    for (int i = 0; i < 4; ++i) fetched.words[i] = reinterpret_cast<const uint2*>(unit.quarters[t].codes[i])[g];
#pragma unroll
    for (int i = 0; i < 32 / kBlock; ++i)
      fetched.scales[i] = reinterpret_cast<const uint16_t*>(&unit.quarters[t].scales[i])[g];
    return fetched;
  }

  /// Stages eight columns.
  __device__ __forceinline__ static void stage(uint4* row, unsigned piece, uint4 x) {
    row[(piece & ~15) + piece % 4 * 4 + piece / 4 % 4] = in_decoded_order(x);
  }

  /// The thread's pieces of x are every fourth from `x` on.
  __device__ __forceinline__ static void multiply(const Fetched& fetched, const uint4* x, StripSums& sums) {
    const auto once = [](uint32_t spread, Pair scale) { return __hmul2(as_pair(spread), scale); };
    if constexpr (kFormat == Format::nvfp4) {
      const Pair scales[] = {Decoder<kFormat>::scales(fetched.scales[0], 0),
                             Decoder<kFormat>::scales(fetched.scales[1], 0)};
      add_words(fetched, scales, once, x, sums.chains[0], sums.chains[1]);
    } else if (const uint32_t bytes = __byte_perm(fetched.scales[0], 0, 0x4140), kBoth = 0x00010001;
               __all_sync(0xFFFFFFFFU, ((bytes + 160 * kBoth) & 0x1C0 * kBoth) == 0x100 * kBoth)) {
      const Pair scales = as_pair((bytes + 95 * kBoth) << 7);
      add_words(fetched, &scales, once, x, sums.chains[0], sums.chains[1]);
    } else {
      const Pair scales = Decoder<kFormat>::scales(fetched.scales[0], 0);
      const auto twice = [](uint32_t spread, Pair scale) { return Decoder<kFormat>::weights(spread, scale); };
      add_words(fetched, &scales, twice, x, sums.unscaled, sums.unscaled);
    }
  }

 private:
  static constexpr int kBlockLanes = kBlock / kCodesPerWord * 4;

  template <class Decode>
  __device__ __forceinline__ static void add_words(const Fetched& fetched, const Pair* block_scales,
                                                   const Decode& decode, const uint4* x, float (&first)[4],
                                                   float (&second)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t weights[2][4];
      decode_words(fetched.words[i], block_scales[i * kCodesPerWord / kBlock], decode, weights[0], weights[1]);
      const uint4 eight = x[4 * i];
      mma_bf16(first, weights[0], eight.x, eight.y);
      mma_bf16(second, weights[1], eight.z, eight.w);
    }
  }
};

/// E4M3 or bf16, row by row. A unit is a cache line of each.
template <int kBytes>
struct RowMajorCodec {
  static constexpr int kPieces = 8, kUnitCols = kPieces * 16 / kBytes, kStages = 3;
  static constexpr float kFactor = 1;

  struct Unit {
    uint4 pieces[kStripRows][kPieces];
  };
  /// Pieces t and t + 4 of both rows.
  struct Fetched {
    uint4 pieces[2][2];
  };

  __device__ static Strip strip_at(const MatrixView& w, int cols, int row, int rows, int x_row) {
    return {static_cast<const char*>(w.codes) + int64_t{row} * cols * kBytes, nullptr, rows - row, x_row};
  }

  __device__ static StripReader reader(const Strip& strip, int cols, int col, unsigned lane) {
    const int row = lane / kPieces, own_col = col + lane % kPieces * 16 / kBytes;
    return {strip.codes + (row * cols + own_col) * kBytes, nullptr, cols - own_col, strip.rows - row};
  }

  __device__ __forceinline__ static void start_copy(Unit& unit, StripReader& from, int cols, int units, unsigned lane) {
#pragma unroll
    for (int row = 0; row < kStripRows; row += 4) {
      copy_async(&unit.pieces[row + lane / kPieces][lane % kPieces ^ lane / 16 * 4], from.codes + row * cols * kBytes,
                 from.cols > 0 && row < from.rows);
    }
    from.codes += units * (kUnitCols * kBytes);
    from.cols -= units * kUnitCols;
  }

  __device__ __forceinline__ static Fetched fetch(const Unit& unit, unsigned g, unsigned t) {
    Fetched fetched;
#pragma unroll
    for (int i = 0; i < 4; ++i) fetched.pieces[i / 2][i % 2] = unit.pieces[2 * g + i % 2][(t + i / 2 * 4) ^ g % 2 * 4];
    return fetched;
  }

  __device__ __forceinline__ static void stage(uint4* row, unsigned piece, uint4 x) {
    row[kBytes == 2 ? piece : (piece & ~7) + piece % 2 * 4 + piece / 2 % 4] = x;
  }

  __device__ __forceinline__ static void multiply(const Fetched& fetched, const uint4* x, StripSums& sums) {
#pragma unroll
    for (int i = 0; i < 4 / kBytes; ++i) {
      const auto& rows = fetched.pieces[i * kBytes / 2];
      const uint4 even = widened(rows[0], i % 2), odd = widened(rows[1], i % 2), eight = x[4 * i];
      mma_bf16(sums.chains[0], {even.x, odd.x, even.y, odd.y}, eight.x, eight.y);
      mma_bf16(sums.chains[1], {even.z, odd.z, even.w, odd.w}, eight.z, eight.w);
    }
  }

 private:
  __device__ __forceinline__ static uint4 widened(const uint4& piece, int half) {
    if constexpr (kBytes == 2) return piece;
    const uint32_t low = half == 0 ? piece.x : piece.z, high = half == 0 ? piece.y : piece.w;
    return {decode_e4m3_pair(low, 0), decode_e4m3_pair(low, 1), decode_e4m3_pair(high, 0), decode_e4m3_pair(high, 1)};
  }
};

/// Calls `use` with a value of the format's codec.
template <class Use>
auto with_codec(StripFormat format, const Use& use) {
  if (format == StripFormat::nvfp4) return use(Fp4Codec<Format::nvfp4>{});
  if (format == StripFormat::mxfp4) return use(Fp4Codec<Format::mxfp4>{});
  return format == StripFormat::e4m3 ? use(RowMajorCodec<1>{}) : use(RowMajorCodec<2>{});
}

}  // namespace halfbyte::kernels::sm80
