// Row-major weights times int8-hadamard inputs, summed exactly in 32 bits. Bound by the integer units.
//
// ConvRot's INT8 is read where it lies. Any other weight becomes a tile of int8 in the second-level cache first.
#include "kernels/cpu/simd/simd.h"

namespace halfbyte::kernels::cpu::HB_ISA {
namespace {

constexpr int kOutputs = 4;
constexpr int64_t kStepCols = sizeof(Ints);
constexpr int64_t kRunCols = 16;

// The lanes may have wrapped around; their sum does not.
HB_HD uint32_t sum_words(Ints values) {
  using WordQuad = uint32_t __attribute__((vector_size(16)));
  const auto sums = join_quads<WordQuad>(reinterpret_cast<Words>(values), [](WordQuad a, WordQuad b) { return a + b; });
  return sums[0] + sums[1] + sums[2] + sums[3];
}

/// What `kWeightOffset` adds to each of a row's sums.
HB_HD uint32_t offset_of(const int8_t* x, int64_t cols) {
  Ints sums{};
  for (int64_t col = 0; kWeightOffset != 0 && col < cols; col += kStepCols)
    sums = add_int8_products(sums, Ints{}, load<Ints>(x + col));
  return sum_words(sums);
}

template <int kRows>
__attribute__((noinline)) void multiply_rows(const Rows& x, int64_t first_row, const Rows& weights, int64_t outputs,
                                             int64_t cols, float* target) {
  uint32_t offsets[kRows];
  for (int r = 0; r < kRows; ++r) offsets[r] = offset_of(x.row<int8_t>(first_row + r), cols);
  for (int64_t first = 0; first < outputs; first += kOutputs) {
    const int8_t* w[kOutputs];
    HB_UNROLL for (int n = 0; n < kOutputs; ++n) w[n] = weights.row<int8_t>(least(first + n, outputs - 1));
    Ints sums[kRows][kOutputs] = {};
    HB_NO_UNROLL for (int64_t col = 0; col < cols; col += kStepCols) {
      Ints codes[kOutputs];
      HB_UNROLL for (int n = 0; n < kOutputs; ++n) {
        prefetch(w[n] + col, kOutputs * weights.stride_bytes, 1);
        codes[n] = load<Ints>(w[n] + col);
      }
      HB_UNROLL for (int r = 0; r < kRows; ++r) {
        const Ints inputs = in_register(load<Ints>(x.row<int8_t>(first_row + r) + col));
        HB_UNROLL for (int n = 0; n < kOutputs; ++n) sums[r][n] =
            in_register(add_int8_products(sums[r][n], codes[n], inputs));
      }
    }
    HB_UNROLL for (int r = 0; r < kRows; ++r) {
      HB_UNROLL for (int n = 0; n < kOutputs; ++n) {
        target[r * kTileRows + first + n] =
            static_cast<float>(static_cast<int32_t>(sum_words(sums[r][n]) - offsets[r]));
      }
    }
  }
}

/// Returns the scale of the codes.
float rotate_weights(const CpuGemmArgs& args, int64_t output, int64_t cols, float* values, int8_t* codes) {
  widen_weights(args.w, args.codes, output, {0, args.w.cols}, values);
  for (int64_t col = args.w.cols; col < cols; ++col) values[col] = 0;
  rotate(values, cols, kHadamardGroup, 1);
  return quantize_int8(values, cols, codes);
}

HB_HD Ints unpack_lanes(Floats levels, float scale) {
  const Floats values = levels * scale;
  return encode_int8(values < -127 ? splat(-127) : values > 127 ? splat(127) : values, splat(1));
}

void unpack_int4_run(const uint8_t* nibbles, const float* levels, float scale, int64_t count, int8_t* values) {
  int8_t table[kCodebookLevels];
  HB_UNROLL for (int code = 0; code < kCodebookLevels; code += kLanes) {
    store_u8(unpack_lanes(load(levels + code), scale), table + code);
  }
  for (int64_t k = 0; k < count; k += 2) {
    values[k] = table[nibbles[k / 2] & 15];
    values[k + 1] = table[nibbles[k / 2] >> 4];
  }
}

// Every lane takes the word that holds its code, and shifts its own bits down.
void unpack_int6_run(const uint8_t* nibbles, const uint8_t* tops, float scale, int8_t* values) {
  Ints lane{};
  HB_UNROLL for (int i = 0; i < kLanes; ++i) lane[i] = i;
  HB_UNROLL for (int first = 0; first < kRunCols; first += kLanes) {
    const Ints col = lane + first;
    const Ints words = col < 8 ? splat_int(load<int32_t>(nibbles)) : splat_int(load<int32_t>(nibbles + 4));
    const Ints codes = (words >> (col % 8 * 4) & 15) + (splat_int(load<int32_t>(tops)) >> (col * 2) & 3) * 16;
    store_u8(unpack_lanes(to_floats(codes - kInt6Zero), scale), values + first);
  }
}

}  // namespace

void unpack_weights(const MatrixView& w, int64_t output, Range cols, int8_t* values) {
  const uint8_t* bytes = w.packed_row(output);
  const int64_t block_cols = w.block_cols == 0 ? w.cols : w.block_cols;
  for (int64_t col = cols.begin, block = col / block_cols; col < cols.end; ++block) {
    const int64_t end = least(cols.end, (block + 1) * block_cols);
    const float scale = w.packed_scale(output, block);
    if (w.format == Format::int4) {
      unpack_int4_run(bytes + col / 2, w.codebooks + output * kCodebookLevels, scale, end - col,
                      values + col - cols.begin);
      col = end;
    }
    for (; col < end; col += kRunCols)
      unpack_int6_run(bytes + col / 2, bytes + w.cols / 2 + col / 4, scale, values + col - cols.begin);
  }
}

void add_dense_int8(const CpuGemmArgs& args, const TileSums& tile, float* output_scales) {
  const int64_t cols = padded_cols(args.recipe, args.w.cols);
  const int64_t outputs = least(kTileRows, args.w.rows - tile.first_output);
  Rows weights{args.codes.row(tile.first_output), args.codes.stride_bytes, DType::i8};
  if (!args.is_rotated || is_packed_int(args.w.format)) {
    weights = {reinterpret_cast<std::byte*>(args.scratch + cols), cols, DType::i8};
    for (int64_t n = 0; n < outputs; ++n) {
      if (args.is_rotated) {
        unpack_weights(args.w, tile.first_output + n, {0, cols}, weights.row<int8_t>(n));
      } else {
        output_scales[n] *= rotate_weights(args, tile.first_output + n, cols, args.scratch, weights.row<int8_t>(n));
      }
    }
  }
  for_each_row_group<kInt8Rows>(tile.rows, [&]<int kRows>(int64_t row) {
    multiply_rows<kRows>(args.x_codes, row, weights, outputs, cols, tile.row(row));
  });
}

}  // namespace halfbyte::kernels::cpu::HB_ISA
