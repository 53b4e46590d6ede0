#include "jobs/convert/convert.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "core/choice.h"
#include "io/rotations.h"
#include "jobs/convert/calibration/calibrator.h"
#include "jobs/convert/learn_rotation.h"
#include "jobs/convert/plain_matrices.h"
#include "jobs/convert/rotation_moments.h"
#include "kernels/recipes.h"

namespace halfbyte::jobs {
namespace {

constexpr int64_t kCopyBytes = int64_t{8} << 20;
/// Of a calibrated conversion's time, for the progress.
constexpr double kShareOfSolving = 0.93;
constexpr double kShareBeforeScoring = 0.94;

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
        progress_(progress),
        plain_(files_, plan, writer, threads, [this](int64_t work) { advance(work); }) {
    for (const LayerStep& step : plan.layers)
      total_ += step.target.matrices() * step.target.info.rows * step.target.info.cols;
    for (const CopyStep& step : plan.copies) total_ += files_.entry(step.source).bytes;
  }

  /// Returns each layer's entry in the report.
  Json::Array run() {
    Json::Array layers;
    std::vector<Distance> distances(plan_.layers.size());
    for (const LayerStep& step : plan_.layers) {
      Distance& distance = distances[layers.size()];
      Json& entry = layers.emplace_back(Json::Object{{"name", step.target.name},
                                                     {"from", step.source->format_name()},
                                                     {"format", step.target.format_name()},
                                                     {"rows", step.target.info.rows},
                                                     {"cols", step.target.info.cols}});
      if (plan_.output.dialect == io::Dialect::paroquant) entry.set("rotation", origin_of_rotation(step));
      if (step.is_solved()) {
        convert_solved(step, entry, distance);
      } else if (step.gains_rotation()) {
        convert_rotated(step, entry, distance);
      } else {
        convert_plainly(step, distance);
      }
    }
    plain_.finish();
    for (size_t index = 0; index < layers.size(); ++index) {
      layers[index].set("error", distances[index].relative());
      overall_ += distances[index];
    }
    for (const CopyStep& step : plan_.copies) copy_tensor(step);
    for (const auto& [name, tensor] : plan_.new_tensors) writer_.write(name, tensor);
    files_.require_unchanged();
    return layers;
  }

  double relative_error() const { return overall_.relative(); }
  int64_t rounded_blocks() const { return plain_.rounded_blocks(); }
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

  void convert_transposed(const Bands& bands, const RowPlace& place, Distance& distance) {
    const Tensor values = bands.all_values(), turned = Tensor::empty({values.cols(), values.rows()}, DType::f32);
    threads_.run(turned.rows(), [&](int64_t col, int /*worker*/) {
      auto* target = turned.row<float>(col);
      const float* source = values.data<float>() + col;
      for (int64_t row = 0, rows = values.rows(), cols = values.cols(); row < rows; ++row)
        target[row] = source[row * cols];
    });
    distance.size += sum_of_squares(turned, {}, threads_);
    distance.error += place.widen(turned, threads_);
    advance(turned.size());
  }

  void convert_plainly(const LayerStep& step, Distance& distance) {
    for (int64_t expert = 0; expert < step.target.matrices(); ++expert) {
      if (step.target.transposed) {
        convert_transposed(Bands(files_, step, expert, threads_), {writer_, step.target, expert, 0}, distance);
      } else {
        plain_.add(step, expert, new_input_scale(step), distance);
      }
    }
  }

  std::optional<float> new_input_scale(const LayerStep& step) const {
    if (!step.gains_input_scale()) return {};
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
    for (int64_t band = 0; band < bands.count(); ++band) {
      const Tensor values = bands.values(bands.read(band));
      const int64_t begin = bands.first_row(band);
      put_measured(slice_rows(solved.rows, begin, begin + values.rows()), values, rotator ? &*rotator : nullptr,
                   {writer_, target, 0, begin}, distance);
    }
    writer_.write_scales(target, 0, {solved.rows.global_scales.data<float>()[0]},
                         new_input_scale(step).value_or(bands.input_scale()));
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
    for (int64_t band = 0; band < bands.count(); ++band) {
      const Tensor values = bands.values(bands.read(band));
      const Tensor turned = values.clone();
      rotator.rotate(turned, threads_);
      if (!std::isfinite(largest_magnitude(turned, threads_)))
        files_.refuse(step.source->codes, " passes the range of f32 under its rotation's channel scales");
      put_measured(quantize_rows(turned, Format::mxfp4, 1, threads_).rows, values, &rotator,
                   {writer_, target, 0, bands.first_row(band)}, distance);
    }
  }

  // Channel scales do not keep lengths, so the error is measured back in the basis of the source's `values`.
  void put_measured(const Fp4Rows& rows, const Tensor& values, const WeightRotator* rotator, const RowPlace& place,
                    Distance& distance) {
    place.put(rows);
    const Tensor restored = QuantMatrix::pack(rows, threads_).dequantize(threads_);
    if (rotator != nullptr) rotator->unrotate(restored, threads_);
    distance.size += sum_of_squares(values, {}, threads_);
    distance.error += sum_of_squares(values, restored, threads_);
    advance(values.size());
  }

  const io::TensorFiles& files_;
  const ConvertPlan& plan_;
  const Learning& learning_;
  const io::CheckpointWriter& writer_;
  ThreadPool& threads_;
  const Progress& progress_;
  PlainMatrices plain_;
  Distance overall_;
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
