#include "formats/quant_matrix.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "core/error.h"
#include "formats/e4m3_unit.h"
#include "formats/hadamard.h"

namespace halfbyte {
namespace {

Tensor ones(int64_t count) { return Tensor::from(std::vector<float>(static_cast<size_t>(count), 1.0F)); }

QuantMatrix empty_fp4(Format format, int64_t rows, int64_t cols) {
  QuantMatrix matrix;
  matrix.format = format;
  matrix.rows = rows;
  matrix.cols = cols;
  matrix.block_cols = format == Format::nvfp4 ? kNvfp4Block : kMxBlock;
  HB_ASSERT(is_fp4(format) && cols % matrix.block_cols == 0);
  const int64_t tiles = ceil_div(rows, kTileRows);
  const int64_t padded_cols = round_up(cols, kTileCols);
  matrix.codes = Tensor::empty({tiles, padded_cols / kCodesPerWord, kTileRows}, DType::i32);
  matrix.block_scales = Tensor::empty({tiles, padded_cols / matrix.block_cols, kTileRows}, DType::u8);
  matrix.global_scales = Tensor::empty({rows}, DType::f32);
  matrix.e4m3_units = Tensor::empty({rows}, DType::f32);
  return matrix;
}

// Calls `fill(row, words, scales)` for each row of a new matrix; a row's elements lie `kTileRows` apart.
template <class Fill>
void fill_tiles(const QuantMatrix& matrix, ThreadPool& threads, const Fill& fill) {
  threads.run(matrix.codes.rows(), [&](int64_t tile, int /*worker*/) {
    auto* words = matrix.codes.row<uint32_t>(tile);
    auto* scales = matrix.block_scales.row<uint8_t>(tile);
    std::fill_n(words, matrix.codes.cols(), 0U);
    std::fill_n(scales, matrix.block_scales.cols(), uint8_t{0});
    const int64_t rows = std::min<int64_t>(kTileRows, matrix.rows - tile * kTileRows);
    for (int64_t r = 0; r < rows; ++r) fill(tile * kTileRows + r, words + r, scales + r);
  });
}

Tensor gather(const std::vector<RowRange>& ranges, Tensor QuantMatrix::*member) {
  if (!(ranges[0].matrix->*member)) return {};
  std::vector<Tensor> parts;
  parts.reserve(ranges.size());
  for (const RowRange& range : ranges) parts.push_back((range.matrix->*member).slice_rows(range.begin, range.end));
  return join_rows(parts);
}

/// A byte at a time, from a table of the pairs that it can stand for.
template <int kBlock>
void dequantize_fp4_row(const MatrixView& source, int64_t row, float* values) {
  using Pair = float __attribute__((vector_size(8)));
  static const auto kPairs = [] {
    std::array<Pair, 256> pairs{};
    for (uint32_t byte = 0; byte < pairs.size(); ++byte) pairs[byte] = Pair{decode_e2m1(byte), decode_e2m1(byte >> 4)};
    return pairs;
  }();
  const MatrixView w = source;  // which no store can change
  const uint32_t* words = static_cast<const uint32_t*>(w.codes) + w.word_index(row, 0);
  const uint8_t* scales = static_cast<const uint8_t*>(w.block_scales) + w.fp4_scale_index(row, 0);
  for (int64_t block = 0; block < w.cols / kBlock; ++block, scales += kTileRows) {
    const float scale = (kBlock == kNvfp4Block ? decode_e4m3(*scales) : decode_e8m0(*scales)) * w.global_scales[row];
    for (int word = 0; word < kBlock / kCodesPerWord; ++word, words += kTileRows) {
      const uint32_t codes = *words;
      for (int shift = 0; shift < 32; shift += 8, values += 2) {
        const Pair pair = kPairs[codes >> shift & 0xFFU] * scale;
        std::memcpy(values, &pair, sizeof pair);
      }
    }
  }
}

}  // namespace

std::string_view name_of(Format format) {
  return std::array{"nvfp4", "mxfp4", "fp8", "mxfp8", "int8", "int6", "int4", "dense"}.at(static_cast<size_t>(format));
}

QuantMatrix QuantMatrix::dense(const Tensor& weights) {
  const DType dtype = weights.dtype();
  HB_ASSERT(dtype == DType::bf16 || dtype == DType::f16 || dtype == DType::f32);
  return eight_bit(Format::dense, weights, ones(weights.rows()).to(weights.device()));
}

QuantMatrix QuantMatrix::eight_bit(Format format, const Tensor& codes, const Tensor& global_scales,
                                   const Tensor& block_scales, int64_t block_cols) {
  HB_ASSERT(!is_fp4(format) && codes.rank() == 2 && codes.is_contiguous() && global_scales.size() == codes.rows());
  HB_ASSERT(block_cols == 0 || (block_scales.is_contiguous() && block_scales.rows() == codes.rows() &&
                                block_scales.cols() == ceil_div(codes.cols(), block_cols)));
  return {format, codes.rows(), codes.cols(), block_cols, 0, codes, block_scales, global_scales, {}};
}

QuantMatrix QuantMatrix::packed_int(Format format, const Tensor& codes, const Tensor& global_scales,
                                    const Tensor& block_scales, const Tensor& codebooks) {
  const int64_t cols = codes.cols() * 4 / packed_row_bytes(format, 4);
  HB_ASSERT(is_packed_int(format) && codes.dtype() == DType::u8 && codes.is_contiguous() && cols % 16 == 0);
  HB_ASSERT(format == Format::int6 || codebooks.size() == codes.rows() * kCodebookLevels);
  const int64_t block_cols = block_scales ? cols / block_scales.cols() : 0;
  return {format, codes.rows(), cols, block_cols, 0, codes, block_scales, global_scales, {}, codebooks};
}

QuantMatrix QuantMatrix::as_int8(ThreadPool& threads) const {
  HB_ASSERT(is_packed_int(format) && !device().is_gpu());
  QuantMatrix wide = eight_bit(Format::int8, Tensor::empty({rows, cols}, DType::i8), global_scales);
  wide.rotation_group = rotation_group;
  const MatrixView source = view();
  threads.run(rows, [&](int64_t row, int /*worker*/) {
    auto* values = wide.codes.row<int8_t>(row);
    for (int64_t col = 0; col < cols; ++col) values[col] = static_cast<int8_t>(source.code(row, col));
  });
  return wide;
}

QuantMatrix QuantMatrix::pack(const Fp4Rows& source, ThreadPool& threads) {
  QuantMatrix matrix = empty_fp4(source.format, source.codes.rows(), source.codes.cols() * 2);
  const int64_t word_count = matrix.cols / kCodesPerWord;
  const int64_t blocks = matrix.cols / matrix.block_cols;
  HB_ASSERT(source.block_scales.rows() == matrix.rows && source.block_scales.cols() == blocks);
  copy(source.global_scales, matrix.global_scales);
  const uint8_t magnitude_mask = source.format == Format::nvfp4 ? 0x7F : 0xFF;
  fill_tiles(matrix, threads, [&](int64_t row, uint32_t* words, uint8_t* scales) {
    const auto* source_codes = source.codes.row<uint8_t>(row);
    const auto* source_scales = source.block_scales.row<uint8_t>(row);
    for (int64_t w = 0; w < word_count; ++w) std::memcpy(words + w * kTileRows, source_codes + 4 * w, 4);
    uint8_t largest = 0;
    for (int64_t b = 0; b < blocks; ++b) {
      scales[b * kTileRows] = source_scales[b];
      largest = std::max<uint8_t>(largest, source_scales[b] & magnitude_mask);
    }
    matrix.e4m3_units.data<float>()[row] = e4m3_unit(source.format, largest);
  });
  return matrix;
}

Fp4Rows QuantMatrix::unpack(ThreadPool& threads) const {
  HB_ASSERT(is_fp4(format) && !device().is_gpu());
  const int64_t blocks = cols / block_cols;
  Fp4Rows target{format, Tensor::empty({rows, cols / 2}, DType::u8),
                 Tensor::empty({rows, blocks}, format == Format::nvfp4 ? DType::e4m3 : DType::e8m0), global_scales};
  const MatrixView source = view();
  threads.run(codes.rows(), [&](int64_t tile, int /*worker*/) {
    for (int64_t row = tile * kTileRows; row < std::min(rows, (tile + 1) * kTileRows); ++row) {
      const uint32_t* words = codes.data<uint32_t>() + source.word_index(row, 0);
      const uint8_t* scales = block_scales.data<uint8_t>() + source.fp4_scale_index(row, 0);
      auto* target_codes = target.codes.row<uint8_t>(row);
      auto* target_scales = target.block_scales.row<uint8_t>(row);
      for (int64_t w = 0; w < cols / kCodesPerWord; ++w) std::memcpy(target_codes + 4 * w, words + w * kTileRows, 4);
      for (int64_t b = 0; b < blocks; ++b) target_scales[b] = scales[b * kTileRows];
    }
  });
  return target;
}

MatrixView QuantMatrix::view() const {
  const int64_t padded_cols = is_fp4(format) ? round_up(cols, kTileCols) : cols;
  return {format,
          codes.dtype(),
          rows,
          cols,
          padded_cols,
          block_cols,
          block_cols == 0 ? 0 : ceil_div(padded_cols, block_cols),
          codes.data(),
          block_scales.data(),
          global_scales.data<float>(),
          e4m3_units.data<float>(),
          codebooks.data<float>(),
          block_scales.dtype()};
}

int64_t QuantMatrix::bytes() const {
  return codes.bytes() + block_scales.bytes() + global_scales.bytes() + e4m3_units.bytes() + codebooks.bytes();
}

std::vector<Tensor*> QuantMatrix::tensors() {
  std::vector<Tensor*> present{&codes, &block_scales, &global_scales, &e4m3_units, &codebooks};
  std::erase_if(present, [](const Tensor* tensor) { return !*tensor; });
  return present;
}

QuantMatrix QuantMatrix::to(Device device) const {
  QuantMatrix moved = *this;
  for (Tensor* tensor : moved.tensors()) *tensor = tensor->to(device);
  return moved;
}

QuantMatrix QuantMatrix::slice_rows(int64_t begin, int64_t end) const {
  const int64_t unit = is_fp4(format) ? kTileRows : 1;
  HB_ASSERT(begin % unit == 0);
  QuantMatrix slice = *this;
  slice.rows = end - begin;
  slice.codes = codes.slice_rows(begin / unit, ceil_div(end, unit));
  slice.block_scales = block_scales.slice_rows(begin / unit, ceil_div(end, unit));
  slice.global_scales = global_scales.slice_rows(begin, end);
  slice.e4m3_units = e4m3_units.slice_rows(begin, end);
  slice.codebooks = codebooks.slice_rows(begin, end);
  return slice;
}

void QuantMatrix::dequantize_row(int64_t row, float* values) const {
  HB_ASSERT(!device().is_gpu());
  if (format == Format::dense) {
    load_floats(codes.row(row), codes.dtype(), cols, values);
    const float scale = global_scales.data<float>()[row];
    for (int64_t col = 0; col < cols; ++col) values[col] *= scale;
    return;
  }
  const MatrixView source = view();
  if (format == Format::nvfp4) {
    dequantize_fp4_row<kNvfp4Block>(source, row, values);
  } else if (format == Format::mxfp4) {
    dequantize_fp4_row<kMxBlock>(source, row, values);
  } else {
    const int64_t run = block_cols == 0 ? cols : block_cols;
    for (int64_t begin = 0; begin < cols; begin += run) {
      const float scale = source.block_scale(row, begin) * source.global_scales[row];
      for (int64_t col = begin; col < std::min(cols, begin + run); ++col) values[col] = source.code(row, col) * scale;
    }
  }
  if (rotation_group != 0) rotate_groups(values, cols, rotation_group);
}

Tensor QuantMatrix::dequantize(ThreadPool& threads) const {
  const QuantMatrix host = to(Device::cpu());
  Tensor weights = Tensor::empty({rows, cols}, DType::f32);
  threads.run(rows, [&](int64_t row, int /*worker*/) { host.dequantize_row(row, weights.row<float>(row)); });
  return weights;
}

bool can_join(const QuantMatrix& a, const QuantMatrix& b) {
  return a.format == b.format && a.cols == b.cols && a.block_cols == b.block_cols &&
         a.rotation_group == b.rotation_group && a.codes.dtype() == b.codes.dtype() &&
         a.block_scales.dtype() == b.block_scales.dtype();
}

QuantMatrix gather_rows(const std::vector<RowRange>& ranges, ThreadPool& threads) {
  HB_ASSERT(!ranges.empty());
  const QuantMatrix& first = *ranges[0].matrix;
  std::vector<std::pair<const QuantMatrix*, int64_t>> origins;
  for (const RowRange& range : ranges) {
    HB_ASSERT(can_join(first, *range.matrix) && !range.matrix->device().is_gpu());
    for (int64_t row = range.begin; row < range.end; ++row) origins.emplace_back(range.matrix, row);
  }
  const auto rows = static_cast<int64_t>(origins.size());
  QuantMatrix gathered = is_fp4(first.format) ? empty_fp4(first.format, rows, first.cols) : first;
  gathered.rows = rows;
  gathered.global_scales = gather(ranges, &QuantMatrix::global_scales);
  gathered.e4m3_units = gather(ranges, &QuantMatrix::e4m3_units);
  if (!is_fp4(first.format)) {
    gathered.codes = gather(ranges, &QuantMatrix::codes);
    gathered.block_scales = gather(ranges, &QuantMatrix::block_scales);
    gathered.codebooks = gather(ranges, &QuantMatrix::codebooks);
    return gathered;
  }
  const MatrixView layout = first.view();
  fill_tiles(gathered, threads, [&](int64_t row, uint32_t* words, uint8_t* scales) {
    const auto [matrix, source_row] = origins[static_cast<size_t>(row)];
    const uint32_t* source_words = matrix->codes.data<uint32_t>() + layout.word_index(source_row, 0);
    const uint8_t* source_scales = matrix->block_scales.data<uint8_t>() + layout.fp4_scale_index(source_row, 0);
    for (int64_t w = 0; w < layout.padded_cols / kCodesPerWord; ++w) words[w * kTileRows] = source_words[w * kTileRows];
    for (int64_t b = 0; b < layout.blocks_per_row; ++b) scales[b * kTileRows] = source_scales[b * kTileRows];
  });
  return gathered;
}

}  // namespace halfbyte
