// How far some rows of a stage lie from their exact values, for the guard and the audit.
#pragma once

#include <array>
#include <vector>

#include "core/context.h"
#include "kernels/operands.h"

namespace halfbyte::jobs {

/// Relative errors of text, audio and video.
using ModalityErrors = std::array<double, 3>;

/// Infinite for NaN.
double worst(const ModalityErrors& errors);

/// Neighbouring rows of one modality.
struct RowRun {
  int64_t begin;
  int64_t rows;
  size_t modality;
};

/// The rows of `runs`, one after another.
Tensor gather(Context& ctx, const std::vector<RowRun>& runs, const Tensor& all);
RowSource gather(Context& ctx, const std::vector<RowRun>& runs, const RowSource& all);

/// Columns of gathered rows on the host, in bands that are judged apart.
struct Bands {
  std::vector<float> values;  ///< [rows, count, width]
  int64_t count;
  int64_t width;

  static Bands whole(Context& ctx, const Tensor& rows);
  /// A narrow band from each of up to six parts, so that q, k and v, or gate and value, do not hide each other.
  static Bands sampled(Context& ctx, const Tensor& rows);
};

enum class Pool : uint8_t { modality, run };

/// Each modality's worst band, over all of its rows or in its worst run.
ModalityErrors errors_of(const std::vector<RowRun>& runs, const Bands& found, const Bands& exact,
                         Pool pool = Pool::modality);

}  // namespace halfbyte::jobs
