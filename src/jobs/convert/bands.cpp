#include "jobs/convert/bands.h"

#include <algorithm>
#include <numeric>

#include "core/sums.h"

namespace halfbyte::jobs {
namespace {

/// A band's FP4 codes stay below the size at which each allocation is a mapping of its own.
constexpr int64_t kBandWeights = int64_t{1} << 20;

}  // namespace

double sum_of_squares(const Tensor& a, const Tensor& b, ThreadPool& threads) {
  std::vector<double> sums(static_cast<size_t>(a.rows()));
  threads.run(a.rows(), [&](int64_t row, int /*worker*/) {
    const float* first = a.row<float>(row);
    const float* second = b ? b.row<float>(row) : nullptr;
    sums[row] = b ? add_squares(a.cols(), [=](int64_t col) { return double{first[col]} - second[col]; })
                  : add_squares(a.cols(), [=](int64_t col) { return double{first[col]}; });
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

Bands::Bands(const io::TensorFiles& files, const LayerStep& step, int64_t expert, ThreadPool& threads)
    : files_(files),
      step_(step),
      threads_(threads),
      band_rows_(round_up(ceil_div(kBandWeights, step.source->info.cols), io::CheckpointWriter::kBandRows)) {
  for (const io::StoredLayer* part : step.source->parts()) readers_.try_emplace(part, files, *part, expert, threads);
  if (const PairRotation rotation = reader().rotation(); rotation && step.changes_basis) folded_.emplace(rotation);
  if (step.folds_pre_quant_scale) folded_scale_ = reader().pre_quant_scale();
}

QuantMatrix Bands::read(int64_t band) const {
  const int64_t begin = first_row(band), end = std::min(begin + band_rows_, step_.source->info.rows);
  if (step_.source->pieces.empty()) return reader().rows(begin, end);
  std::vector<QuantMatrix> pieces;
  int64_t row = 0;
  for (const io::RowPiece& piece : step_.source->pieces) {
    const int64_t first = std::max(piece.begin, piece.begin + begin - row);
    const int64_t last = std::min(piece.end, piece.begin + end - row);
    if (first < last) pieces.push_back(readers_.at(piece.layer).rows(first, last));
    row += piece.end - piece.begin;
  }
  std::vector<RowRange> ranges;
  ranges.reserve(pieces.size());
  for (const QuantMatrix& piece : pieces) ranges.push_back({&piece, 0, piece.rows});
  return gather_rows(ranges, threads_);
}

Tensor Bands::values(const QuantMatrix& band, int64_t begin, int64_t end) const {
  const Tensor stored = Tensor::empty({end - begin, band.cols}, DType::f32);
  threads_.run(stored.rows(),
               [&](int64_t row, int /*worker*/) { band.dequantize_row(begin + row, stored.row<float>(row)); });
  Tensor weights = stored.slice_cols(0, step_.source->info.cols);
  if (folded_) folded_->unrotate(weights, threads_);
  threads_.run(weights.rows(), [&](int64_t row, int /*worker*/) {
    auto* first = weights.row<float>(row);
    if (folded_scale_)
      std::transform(first, first + weights.cols(), folded_scale_.data<float>(), first, std::multiplies<>());
    if (io::first_not_finite(first, DType::f32, weights.cols()) >= 0)
      files_.refuse(step_.source->codes, " holds NaN or infinity");
  });
  return weights;
}

Tensor Bands::all_values() const {
  Tensor all = Tensor::empty({step_.source->info.rows, step_.source->info.cols}, DType::f32);
  for (int64_t band = 0; band < count(); ++band) {
    const Tensor some = values(read(band));
    copy(some, all.slice_rows(first_row(band), first_row(band) + some.rows()));
  }
  return all;
}

float Bands::input_scale() const {
  float largest = 0;
  for (const auto& [part, reader] : readers_) largest = std::max(largest, reader.input_scale());
  return largest;
}

void RowPlace::put_dense(const Tensor& rows) const {
  writer.write(layer.codes, rows, (expert * layer.stored_rows + begin) * layer.row_bytes());
}

void RowPlace::keep(const QuantMatrix& band, ThreadPool& threads) const {
  if (band.format == Format::dense) {
    put_dense(band.codes);
  } else if (is_fp4(band.format)) {
    put(band.unpack(threads));
  } else if (is_packed_int(band.format)) {
    keep(band.as_int8(threads), threads);
  } else {
    writer.write_band(layer, expert, begin, band.codes, band.block_scales);
  }
}

double RowPlace::widen(const Tensor& values, ThreadPool& threads) const {
  const Tensor rounded = values.to(layer.code_dtype);
  put_dense(rounded);
  return sum_of_squares(values, rounded.to(DType::f32), threads);
}

}  // namespace halfbyte::jobs
