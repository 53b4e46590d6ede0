// A conversion's matrices, read and written in bands of rows.
#pragma once

#include <cmath>
#include <map>
#include <optional>

#include "formats/quantize.h"
#include "formats/rotate_pairs.h"
#include "io/layer_reader.h"
#include "jobs/convert/plan.h"

namespace halfbyte::jobs {

/// Sums of squares, of the change to the weights and of the weights.
struct Distance {
  double error = 0;
  double size = 0;

  void operator+=(const Distance& more) { error += more.error, size += more.size; }
  double relative() const { return error == 0 ? 0 : std::sqrt(error / size); }
};

/// Of the host f32 matrix `a`, or of its difference from `b` if that is given.
double sum_of_squares(const Tensor& a, const Tensor& b, ThreadPool& threads);

/// One matrix of a step's source, in bands of the target's rows. With a pool of one, threads may share it.
class Bands {
 public:
  Bands(const io::TensorFiles& files, const LayerStep& step, int64_t expert, ThreadPool& threads);

  const LayerStep& step() const { return step_; }
  int64_t count() const { return ceil_div(step_.source->info.rows, band_rows_); }
  int64_t first_row(int64_t band) const { return band * band_rows_; }
  QuantMatrix read(int64_t band) const;

  /// The weights that the target is to hold for rows of a band, before any rotation of its own.
  Tensor values(const QuantMatrix& band, int64_t begin, int64_t end) const;
  Tensor values(const QuantMatrix& band) const { return values(band, 0, band.rows); }
  Tensor all_values() const;
  /// The parts of a joined layer share one input, so the largest of their scales is the one that clips none.
  float input_scale() const;

 private:
  const io::LayerReader& reader() const { return readers_.at(step_.source->stored); }

  const io::TensorFiles& files_;
  const LayerStep& step_;
  ThreadPool& threads_;
  int64_t band_rows_;
  std::map<const io::StoredLayer*, io::LayerReader> readers_;
  std::optional<WeightRotator> folded_;
  Tensor folded_scale_;
};

/// Where rows of a target go.
struct RowPlace {
  const io::CheckpointWriter& writer;
  const io::StoredLayer& layer;
  int64_t expert;
  int64_t begin;

  void put(const Fp4Rows& rows) const { writer.write_band(layer, expert, begin, rows.codes, rows.block_scales); }
  /// Writes a band's own codes and scales.
  void keep(const QuantMatrix& band, ThreadPool& threads) const;
  /// Writes f32 `values` in a dense layer's type, and returns the squared error.
  double widen(const Tensor& values, ThreadPool& threads) const;

 private:
  void put_dense(const Tensor& rows) const;
};

}  // namespace halfbyte::jobs
