#include "jobs/convert/plain_matrices.h"

#include <algorithm>

namespace halfbyte::jobs {
namespace {

/// Between two reports of progress.
constexpr int64_t kBandsForEachThread = 16;
/// In f32, a few copies of so many fit a core's L2 cache.
constexpr int64_t kPieceWeights = int64_t{1} << 15;

/// Calls `visit(first row, values)` for pieces of a band.
template <class Visit>
void for_each_piece(const Bands& bands, const QuantMatrix& band, const Visit& visit) {
  const int64_t rows = ceil_div(kPieceWeights, band.cols);
  for (int64_t begin = 0; begin < band.rows; begin += rows)
    visit(begin, bands.values(band, begin, std::min(begin + rows, band.rows)));
}

}  // namespace

PlainMatrices::PlainMatrices(const io::TensorFiles& files, const ConvertPlan& plan, const io::CheckpointWriter& writer,
                             ThreadPool& threads, std::function<void(int64_t)> advance)
    : files_(files), plan_(plan), writer_(writer), threads_(threads), advance_(std::move(advance)) {
  for (const LayerStep& step : plan.layers) {
    if (!step.keeps_codes() && !step.is_solved()) members_[plan.roles.group(step.target.name)].push_back(&step);
  }
}

void PlainMatrices::add(const LayerStep& step, int64_t expert, std::optional<float> input_scale, Distance& distance) {
  waiting_.push_back({Bands(files_, step, expert, calling_thread_), expert, input_scale, &distance});
  waiting_bands_ += waiting_.back().bands.count();
  if (waiting_bands_ >= kBandsForEachThread * threads_.size()) finish();
}

std::vector<std::vector<PlainMatrices::Outcome>> PlainMatrices::for_each_band(const std::vector<Matrix>& matrices,
                                                                              bool counts, const Work& work) {
  std::vector<std::vector<Outcome>> outcomes;
  std::vector<std::pair<size_t, int64_t>> tasks;
  for (const Matrix& matrix : matrices) {
    for (int64_t band = 0; band < matrix.bands.count(); ++band) tasks.emplace_back(outcomes.size(), band);
    outcomes.emplace_back(matrix.bands.count());
  }
  const int64_t at_once = 2 * kBandsForEachThread * threads_.size();
  for (int64_t first = 0; first < std::ssize(tasks); first += at_once) {
    const std::span some = std::span(tasks).subspan(first, std::min(at_once, std::ssize(tasks) - first));
    threads_.run(std::ssize(some), [&](int64_t task, int /*worker*/) {
      const auto [index, band] = some[task];
      outcomes[index][band] = work(matrices[index], band);
    });
    int64_t weights = 0;
    for (const auto& [index, band] : some) {
      const Bands& bands = matrices[index].bands;
      const io::LayerInfo& info = bands.step().target.info;
      weights += (std::min(bands.first_row(band + 1), info.rows) - bands.first_row(band)) * info.cols;
    }
    advance_(counts ? weights : 0);
  }
  return outcomes;
}

PlainMatrices::Group PlainMatrices::group_of(const Matrix& matrix) const {
  return {plan_.roles.group(matrix.bands.step().target.name), matrix.expert};
}

PlainMatrices::Outcome PlainMatrices::survey(const Matrix& matrix, int64_t band) {
  const QuantMatrix rows = matrix.bands.read(band);
  if (matrix.bands.step().recasts_mxfp4()) return {.needed_scale = nvfp4_weight_scale(rows.unpack(calling_thread_))};
  float largest = 0;
  for_each_piece(matrix.bands, rows, [&](int64_t /*begin*/, const Tensor& values) {
    largest = std::max(largest, largest_magnitude(values, calling_thread_));
  });
  return {.needed_scale = nvfp4_weight_scale(largest)};
}

void PlainMatrices::choose_global_scales() {
  const auto needs_scale = [](const Matrix& matrix) {
    return matrix.bands.step().target.info.format == Format::nvfp4 && !matrix.bands.step().keeps_codes();
  };
  std::vector<Matrix> surveyed;
  for (const Matrix& matrix : waiting_) {
    if (!needs_scale(matrix) || !global_scales_.emplace(group_of(matrix), 0.0F).second) continue;
    for (const LayerStep* member : members_.at(group_of(matrix).first)) {
      if (matrix.expert < member->target.matrices())
        surveyed.push_back({Bands(files_, *member, matrix.expert, calling_thread_), matrix.expert});
    }
  }
  const auto outcomes = for_each_band(surveyed, /*counts=*/false, std::bind_front(&PlainMatrices::survey, this));
  for (size_t index = 0; index < surveyed.size(); ++index) {
    float& scale = global_scales_.at(group_of(surveyed[index]));
    for (const Outcome& outcome : outcomes[index]) scale = std::max(scale, outcome.needed_scale);
  }
  for (Matrix& matrix : waiting_) {
    if (needs_scale(matrix)) matrix.global_scale = global_scales_.at(group_of(matrix));
  }
}

PlainMatrices::Outcome PlainMatrices::convert(const Matrix& matrix, int64_t band) {
  const LayerStep& step = matrix.bands.step();
  const Format format = step.target.info.format;
  const QuantMatrix rows = matrix.bands.read(band);
  const auto place_of = [&](int64_t row) {
    return RowPlace{writer_, step.target, matrix.expert, matrix.bands.first_row(band) + row};
  };
  if (step.keeps_codes()) {
    place_of(0).keep(rows, calling_thread_);
    return {.row_scales = rows.global_scales.floats()};
  }
  Outcome outcome;
  std::vector<Fp4Rows> pieces;
  const auto take = [&](const Quantized& piece) {
    pieces.push_back(piece.rows);
    outcome.distance.error += piece.squared_error;
  };
  for_each_piece(matrix.bands, rows, [&](int64_t begin, const Tensor& values) {
    outcome.distance.size += sum_of_squares(values, {}, calling_thread_);
    if (format == Format::dense) {
      outcome.distance.error += place_of(begin).widen(values, calling_thread_);
    } else if (!step.recasts_mxfp4()) {
      take(quantize_rows(values, format, matrix.global_scale, calling_thread_));
    }
  });
  if (step.recasts_mxfp4())
    take(mxfp4_to_nvfp4(rows.unpack(calling_thread_), matrix.global_scale, outcome.rounded_blocks));
  if (format != Format::dense) place_of(0).put(join_rows(pieces));
  return outcome;
}

void PlainMatrices::write_scales(const Matrix& matrix, const std::vector<float>& row_scales) const {
  const LayerStep& step = matrix.bands.step();
  std::vector<float> part_scales;
  size_t first_row = 0;
  for (const int64_t rows : step.target.part_rows) {
    part_scales.push_back(step.keeps_codes() ? row_scales.at(first_row) : matrix.global_scale);
    first_row += static_cast<size_t>(rows);
  }
  writer_.write_scales(step.target, matrix.expert, part_scales,
                       matrix.input_scale ? *matrix.input_scale : matrix.bands.input_scale());
}

void PlainMatrices::finish() {
  choose_global_scales();
  const auto outcomes = for_each_band(waiting_, /*counts=*/true, std::bind_front(&PlainMatrices::convert, this));
  for (size_t index = 0; index < waiting_.size(); ++index) {
    const Matrix& matrix = waiting_[index];
    std::vector<float> row_scales;
    for (const Outcome& outcome : outcomes[index]) {
      *matrix.distance += outcome.distance;
      rounded_blocks_ += outcome.rounded_blocks;
      row_scales.insert(row_scales.end(), outcome.row_scales.begin(), outcome.row_scales.end());
    }
    if (matrix.bands.step().target.info.format != Format::dense) write_scales(matrix, row_scales);
  }
  waiting_.clear();
  waiting_bands_ = 0;
}

}  // namespace halfbyte::jobs
