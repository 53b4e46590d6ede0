#include <algorithm>
#include <charconv>
#include <set>

#include "core/choice.h"
#include "core/error.h"
#include "jobs/h3/sample/resident_denoiser.h"
#include "models/deepseek_v4/family.h"
#include "models/family.h"
#include "models/qwen/config.h"
#include "runtime/options.h"
#include "verify/blocks.h"
#include "verify/diff.h"
#include "verify/diff_deepseek.h"
#include "verify/patterns.h"
#include "verify/replay.h"

namespace halfbyte::jobs {
namespace {

using namespace compare;

/// The numbers N of the stages that are named `stem` + "N.*".
std::set<int64_t> captured_blocks(const io::TraceSource& captures, const std::string& stem) {
  std::set<int64_t> blocks;
  for (const io::TraceStage& stage : captures.stages()) {
    int64_t index = -1;
    if (stage.name.starts_with(stem))
      std::from_chars(stage.name.data() + stem.size(), stage.name.data() + stage.name.size(), index);
    if (index >= 0) blocks.insert(index);
  }
  return blocks;
}

Arithmetic captured_arithmetic(const io::TraceSource& captures, const std::string& stem, const Choices& choices,
                               const CaptureOptions& options) {
  Arithmetic run{declared_numbers(captures)};
  for (const io::TraceStage& stage : captures.stages()) {
    if (stage.name.starts_with(stem) && !is_eight_bit_float(stage.dtype))
      run.numbers.dtype = coarser(run.numbers.dtype, rounded_type(captures, stage));
  }
  if (options.rounding) {
    run.rounding = parse_choice("rounding", *options.rounding, {Rounding::comfy, Rounding::diffusers});
    require(choices.dtype.empty() || choices.dtype == "bf16",
            "--rounding repeats a bf16 run, so --dtype cannot be f32");
    run.numbers.dtype = DType::bf16;
  }
  run.numbers = chosen_numbers(choices, run.numbers);
  // A run that does not describe itself is most likely ComfyUI's.
  run.rounds_global_scale =
      run.numbers.dtype == DType::bf16 && (run.rounding == Rounding::comfy || !captures.metadata().contains("run"));
  run.may_move_ties = true;
  return run;
}

/// A family's blocks, on inputs from the captures.
class Blocks {
 public:
  Blocks(Context& ctx, const io::TraceSource& captures, const io::Checkpoint& checkpoint, const Choices& choices)
      : ctx_(ctx), captures_(captures), checkpoint_(checkpoint) {
    if (models::family_of(checkpoint).kind != models::Family::Kind::video) return;
    h3_.emplace(ctx, checkpoint, parse_given(choices.qkv_order, io::parse_qkv_order));
    for (const char* name : {"position_ids", "timesteps"})
      require(captures.has(name), captures.path(), " has no ", name, ", which input.pt must hold");
    require(captures.has("segments") || captures.has("adaln_rows"), captures.path(),
            " has no segments, which input.pt must hold");
  }

  bool is_h3() const { return h3_.has_value(); }
  std::string stem() const { return is_h3() ? "blocks." : "layers."; }

  /// The stage that block `index` reads. A capture of one H3 block has it as "hidden", whichever block that is.
  std::string input_of(int64_t index, bool is_alone) const {
    const std::string previous = cat(stem(), index - 1, ".out");
    if (captures_.has(previous) || (index > 0 && !(is_h3() && is_alone))) return previous;
    return is_h3() ? "hidden" : "embedded";
  }

  Graph graph(int64_t index, const std::string& input, Rounding rounding) const {
    const io::TraceStage& stage = captures_.stage(input);
    const int64_t width = h3_ ? h3_->config().hidden : models::qwen::Config::read(checkpoint_.config()).hidden;
    require(stage.rows() > 0 && stage.cols() == width, stage.where, " has the shape ", stage.shape,
            ", but the model takes rows of ", width);
    const Tensor hidden = captures_.rows(input, 0, stage.rows());
    if (!h3_) return qwen_layer(ctx_, checkpoint_, index, hidden);

    require(index < h3_->config().blocks, checkpoint_.path(), " has no block ", index);
    const io::TraceStage& places = captures_.stage("position_ids");
    require(places.rows() == hidden.rows() && places.cols() == 3, places.where, " has the shape ", places.shape,
            ", but the rows of ", input, " need ", Shape{hidden.rows(), 3});
    const Tensor positions = captures_.rows("position_ids", 0, places.rows());
    const h3::RowTimes times = read_times(hidden.rows());
    h3::check_block_inputs(positions, times);
    Tensor time = ctx_.download(h3::time_features(*h3_, times.timesteps).features);
    if (rounding != Rounding::none && !h3_->config().is_pruned()) time = time.to(DType::bf16).to(DType::f32);
    return h3_block(h3_->reader(), index, hidden, positions, time, times.adaln_rows, ctx_.threads());
  }

