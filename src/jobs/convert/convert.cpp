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
#include "jobs/convert/learn_rotation.h"
#include "jobs/convert/plan.h"

namespace halfbyte::jobs {
namespace {

constexpr int64_t kBandWeights = int64_t{2} << 20;
constexpr int64_t kCopyBytes = int64_t{8} << 20;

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

bool recasts_mxfp4(const LayerStep& step) {
  return step.source->info.format == Format::mxfp4 && step.target.info.format == Format::nvfp4 && step.keeps_basis();
}

/// How rotations are learned, where none are borrowed.
struct Learning {
  Calibration calibration;
  int64_t steps;
};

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
      if (!step.keeps_codes()) groups_[plan_.roles.group(step.target.name)].push_back(&step);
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
      if (step.gains_rotation()) {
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
        scale = std::max(scale, recasts_mxfp4(*member)
                                    ? nvfp4_global_scale(band.unpack(threads_))
                                    : nvfp4_global_scale(largest_magnitude(bands.values(band), threads_)));
        advance(0);
      });
    }
    return scale;
  }

  void convert_matrix(const LayerStep& step, int64_t expert, Distance& distance) {
    const Bands bands(files_, step, expert, threads_);
    const io::StoredLayer& target = step.target;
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
                          : recasts_mxfp4(step)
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
    writer_.write_scales(target, expert, part_scales, bands.input_scale());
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
    entry.set("output_error", Json::Object{{"before", learned.error_before}, {"after", learned.error_after}});
    return learned.rotation;
  }

  // Channel scales do not keep lengths, so the error is measured back in the source's basis.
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
      const Quantized codes = quantize_rows(turned, Format::mxfp4, 1, threads_);
      put(codes, {target, 0, begin});
      const Tensor restored = QuantMatrix::pack(codes.rows, threads_).dequantize(threads_);
      rotator.unrotate(restored, threads_);
      distance.size += sum_of_squares(values, {}, threads_);
      distance.error += sum_of_squares(values, restored, threads_);
      advance(band.rows * target.info.cols);
    });
  }

  /// Where a band goes.
  struct Place {
    const io::StoredLayer& layer;
    int64_t expert;
    int64_t begin;
  };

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
  if (!options.calibration.ids.empty() && std::ranges::any_of(plan.layers, &LayerStep::gains_rotation))
    learning.calibration = Calibration(source, options.calibration, options.threads, progress);
  Converter converter(source, plan, writer, learning, threads, progress);
  Json::Array layers = converter.run();
  writer.publish_if_readable();

  Json::Array notes(plan.notes.begin(), plan.notes.end());
  if (converter.rounded_blocks() > 0) {
    notes.emplace_back(
        cat(converter.rounded_blocks(), " MXFP4 block(s) lay below the range of NVFP4's scales and were rounded"));
  }
  if (const std::vector<std::string>& blind = converter.uncalibrated(); !blind.empty()) {
    notes.emplace_back(
        cat(blind.size(), " rotation(s) were learned on the weights' own error, such as that of ", blind[0],
            options.calibration.ids.empty() ? "; with --calibration TEXT they would follow the layers' real inputs"
                                            : ", whose input the calibration does not see"));
  }
  return Json::Object{{"output", output},
                      {"dialect", name_of(plan.output.dialect)},
                      {"source_dialect", name_of(source.dialect())},
                      {"bytes", writer.bytes()},
                      {"source_bytes", source.files().file_bytes()},
                      {"error", converter.relative_error()},
                      {"notes", notes},
                      {"layers", std::move(layers)}};
}

}  // namespace halfbyte::jobs
