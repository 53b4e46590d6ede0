#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/thread_pool.h"
#include "io/stored_layer.h"
#include "io/tensor_files.h"

namespace halfbyte::io {

/// Whether codes and scales that need no repacking stay views of the file.
enum class Codes : bool { borrowed, copied };

/// Reads one matrix of a stored layer, whole or a band of rows at a time, and refuses values that cannot be right.
class LayerReader {
 public:
  /// `expert` is 0 for a lone matrix. All three references outlive the reader.
  LayerReader(const TensorFiles& files, const StoredLayer& layer, int64_t expert, ThreadPool& threads,
              Codes codes = Codes::borrowed);

  /// Rows `begin` to `end`, with all the stored columns.
  QuantMatrix rows(int64_t begin, int64_t end) const;
  /// The matrix at its true size, with all that goes with it. Whatever is cut off must be zero.
  LinearWeights whole(int64_t rows, int64_t cols) const;

  /// One multiplier for each of the layer's `part_rows`.
  const std::vector<float>& part_scales() const { return part_scales_; }
  /// The same for each of the rows `begin` to `end`, in f32.
  Tensor row_scales(int64_t begin, int64_t end) const;
  /// A multiplier; 0 if there is none, or if calibration left it unset.
  float input_scale() const;
  /// f32 [cols], or absent.
  Tensor pre_quant_scale() const;
  /// Absent if the layer has none.
  PairRotation rotation() const;

 private:
  std::vector<float> matrix_share(const std::string& name) const;
  Tensor byte_rows(const std::string& name, int64_t row_bytes, int64_t begin, int64_t end) const;
  Tensor codes(int64_t begin, int64_t end) const;
  Tensor byte_scales(int64_t begin, int64_t end) const;
  Tensor grid_scales(int64_t begin, int64_t end) const;
  Tensor group_scales(int64_t begin, int64_t end) const;
  Tensor codebooks(int64_t rows) const;
  QuantMatrix quantised_rows(int64_t begin, int64_t end) const;
  void check_zero_scales(const QuantMatrix& matrix) const;
  void check_padding(const QuantMatrix& matrix, int64_t first_col, int64_t rows, int64_t cols) const;

  const TensorFiles& files_;
  const StoredLayer& layer_;
  int64_t expert_;
  ThreadPool& threads_;
  Codes codes_;
  std::vector<float> part_scales_;
};

/// `TensorFiles::floats`, refusing NaN and infinity.
Tensor finite_floats(const TensorFiles& files, std::string_view name);

/// The index of the first of `count` elements that is NaN or infinite, or -1. `data` need not be aligned.
int64_t first_not_finite(const void* data, DType dtype, int64_t count);

}  // namespace halfbyte::io