 private:
  h3::RowTimes read_times(int64_t rows) const {
    if (captures_.has("segments")) return row_times(captures_.tensor("timesteps"), captures_.tensor("segments"), rows);
    h3::RowTimes times{captures_.tensor("timesteps").floats(), {}};
    for (const float row : captures_.tensor("adaln_rows").floats())
      times.adaln_rows.push_back(std::abs(row) < 1e9F ? static_cast<int32_t>(row) : -1);
    return times;
  }

  Context& ctx_;
  const io::TraceSource& captures_;
  const io::Checkpoint& checkpoint_;
  std::optional<h3::Model> h3_;
};

void require_four_files(const io::TraceSource& captures, int64_t block) {
  const io::TraceStage* hidden = captures.find("hidden");
  if (hidden == nullptr || hidden->where.find("input.pt") == std::string::npos) return;
  for (const std::string_view stage : {"norm2", "fc1", "activated", "fc2"}) {
    require(captures.has(cat("blocks.", block, ".", stage)), captures.path(), " has no block", block, "_",
            stage == "norm2" ? "" : "mlp_", stage, ".pt; pass --allow-missing to compare the other stages");
  }
}

}  // namespace

Json diff_captures(const io::TraceSource& captures, const io::Checkpoint& checkpoint, const Choices& choices,
                   const CaptureOptions& options, const Progress& progress) {
  Context ctx(resolve({.device = choices.device.empty() ? "cpu" : choices.device,
                       .dtype = "f32",
                       .precision = "w4a16",
                       .kernels = choices.kernels,
                       .threads = choices.threads}));
  const Blocks blocks(ctx, captures, checkpoint, choices);
  const std::set<int64_t> indices = captured_blocks(captures, blocks.stem());
  const bool is_alone = indices.size() == 1;
  if (indices.size() <= 1 && !options.allow_missing) require_four_files(captures, is_alone ? *indices.begin() : 0);
  require(!indices.empty(), captures.path(), " has no stage named ", blocks.stem(), "N.*, so nothing to recompute");

  const Arithmetic run = captured_arithmetic(captures, blocks.stem(), choices, options);
  if (models::family_of(checkpoint).name == "deepseek_v4")
    return diff_deepseek(captures, checkpoint, indices, ctx.options(), run.numbers, options, progress);
  const Feeding feeding = options.isolate ? Feeding::all : options.reference_input ? Feeding::norm2 : Feeding::none;
  Replay replay{.run = run, .reference = run, .feeding = feeding, .exact = options.exact};
  replay.modalities = modalities_of(captures);
  Report report(captures.path(), checkpoint.path());
  std::set<std::string> seen{"position_ids", "timesteps", "segments", "adaln_rows"};
  int64_t done = 0;
  if (progress) replay.poll = [&] { progress(done, std::ssize(indices)); };
  for (const int64_t index : indices) {
    replay.prefix = cat(blocks.stem(), index, ".");
    replay.shown_prefix = blocks.is_h3() && is_alone ? "" : replay.prefix;
    const std::string input = blocks.input_of(index, is_alone);
    require(captures.has(input) || done > 0 || index != *indices.rbegin(), captures.path(), " has no ", input,
            ", the input of ", blocks.stem(), index);
    if (!captures.has(input)) continue;
    require(feeding != Feeding::norm2 || captures.has(replay.prefix + "norm2"), "--reference-input needs ",
            replay.prefix, "norm2, which ", captures.path(), " lacks");
    const Graph graph = blocks.graph(index, input, run.rounding);
    replay_block(ctx, graph, captures, replay, report);
    for (const Step& step : graph.steps) seen.insert(replay.prefix + step.name);
    if (!input.starts_with(blocks.stem())) seen.insert(input);
    ++done;
  }
  require(!report.is_empty(), captures.path(), " has no stage that the model computes");
  for (const io::TraceStage& stage : captures.stages()) {
    if (!seen.contains(stage.name)) report.skip(stage.name);
  }
  Json json = report.json(run.numbers);
  if (blocks.is_h3() && is_alone) json.set("block", *indices.begin());
  json.set("run", describe_run(ctx, {}));
  return json;
}

}  // namespace halfbyte::jobs
