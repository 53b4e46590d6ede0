#include "jobs/convert/calibration/calibrator.h"

#include <algorithm>
#include <filesystem>

#include "core/arena.h"
#include "core/error.h"
#include "core/out_of_memory.h"
#include "core/transfer.h"
#include "io/tensor_files.h"
#include "jobs/convert/calibration/block_pass.h"
#include "jobs/convert/learn_rotation.h"
#include "runtime/measure.h"
#include "runtime/options.h"

namespace halfbyte::jobs {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kRowsPerInput = 4;
constexpr int64_t kFewestUsualRows = 20480;
constexpr int64_t kMostUsualRows = 65536;
constexpr int64_t kMostRows = int64_t{1} << 20;
/// The streams are saved after a block only if that keeps saving below this share of the time.
constexpr double kShareOfSaving = 0.05;
/// Of the time on a CPU, for the progress.
constexpr double kShareOfDrawing = 0.2;
constexpr int64_t kFingerprintBytes = 4096;

std::string without_closing_slash(const std::string& output) {
  const fs::path path = fs::absolute(output).lexically_normal();
  return path.has_filename() ? path : path.parent_path();
}

int64_t rows_for(const ConvertPlan& plan, int64_t asked) {
  require(asked >= 0 && asked <= kMostRows, "calibration takes at most ", kMostRows, " tokens, not ", asked);
  int64_t widest = 0;
  for (const LayerStep& step : plan.layers) widest = std::max(widest, step.is_calibrated ? step.target.info.cols : 0);
  return asked > 0 ? asked : std::clamp(kRowsPerInput * widest, kFewestUsualRows, kMostUsualRows);
}

/// Of pieces of every tensor. Another model can have the same size and time, as in a package store or an image.
std::string fingerprint(const io::SafetensorsFile& file) {
  std::string pieces;
  for (const io::TensorEntry& entry : file.entries()) {
    const int64_t count = std::min(entry.bytes, kFingerprintBytes);
    if (count == 0) continue;
    for (const int64_t begin : {int64_t{0}, (entry.bytes - count) / 2}) {
      const Tensor piece = file.bytes(entry, begin, count);
      pieces.insert(pieces.end(), piece.data<uint8_t>(), piece.data<uint8_t>() + count);
    }
    pieces = cat(std::hash<std::string>{}(pieces + entry.name));
  }
  return pieces;
}

Json describe_file(const io::SafetensorsFile& file) {
  const std::string& path = file.path();
  std::error_code problem;
  return Json::Array{fs::weakly_canonical(path, problem).string(), static_cast<int64_t>(fs::file_size(path, problem)),
                     static_cast<int64_t>(fs::last_write_time(path, problem).time_since_epoch().count()),
                     fingerprint(file)};
}

Json describe_files(const io::TensorFiles& files) {
  Json::Array all;
  for (const io::SafetensorsFile& shard : files.shards()) all.push_back(describe_file(shard));
  return all;
}

Json describe_ids(const std::vector<int32_t>& ids) { return Json(Json::Array(ids.begin(), ids.end())).dump(); }

}  // namespace

Calibrator::Calibrator(const io::Checkpoint& source, const ConvertPlan& plan, const std::string& output,
                       const ConvertOptions& options)
    : output_(without_closing_slash(output)),
      request_{source, output_, options},
      plan_(plan),
      wanted_rows_(rows_for(plan, options.calibration.tokens)),
      subject_(models::family_of(source).kind == models::Family::Kind::language ? open_language_subject(request_)
                                                                                : open_h3_subject(request_)),
      journal_(output_, describe_run(options)) {
  if (journal_.has_dropped_other_run())
    notes_.push_back(cat("calibration began anew, since ", journal_.folder(), " was of other inputs or options"));
}

Json Calibrator::describe_run(const ConvertOptions& options) {
  const Context& ctx = subject_->ctx();
  const CalibrationText& text = options.calibration;
  Json::Array openers;
  for (const std::vector<int32_t>& opener : text.openers) openers.push_back(describe_ids(opener));
  std::string formats;
  for (const LayerStep& step : plan_.layers)
    formats += !step.is_solved() ? '-' : step.gains_rotation() ? 'r' : step.target.format_name()[0];
  return Json::Object{{"versions", runtime::versions(ctx)},
                      {"device", ctx.device().is_gpu() ? ctx.gpu().name : "cpu"},
                      {"model", describe_files(request_.source.files())},
                      {"config", request_.source.config().dump()},
                      {"qkv_order", options.qkv_order.value_or("")},
                      {"formats", formats},
                      {"head", options.quantize_head},
                      {"embedding", options.quantize_embedding},
                      {"rotations", plan_.borrowed ? describe_files(plan_.borrowed->files()) : Json()},
                      {"steps", options.steps.value_or(kUsualRotationSteps)},
                      {"tokens", wanted_rows_},
                      {"prompt", text.prompt.empty() ? Json() : describe_file(io::SafetensorsFile(text.prompt))},
                      {"opening_id", text.opening_id.value_or(-1)},
                      {"openers", openers},
                      {"text", describe_ids(text.ids)}};
}

