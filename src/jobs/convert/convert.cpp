#include "jobs/convert/convert.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "core/choice.h"
#include "formats/quantize.h"
#include "formats/rotate_pairs.h"
#include "io/layer_reader.h"
#include "io/rotations.h"
#include "jobs/convert/calibration/calibrator.h"
#include "jobs/convert/learn_rotation.h"
#include "jobs/convert/plan.h"
#include "jobs/convert/rotation_moments.h"
#include "kernels/recipes.h"

namespace halfbyte::jobs {
namespace {

constexpr int64_t kBandWeights = int64_t{2} << 20;
constexpr int64_t kCopyBytes = int64_t{8} << 20;
/// Of a calibrated conversion's time, for the progress.
constexpr double kShareOfSolving = 0.93;
constexpr double kShareBeforeScoring = 0.94;

/// Sums of squares, of the change to the weights and of the weights.
struct Distance {
  double error = 0;
  double size = 0;

  double relative() const { return error == 0 ? 0 : std::sqrt(error / size); }
};

// The sum of the squares of `a`, or of its difference from `b` if that is given.
double sum_of_squares(const Tensor& a, const Tensor& b, ThreadPool& threads) {
  std::vector<double> sums(static_cast<size_t>(a.rows()));
  threads.run(a.rows(), [&](int64_t row, int /*worker*/) {
    const float* first = a.row<float>(row);
    const float* end = first + a.cols();
    const auto square = [](double value) { return value * value; };
    const auto squared_gap = [&](double x, double y) { return square(x - y); };
    sums[static_cast<size_t>(row)] =
        b ? std::transform_reduce(first, end, b.row<float>(row), 0.0, std::plus<>(), squared_gap)
          : std::transform_reduce(first, end, 0.0, std::plus<>(), square);
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

/// One matrix of a step's source, in bands of the target's rows.
class Bands {
 public:
  Bands(const io::TensorFiles& files, const LayerStep& step, int64_t expert, ThreadPool& threads)
      : files_(files), step_(step), threads_(threads) {
    for (const io::StoredLayer* part : step.source->parts()) readers_.try_emplace(part, files, *part, expert, threads);
    if (const PairRotation rotation = reader().rotation(); rotation && step.changes_basis) folded_.emplace(rotation);
  }

  /// The parts of a joined layer share one input, so the largest of their scales is the one that clips none.
  float input_scale() const {
    float largest = 0;
    for (const auto& [part, reader] : readers_) largest = std::max(largest, reader.input_scale());
    return largest;
  }

  /// Calls `visit(begin, band)`.
  template <class Visit>
  void for_each(const Visit& visit) const {
    const io::LayerInfo& info = step_.source->info;
    const int64_t rows = round_up(ceil_div(kBandWeights, info.cols), io::CheckpointWriter::kBandRows);
    for (int64_t begin = 0; begin < info.rows; begin += rows)
      visit(begin, read(begin, std::min(begin + rows, info.rows)));
  }

  /// The weights that the target is to hold, before any rotation of its own.
  Tensor values(const QuantMatrix& band) const {
    Tensor weights = band.dequantize(threads_).slice_cols(0, step_.source->info.cols);
    if (folded_) folded_->unrotate(weights, threads_);
    const Tensor factors = step_.folds_pre_quant_scale ? reader().pre_quant_scale() : Tensor();
    threads_.run(weights.rows(), [&](int64_t row, int /*worker*/) {
      auto* first = weights.row<float>(row);
      if (factors) std::transform(first, first + weights.cols(), factors.data<float>(), first, std::multiplies<>());
      if (io::first_not_finite(first, DType::f32, weights.cols()) >= 0)
        files_.refuse(step_.source->codes, " holds NaN or infinity");
    });
    return weights;
  }

  Tensor all_values() const {
    Tensor all = Tensor::empty({step_.source->info.rows, step_.source->info.cols}, DType::f32);
    for_each(
        [&](int64_t begin, const QuantMatrix& band) { copy(values(band), all.slice_rows(begin, begin + band.rows)); });
    return all;
  }

 private:
  const io::LayerReader& reader() const { return readers_.at(step_.source->stored); }

  QuantMatrix read(int64_t begin, int64_t end) const {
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

  const io::TensorFiles& files_;
  const LayerStep& step_;
  ThreadPool& threads_;
  std::map<const io::StoredLayer*, io::LayerReader> readers_;
  std::optional<WeightRotator> folded_;
};

/// How rotations are learned, where none are borrowed; and what calibration has solved, if it ran.
struct Learning {
  RotationMoments calibration;
  int64_t steps;
  const Journal* journal = nullptr;
};

/// A step's layer from those of its stored parts, which read one input and share a global scale.
SolvedLayer solved_layer(const Journal& journal, const LayerStep& step) {
  SolvedLayer solved = journal.layer(step.source->stored->name);
  HB_ASSERT(static_cast<bool>(solved.rows.codes));
  if (step.source->pieces.empty()) return solved;
  std::map<const io::StoredLayer*, Fp4Rows> parts;
  for (const io::StoredLayer* part : step.source->parts()) parts[part] = journal.layer(part->name).rows;
  std::vector<Fp4Rows> pieces;
  for (const io::RowPiece& piece : step.source->pieces)
    pieces.push_back(slice_rows(parts.at(piece.layer), piece.begin, piece.end));
  solved.rows = join_rows(pieces);
  return solved;
}

class Converter {
 public:
  Converter(const io::Checkpoint& source, const ConvertPlan& plan, const io::CheckpointWriter& writer,
            const Learning& learning, ThreadPool& threads, const Progress& progress)
      : files_(source.files()),
        plan_(plan),
        learning_(learning),
        writer_(writer),
        threads_(threads),
        progress_(progress) {
    for (const LayerStep& step : plan.layers) {
      total_ += step.target.matrices() * step.target.info.rows * step.target.info.cols;
      if (!step.keeps_codes() && !step.is_solved()) groups_[plan_.roles.group(step.target.name)].push_back(&step);
    }
    for (const CopyStep& step : plan.copies) total_ += files_.entry(step.source).bytes;
  }

  /// Returns each layer's entry in the report.
  Json::Array run() {
    Json::Array layers;
    for (const LayerStep& step : plan_.layers) {
      Json entry = Json::Object{{"name", step.target.name},
                                {"from", step.source->format_name()},
                                {"format", step.target.format_name()},
                                {"rows", step.target.info.rows},
                                {"cols", step.target.info.cols}};
      if (plan_.output.dialect == io::Dialect::paroquant) entry.set("rotation", origin_of_rotation(step));
      Distance distance;
      if (step.is_solved()) {
        convert_solved(step, entry, distance);
      } else if (step.gains_rotation()) {
        convert_rotated(step, entry, distance);
      } else {
        for (int64_t expert = 0; expert < step.target.matrices(); ++expert) convert_matrix(step, expert, distance);
      }
      entry.set("error", distance.relative());
      layers.push_back(std::move(entry));
      overall_ = {overall_.error + distance.error, overall_.size + distance.size};
    }
    for (const CopyStep& step : plan_.copies) copy_tensor(step);
    for (const auto& [name, tensor] : plan_.new_tensors) writer_.write(name, tensor);
    files_.require_unchanged();
    return layers;
  }

  double relative_error() const { return overall_.relative(); }
  int64_t rounded_blocks() const { return rounded_blocks_; }
  /// Layers whose rotation was learned without knowing their inputs.
  const std::vector<std::string>& uncalibrated() const { return uncalibrated_; }

 private:
  /// Where a band goes.
  struct Place {
    const io::StoredLayer& layer;
    int64_t expert;
    int64_t begin;
  };

  void advance(int64_t work) {
    done_ += work;
    if (progress_) progress_(done_, total_);
  }

  void copy_tensor(const CopyStep& step) {
    const int64_t bytes = files_.entry(step.source).bytes;
    for (int64_t begin = 0; begin < bytes; begin += kCopyBytes) {
      const Tensor chunk = files_.bytes(step.source, begin, std::min(kCopyBytes, bytes - begin));
      writer_.write(step.target, chunk, begin);
      advance(chunk.size());
    }
  }

  // Runtimes that join q, k and v apply one global scale to all three, so it is the largest that any of them needs.
  float shared_global_scale(const LayerStep& step, int64_t expert) {
    const std::string group = plan_.roles.group(step.target.name);
    const auto [known, is_new] = global_scales_.emplace(std::pair(group, expert), 0.0F);
    float& scale = known->second;
    for (const LayerStep* member : groups_.at(group)) {
      if (!is_new || expert >= member->target.matrices()) continue;
      const Bands bands(files_, *member, expert, threads_);
      bands.for_each([&](int64_t /*begin*/, const QuantMatrix& band) {
        scale = std::max(scale, member->recasts_mxfp4()
                                    ? nvfp4_weight_scale(band.unpack(threads_))
                                    : nvfp4_weight_scale(largest_magnitude(bands.values(band), threads_)));
        advance(0);
      });
    }
    return scale;
  }

  void convert_transposed(const Bands& bands, const Place& place, Distance& distance) {
    const Tensor values = bands.all_values(), turned = Tensor::empty({values.cols(), values.rows()}, DType::f32);
    threads_.run(turned.rows(), [&](int64_t col, int /*worker*/) {
      auto* target = turned.row<float>(col);
      const float* source = values.data<float>() + col;
      for (int64_t row = 0, rows = values.rows(), cols = values.cols(); row < rows; ++row)
        target[row] = source[row * cols];
    });
    distance.size += sum_of_squares(turned, {}, threads_);
    distance.error += widen(turned, place);
    advance(turned.size());
  }

  void convert_matrix(const LayerStep& step, int64_t expert, Distance& distance) {
    const Bands bands(files_, step, expert, threads_);
    const io::StoredLayer& target = step.target;
    if (target.transposed) return convert_transposed(bands, {target, expert, 0}, distance);
    const bool needs_scale = target.info.format == Format::nvfp4 && !step.keeps_codes();
    const float global_scale = needs_scale ? shared_global_scale(step, expert) : 1;
    std::vector<float> row_scales;
    bands.for_each([&](int64_t begin, const QuantMatrix& band) {
      const Place place{target, expert, begin};
      if (step.keeps_codes()) {
        keep(band, place);
        std::ranges::copy(band.global_scales.floats(), std::back_inserter(row_scales));
      } else {
        const Tensor values = bands.values(band);
        distance.size += sum_of_squares(values, {}, threads_);
        distance.error += target.info.format == Format::dense ? widen(values, place)
                          : step.recasts_mxfp4()
                              ? put(mxfp4_to_nvfp4(band.unpack(threads_), global_scale, rounded_blocks_), place)
                              : put(quantize_rows(values, target.info.format, global_scale, threads_), place);
      }
      advance(band.rows * target.info.cols);
    });
    if (target.info.format == Format::dense) return;
    std::vector<float> part_scales;
    size_t first_row = 0;
    for (const int64_t rows : target.part_rows) {
      part_scales.push_back(step.keeps_codes() ? row_scales.at(first_row) : global_scale);
      first_row += static_cast<size_t>(rows);
    }
    writer_.write_scales(target, expert, part_scales, input_scale(step, bands));
  }

  float input_scale(const LayerStep& step, const Bands& bands) const {
    if (!step.gains_input_scale()) return bands.input_scale();
    return nvfp4_global_scale(learning_.journal->summary(step.source->stored->name).largest_input);
  }

  void convert_solved(const LayerStep& step, Json& entry, Distance& distance) {
    const io::StoredLayer& target = step.target;
    const SolvedLayer solved = solved_layer(*learning_.journal, step);
    std::optional<WeightRotator> rotator;
    if (solved.rotation) {
      io::write_rotation(writer_, target.name, solved.rotation);
      rotator.emplace(solved.rotation);
      if (!plan_.borrowed) report_rotation(solved.error_before, solved.error_after, entry);
    }
    const Bands bands(files_, step, 0, threads_);
    bands.for_each([&](int64_t begin, const QuantMatrix& band) {
      put_measured(slice_rows(solved.rows, begin, begin + band.rows), bands.values(band), rotator ? &*rotator : nullptr,
                   {target, 0, begin}, distance);
    });
    writer_.write_scales(target, 0, {solved.rows.global_scales.data<float>()[0]}, input_scale(step, bands));
  }

  static void report_rotation(double error_before, double error_after, Json& entry) {
    entry.set("output_error", Json::Object{{"before", error_before}, {"after", error_after}});
  }

  const char* origin_of_rotation(const LayerStep& step) const {
    if (!step.gains_rotation()) return step.target.info.rotation_rounds > 0 ? "kept" : "none";
    return plan_.borrowed ? "borrowed" : "learned";
  }

  PairRotation learn(const std::string& layer, const Tensor& weights, Json& entry) {
    Tensor moments = learning_.calibration.moments(plan_.roles.group(layer));
    if (moments.rows() * kRotationGroup != weights.cols()) moments = {};  // another layer ran under that name
    if (!moments) uncalibrated_.push_back(layer);
    const LearnedRotation learned =
        learn_rotation(weights, moments, learning_.steps, Random(0).fork(layer), threads_, [&] { advance(0); });
    report_rotation(learned.error_before, learned.error_after, entry);
    return learned.rotation;
  }

  void convert_rotated(const LayerStep& step, Json& entry, Distance& distance) {
    const io::StoredLayer& target = step.target;
    const Bands bands(files_, step, 0, threads_);
    const PairRotation rotation = plan_.borrowed ? plan_.borrowed->read(target.name, target.info.cols)
                                                 : learn(target.name, bands.all_values(), entry);
    io::write_rotation(writer_, target.name, rotation);
    const WeightRotator rotator(rotation);
    bands.for_each([&](int64_t begin, const QuantMatrix& band) {
      const Tensor values = bands.values(band);
      const Tensor turned = values.clone();
      rotator.rotate(turned, threads_);
      if (!std::isfinite(largest_magnitude(turned, threads_)))
        files_.refuse(step.source->codes, " passes the range of f32 under its rotation's channel scales");
      put_measured(quantize_rows(turned, Format::mxfp4, 1, threads_).rows, values, &rotator, {target, 0, begin},
                   distance);
    });
  }

  // Channel scales do not keep lengths, so the error is measured back in the basis of the source's `values`.
  void put_measured(const Fp4Rows& rows, const Tensor& values, const WeightRotator* rotator, const Place& place,
                    Distance& distance) {
    put({rows}, place);
    const Tensor restored = QuantMatrix::pack(rows, threads_).dequantize(threads_);
    if (rotator != nullptr) rotator->unrotate(restored, threads_);
    distance.size += sum_of_squares(values, {}, threads_);
    distance.error += sum_of_squares(values, restored, threads_);
    advance(values.size());
  }

  void put_dense(const Tensor& rows, const Place& place) const {
    const io::StoredLayer& layer = place.layer;
    writer_.write(layer.codes, rows, (place.expert * layer.stored_rows + place.begin) * layer.row_bytes());
  }

  void keep(const QuantMatrix& band, const Place& place) const {
    if (band.format == Format::dense) {
      put_dense(band.codes, place);
    } else if (is_fp4(band.format)) {
      put({band.unpack(threads_)}, place);
    } else if (is_packed_int(band.format)) {
      keep(band.as_int8(threads_), place);
    } else {
      writer_.write_band(place.layer, place.expert, place.begin, band.codes, band.block_scales);
    }
  }

  // This and `widen` return the squared error.
  double put(const Quantized& band, const Place& place) const {
    writer_.write_band(place.layer, place.expert, place.begin, band.rows.codes, band.rows.block_scales);
    return band.squared_error;
  }

  double widen(const Tensor& values, const Place& place) const {
    const Tensor rounded = values.to(place.layer.code_dtype);
    put_dense(rounded, place);
    return sum_of_squares(values, rounded.to(DType::f32), threads_);
  }

  const io::TensorFiles& files_;
  const ConvertPlan& plan_;
  const Learning& learning_;
  const io::CheckpointWriter& writer_;
  ThreadPool& threads_;
  const Progress& progress_;
  std::map<std::string, std::vector<const LayerStep*>> groups_;
  std::map<std::pair<std::string, int64_t>, float> global_scales_;
  Distance overall_;
  int64_t rounded_blocks_ = 0;
  std::vector<std::string> uncalibrated_;
  int64_t done_ = 0;
  int64_t total_ = 0;
};

}  // namespace

std::string_view name_of(Target target) {
  return target.rotated ? "paro-mxfp4" : target.format == Format::dense ? "bf16" : name_of(target.format);
}

Target parse_target(std::string_view text) { return parse_choice("format", text, kTargets); }

Json convert(const io::Checkpoint& source, const std::string& output, const ConvertOptions& options,
             const Progress& progress) {
  ThreadPool threads(options.threads);
  const ConvertPlan plan = plan_conversion(source, output, options, threads);
  io::CheckpointWriter writer(output, plan.output);
  for (const std::string& name : plan.side_files) writer.copy_file(cat(source.folder(), "/", name), name);
  Learning learning{{}, options.steps.value_or(kUsualRotationSteps)};
  if (options.learns_on_text_alone() && std::ranges::any_of(plan.layers, &LayerStep::gains_rotation))
    learning.calibration = RotationMoments(source, options.calibration, options.threads, progress);
  std::optional<Calibrator> calibrator;
  if (options.calibrates()) {
    calibrator.emplace(source, plan, output, options).solve(part_of(progress, 0, kShareOfSolving));
    learning.journal = &calibrator->journal();
  }
  const Progress writing = calibrator ? part_of(progress, kShareOfSolving, kShareBeforeScoring) : progress;
  Converter converter(source, plan, writer, learning, threads, writing);
  Json::Array layers = converter.run();
  writer.publish_if_readable();

  Json::Array notes(plan.notes.begin(), plan.notes.end());
  if (converter.rounded_blocks() > 0) {
    notes.emplace_back(
        cat(converter.rounded_blocks(), " MXFP4 block(s) lay below the range of NVFP4's scales and were rounded"));
  }
  if (const std::vector<std::string>& blind = converter.uncalibrated(); !blind.empty()) {
    notes.emplace_back(cat(blind.size(), " rotation(s) were learned on the weights' own error, such as that of ",
                           blind[0],
                           calibrator || options.learns_on_text_alone()
                               ? ", whose input the calibration does not see"
                               : "; with --calibration TEXT they would follow the layers' real inputs"));
  }
  const Json calibration = calibrator ? calibrator->finish(part_of(progress, kShareBeforeScoring, 1)) : Json();
  if (calibrator) notes.insert(notes.end(), calibrator->notes().begin(), calibrator->notes().end());
  Json report = Json::Object{{"output", output},
                             {"dialect", name_of(plan.output.dialect)},
                             {"source_dialect", name_of(source.dialect())},
                             {"bytes", writer.bytes()},
                             {"source_bytes", source.files().file_bytes()},
                             {"error", converter.relative_error()},
                             {"notes", notes},
                             {"layers", std::move(layers)}};
  if (calibrator) report.set("calibration", calibration);
  return report;
}

}  // namespace halfbyte::jobs
