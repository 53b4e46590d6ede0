#include "io/layer_reader.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "io/byte_order.h"
#include "io/mapped_file.h"
#include "io/rotations.h"

namespace halfbyte::io {
namespace {

constexpr int64_t kRowsPerTask = 128;
constexpr int64_t kCopyBytes = int64_t{1} << 21;

// The first element with all the bits of `mask` set, or -1. The first loop has no exit, so that it vectorises.
template <class Bits>
int64_t first_with_bits(const void* data, int64_t count, Bits mask) {
  const auto has_bits = [&](int64_t index) {
    Bits bits;
    std::memcpy(&bits, static_cast<const std::byte*>(data) + index * sizeof bits, sizeof bits);
    return (bits & mask) == mask;
  };
  Bits any = 0;
  for (int64_t i = 0; i < count; ++i) any |= static_cast<Bits>(has_bits(i));
  for (int64_t i = 0; any != 0; ++i) {
    if (has_bits(i)) return i;
  }
  return -1;
}

template <class Task>
void for_each_row(ThreadPool& threads, int64_t rows, const Task& task) {
  threads.run(ceil_div(rows, kRowsPerTask), [&](int64_t band, int /*worker*/) {
    for (int64_t row = band * kRowsPerTask; row < std::min(rows, (band + 1) * kRowsPerTask); ++row) task(row);
  });
}

// The flat index of the first element of `matrix` that is not finite when read as `dtype`, or -1.
int64_t find_not_finite(const Tensor& matrix, DType dtype, ThreadPool& threads) {
  std::vector<int64_t> cols(static_cast<size_t>(matrix.rows()));
  for_each_row(threads, matrix.rows(), [&](int64_t row) {
    cols[static_cast<size_t>(row)] = first_not_finite(matrix.row(row), dtype, matrix.cols());
  });
  const auto found = std::ranges::find_if(cols, [](int64_t col) { return col >= 0; });
  return found == cols.end() ? -1 : (found - cols.begin()) * matrix.cols() + *found;
}

}  // namespace

LayerReader::LayerReader(const TensorFiles& files, const StoredLayer& layer, int64_t expert, ThreadPool& threads,
                         Codes codes)
    : files_(files), layer_(layer), expert_(expert), threads_(threads), codes_(codes) {
  HB_ASSERT(expert >= 0 && expert < layer.matrices());
  if (layer.global_scales.empty()) return;
  part_scales_ = matrix_share(layer.global_scales);
  for (float& scale : part_scales_) {
    const float stored = scale;
    if (layer.reciprocal) scale = 1 / stored;
    if (!std::isfinite(stored) || !std::isfinite(scale) || stored < 0) {
      files.refuse(layer.global_scales, " is ", std::isnan(stored) ? "NaN" : cat(stored), stored == 0 ? " (zero)" : "",
                   ", but a weight's scale must be finite and positive");
    }
  }
}

// This matrix's values in a tensor that has the same number for each expert, or one for all.
std::vector<float> LayerReader::matrix_share(const std::string& name) const {
  const Tensor values = files_.floats(name);
  const bool shared = layer_.info.experts == 0 || values.rows() != layer_.info.experts;
  const float* first = shared ? values.data<float>() : values.row<float>(expert_);
  return {first, first + (shared ? values.size() : values.cols())};
}

Tensor LayerReader::byte_rows(const std::string& name, int64_t row_bytes, int64_t begin, int64_t end) const {
  const int64_t matrix_bytes = files_.entry(name).bytes / layer_.matrices();
  if (!layer_.transposed) {
    const int64_t first = expert_ * matrix_bytes + begin * row_bytes;
    const Tensor view = files_.bytes(name, first, (end - begin) * row_bytes);
    prefetch(view);
    if (codes_ == Codes::borrowed || is_fp4(layer_.info.format)) return view.reshape({end - begin, row_bytes});
    Tensor copied = Tensor::empty({end - begin, row_bytes}, DType::u8);
    const Upload::Read read = upload_of(view, copied).read;
    threads_.run(ceil_div(view.size(), kCopyBytes), [&](int64_t task, int /*worker*/) {
      const int64_t done = task * kCopyBytes;
      read(done, std::min(kCopyBytes, view.size() - done), copied.data<std::byte>() + done);
    });
    return copied;
  }
  const int64_t width = layer_.info.format == Format::dense ? element_bytes(layer_.code_dtype) : 1;
  const Tensor stored =
      files_.bytes(name, expert_ * matrix_bytes, matrix_bytes).reshape({row_bytes / width, layer_.stored_rows * width});
  Tensor rows = Tensor::empty({end - begin, row_bytes}, DType::u8);
  for_each_row(threads_, end - begin, [&](int64_t row) {
    const uint8_t* from = stored.data<uint8_t>() + (begin + row) * width;
    auto* to = rows.row<uint8_t>(row);
    for (int64_t col = 0; col < row_bytes; col += width) std::copy_n(from + col * layer_.stored_rows, width, to + col);
  });
  return rows;
}

Tensor LayerReader::codes(int64_t begin, int64_t end) const {
  Tensor bytes = byte_rows(layer_.codes, layer_.row_bytes(), begin, end);
  if (is_fp4(layer_.info.format) || is_packed_int(layer_.info.format)) return bytes;
  const DType dtype = layer_.code_dtype;
  if (codes_ == Codes::borrowed && files_.entry(layer_.codes).offset % element_bytes(dtype) != 0) bytes = bytes.clone();
  Tensor values = bytes.reinterpret(dtype, {end - begin, layer_.stored_cols});
  if (dtype == DType::e4m3 || dtype == DType::e5m2) {
    const int64_t bad = find_not_finite(values, dtype, threads_);
    if (bad >= 0) {
      files_.refuse(layer_.codes, " is NaN or infinite at row ", begin + bad / values.cols(), ", column ",
                    bad % values.cols());
    }
  }
  return dtype == DType::f64 ? values.to(DType::f32) : values;
}

Tensor LayerReader::byte_scales(int64_t begin, int64_t end) const {
  const int64_t blocks = layer_.blocks_per_row();
  Tensor scales;
  if (layer_.swizzled) {
    const int64_t first = begin / kSwizzleRows * kSwizzleRows;
    const Tensor tiles =
        byte_rows(layer_.block_scales, round_up(blocks, kSwizzleCols), first, round_up(end, kSwizzleRows));
    scales = Tensor::empty({end - begin, blocks}, DType::u8);
    for_each_row(threads_, end - begin, [&](int64_t row) {
      unswizzle_row(tiles.data<uint8_t>(), begin - first + row, blocks, scales.row<uint8_t>(row));
    });
  } else {
    scales = byte_rows(layer_.block_scales, blocks, begin, end);
  }
  const DType dtype = layer_.info.format == Format::nvfp4 ? DType::e4m3 : DType::e8m0;
  const int64_t bad = find_not_finite(scales, dtype, threads_);
  if (bad >= 0) files_.refuse(layer_.block_scales, " is NaN at row ", begin + bad / blocks, ", block ", bad % blocks);
  return scales.reinterpret(dtype, scales.shape());
}

// FP8's scales of two-dimensional blocks, repeated for each row.
Tensor LayerReader::grid_scales(int64_t begin, int64_t end) const {
  const Tensor stored = files_.tensor(layer_.block_scales);
  const int64_t blocks = layer_.blocks_per_row();
  const Tensor grid =
      stored.reinterpret(stored.dtype() == DType::u8 ? DType::e8m0 : stored.dtype(), {stored.size() / blocks, blocks});
  Tensor scales = Tensor::empty({end - begin, blocks}, DType::f32);
  for (int64_t row = begin; row < end; ++row) {
    auto* values = scales.row<float>(row - begin);
    const int64_t grid_row = row / layer_.block_rows;
    const int64_t source = expert_ * (grid.rows() / layer_.matrices()) + grid_row;
    decode_floats(grid.row(source), grid.dtype(), blocks, values);
    const float* bad =
        std::find_if(values, values + blocks, [](float scale) { return !std::isfinite(scale) || scale < 0; });
    if (bad != values + blocks) {
      files_.refuse(layer_.block_scales, " is ", std::isnan(*bad) ? "NaN" : cat(*bad), " at row ", grid_row, ", block ",
                    bad - values, ", but a weight's scale must be finite and positive");
    }
  }
  return scales;
}

Tensor LayerReader::group_scales(int64_t begin, int64_t end) const {
  if (layer_.block_cols == 0) return {};
  const DType dtype = layer_.group_scale_dtype;
  const int64_t blocks = layer_.blocks_per_row();
  Tensor bytes = byte_rows(layer_.block_scales, blocks * element_bytes(dtype), begin, end);
  if (dtype == DType::f32) bytes = bytes.clone();  // the file need not align them
  Tensor scales = bytes.reinterpret(dtype, {end - begin, blocks});
  if (const int64_t bad = find_not_finite(scales, dtype, threads_); bad >= 0)
    files_.refuse(layer_.block_scales, " is NaN or infinite at row ", begin + bad / blocks, ", group ", bad % blocks);
  return scales;
}

Tensor LayerReader::codebooks(int64_t rows) const {
  if (layer_.info.format != Format::int4) return {};
  std::vector<float> levels(kCodebookLevels);
  for (int code = 0; code < kCodebookLevels; ++code)
    levels[code] = static_cast<float>((layer_.twos_complement ? code ^ 8 : code) - 8);
  if (!layer_.codebook.empty()) levels = finite_floats(files_, layer_.codebook).floats();
  Tensor all = Tensor::empty({rows, kCodebookLevels}, DType::f32);
  for (int64_t row = 0; row < rows; ++row) std::ranges::copy(levels, all.row<float>(row));
  return all;
}

Tensor LayerReader::row_scales(int64_t begin, int64_t end) const {
  std::vector<float> scales;
  for (size_t part = 0; part < part_scales_.size(); ++part) {
    scales.insert(scales.end(), static_cast<size_t>(layer_.part_rows[part]), part_scales_[part]);
  }
  scales.resize(static_cast<size_t>(layer_.stored_rows), 1);
  return Tensor::from(std::vector<float>(scales.begin() + begin, scales.begin() + end));
}

// A writer gives a scale of 0 to a matrix of zeros. Over other codes it would silently erase the layer.
void LayerReader::check_zero_scales(const QuantMatrix& matrix) const {
  const MatrixView view = matrix.view();
  for (int64_t row = 0; row < matrix.rows; ++row) {
    for (int64_t col = 0; view.global_scales[row] == 0 && col < matrix.cols; ++col) {
      if (view.unscaled(row, col) != 0) {
        files_.refuse(layer_.global_scales, " is zero over codes that are not, but a weight's scale must be positive");
      }
    }
  }
}

QuantMatrix LayerReader::quantised_rows(int64_t begin, int64_t end) const {
  const Format format = layer_.info.format;
  if (is_packed_int(format)) {
    return QuantMatrix::packed_int(format, codes(begin, end), row_scales(begin, end), group_scales(begin, end),
                                   codebooks(end - begin));
  }
  Tensor scales;
  if (layer_.block_cols != 0) scales = layer_.is_microscaled() ? byte_scales(begin, end) : grid_scales(begin, end);
  if (is_fp4(format)) return QuantMatrix::pack({format, codes(begin, end), scales, row_scales(begin, end)}, threads_);
  return QuantMatrix::eight_bit(format, codes(begin, end), row_scales(begin, end), scales, layer_.block_cols);
}

QuantMatrix LayerReader::rows(int64_t begin, int64_t end) const {
  HB_ASSERT(0 <= begin && begin < end && end <= layer_.stored_rows);
  if (layer_.info.format == Format::dense) return QuantMatrix::dense(codes(begin, end));
  QuantMatrix matrix = quantised_rows(begin, end);
  matrix.rotation_group = layer_.info.rotation_group;
  if (layer_.high_nibble_first) {
    threads_.run(matrix.codes.rows(), [&](int64_t tile, int /*worker*/) {
      swap_nibbles(matrix.codes.row<uint8_t>(tile), matrix.codes.cols() * element_bytes(matrix.codes.dtype()));
    });
  }
  check_zero_scales(matrix);
  return matrix;
}

void LayerReader::check_padding(const QuantMatrix& matrix, int64_t first_col, int64_t rows, int64_t cols) const {
  const MatrixView view = matrix.view();
  for (int64_t row = 0; row < matrix.rows; ++row) {
    for (int64_t col = first_col; col < matrix.cols; ++col) {
      if (view.unscaled(row, col) == 0) continue;
      files_.refuse(layer_.codes, " holds a matrix of the shape ", Shape{layer_.stored_rows, layer_.stored_cols},
                    " where ", Shape{rows, cols}, " is needed, and the rest is not zero, as padding would be");
    }
  }
}

LinearWeights LayerReader::whole(int64_t rows, int64_t cols) const {
  LinearWeights weights{this->rows(0, rows),        {},        pre_quant_scale(), input_scale(),
                        layer_.info.full_precision, rotation()};
  if (rows < layer_.stored_rows) check_padding(this->rows(rows, layer_.stored_rows), 0, rows, cols);
  if (cols < layer_.stored_cols) check_padding(weights.matrix, cols, rows, cols);
  // Kernels take whole blocks only. The same values in f32 serve for the rare layer that ends inside one.
  if (layer_.is_microscaled() && cols % layer_.block_cols != 0) {
    weights.matrix = QuantMatrix::dense(weights.matrix.dequantize(threads_).slice_cols(0, cols).clone());
  }
  if (!layer_.bias.empty()) {
    const Tensor bias = finite_floats(files_, layer_.bias);
    if (bias.size() != layer_.matrices() * rows) {
      files_.refuse(layer_.bias, " has the shape ", bias.shape(), ", but ", layer_.stacked({rows}), " is needed");
    }
    weights.bias = bias.reshape({bias.size()}).slice_rows(expert_ * rows, (expert_ + 1) * rows);
    if (layer_.matrices() > 1) weights.bias = weights.bias.clone();
  }
  return weights;
}

// The parts of a fused layer share one input, so the largest of their scales is the one that clips none.
float LayerReader::input_scale() const {
  if (layer_.input_scale.empty()) return 0;
  float largest = 0;
  for (const float stored : matrix_share(layer_.input_scale)) {
    const float scale = layer_.reciprocal ? 1 / stored : stored;
    if (std::isfinite(scale)) largest = std::max(largest, scale);
  }
  return largest;
}

Tensor LayerReader::pre_quant_scale() const {
  if (layer_.pre_quant_scale.empty()) return {};
  return finite_floats(files_, layer_.pre_quant_scale).reshape({layer_.info.cols});
}

PairRotation LayerReader::rotation() const {
  return layer_.info.rotation_rounds > 0 ? read_rotation(files_, layer_.name, layer_.stored_cols) : PairRotation();
}

Tensor finite_floats(const TensorFiles& files, std::string_view name) {
  Tensor values = files.floats(name);
  const int64_t bad = first_not_finite(values.data(), DType::f32, values.size());
  if (bad >= 0) files.refuse(name, " is NaN or infinite at element ", bad);
  return values;
}

int64_t first_not_finite(const void* data, DType dtype, int64_t count) {
  switch (dtype) {
    case DType::f64:
      return first_with_bits<uint64_t>(data, count, uint64_t{0x7FF} << 52);
    case DType::f32:
      return first_with_bits<uint32_t>(data, count, 0x7F800000U);
    case DType::bf16:
      return first_with_bits<uint16_t>(data, count, 0x7F80);
    case DType::f16:
      return first_with_bits<uint16_t>(data, count, 0x7C00);
    case DType::e4m3:
      return first_with_bits<uint8_t>(data, count, 0x7F);
    case DType::e5m2:
      return first_with_bits<uint8_t>(data, count, 0x7C);
    case DType::e8m0:
      return first_with_bits<uint8_t>(data, count, 0xFF);
    default:
      return -1;
  }
}

}  // namespace halfbyte::io