void Calibrator::drop_damaged_work() {
  try {
    journal_.read("samples");
    if (const NamedTensors saved = journal_.read("streams"); !saved.empty())
      journal_.require_blocks(saved.at("blocks").data<int32_t>()[0]);
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error&) {
    journal_.clear();
    notes_.push_back(cat("calibration began anew, since files in ", journal_.folder(), " were missing or damaged"));
  }
}

void Calibrator::solve(const Progress& progress) try {
  drop_damaged_work();
  NamedTensors drawn = journal_.read("samples");
  if (drawn.empty()) {
    drawn = subject_->draw(wanted_rows_, part_of(progress, 0, kShareOfDrawing), notes_);
    journal_.write("samples", drawn);
  }
  solve_blocks(drawn, part_of(progress, kShareOfDrawing, 1));
  journal_.open_blocks(subject_->blocks());
  note_rare_layers();
} catch (const OutOfMemory& shortage) {
  shortage.advise("Calibration holds one block and its activations for all tokens; a lower --max-tokens needs less");
}

void Calibrator::solve_blocks(const NamedTensors& drawn, const Progress& progress) {
  Context& ctx = subject_->ctx();
  Streams streams{subject_->adopt(drawn), {}};
  streams.quantised = streams.source;
  const auto for_each_stream = [&](const auto& visit) {
    for (size_t sample = 0; sample < streams.source.size(); ++sample) {
      visit(cat("source.", sample), streams.source[sample]);
      visit(cat("quantised.", sample), streams.quantised[sample]);
    }
  };
  if (const NamedTensors saved = journal_.read("streams"); !saved.empty()) {
    resumed_blocks_ = saved.at("blocks").data<int32_t>()[0];
    for_each_stream([&](const std::string& name, Tensor& rows) { rows = upload(ctx, saved.at(name)); });
  }
  for (int64_t sample = 0; sample < std::ssize(streams.source); ++sample)
    rows_ += std::ssize(subject_->row_weights(sample, false));

  const int64_t blocks = subject_->blocks();
  int64_t index = resumed_blocks_;
  const std::function<void()> poll = [&] { progress(index, blocks); };
  LayerSolver solver(ctx, request_.source, plan_,
                     {subject_->damping(), request_.options.steps.value_or(kUsualRotationSteps), poll});
  runtime::Stopwatch since_saving;
  for (double saving_seconds = 0; index < blocks; ++index) {
    poll();
    subject_->load_block(index);
    pass_block(*subject_, solver, streams, poll);
    request_.source.files().require_unchanged();
    journal_.write_block(index, solver.take_results());
    if (saving_seconds > kShareOfSaving * since_saving.seconds()) continue;
    const runtime::Stopwatch saving;
    NamedTensors saved{{"blocks", Tensor::from(std::vector{static_cast<int32_t>(index + 1)})}};
    for_each_stream([&](const std::string& name, const Tensor& rows) { saved[name] = rows; });
    journal_.write("streams", saved);
    saving_seconds = saving.seconds();
    since_saving = {};
  }
}

void Calibrator::note_rare_layers() {
  std::vector<std::string> rare;
  for (const LayerStep& step : plan_.layers) {
    if (step.is_solved() &&
        journal_.summary(step.source->stored->name).input_rows < std::min(rows_, step.target.info.cols))
      rare.push_back(step.target.name);
  }
  if (rare.empty()) return;
  notes_.push_back(cat(rare.size(),
                       " layer(s) of rarely chosen experts saw fewer tokens than they have inputs, and stay ",
                       "closer to plain rounding, such as ", rare[0], "; --max-tokens gives them more"));
}

std::vector<double> Calibrator::score(const Progress& progress) {
  const PlainCopy plain(request_, request_.options.format, part_of(progress, 0, 0.2));
  std::string path = output_;
  if (plan_.output.single_file && !plan_.output.config.is_null()) {
    // Such a file runs only beside its config.
    path = plain.folder();
    std::error_code problem;
    fs::create_symlink(output_, path + "/model.safetensors", problem);
    require(!problem, "cannot link to ", output_, ": ", problem.message());
    io::write_text_file(path + "/config.json", plan_.output.config.dump());
  }
  subject_->ctx().arena().trim();
  return subject_->score({io::Checkpoint(path), plain.checkpoint()}, part_of(progress, 0.2, 1));
}

Json Calibrator::finish(const Progress& progress) {
  Json report = Json::Object{
      {"tokens", rows_}, {"resumed_blocks", resumed_blocks_}, {"run", runtime::describe_run(subject_->ctx(), {})}};
  subject_->describe(report);
  // The output is whole by now, so nothing that fails here makes the conversion a failure.
  try {
    journal_.remove();
    const std::vector<double> scores = score(progress);
    report.set(subject_->measure(), scores[0]);
    report.set(cat("plain_", subject_->measure()), scores[1]);
    if (scores[0] > scores[1])
      notes_.emplace_back("calibration did worse than plain rounding; use more --max-tokens, or convert without it");
  } catch (const Error& error) {
    notes_.push_back(cat("the output is complete, but could not be scored: ", error.what()));
  }
  return report;
}

}  // namespace halfbyte::jobs
