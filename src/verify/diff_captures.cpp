#include <charconv>

#include "core/choice.h"
#include "core/error.h"
#include "core/host_memory.h"
#include "runtime/options.h"
#include "verify/diff.h"
#include "verify/replay.h"

namespace halfbyte::verify {
namespace {

/// The numbers N of the stages that are named `stem` + "N.*".
std::set<int64_t> captured_layers(const io::TraceSource& captures, std::string_view stem) {
  std::set<int64_t> layers;
  for (const io::TraceStage& stage : captures.stages()) {
    int64_t index = -1;
    if (stage.name.starts_with(stem))
      std::from_chars(stage.name.data() + stem.size(), stage.name.data() + stage.name.size(), index);
    if (index >= 0) layers.insert(index);
  }
  return layers;
}

Arithmetic captured_arithmetic(const io::TraceSource& captures, std::string_view stem, const LoadOptions& asked,
                               const CaptureOptions& options) {
  Arithmetic run{declared_numbers(captures)};
  for (const io::TraceStage& stage : captures.stages()) {
    if (stage.name.starts_with(stem) && !is_eight_bit_float(stage.dtype))
      run.numbers.dtype = coarser(run.numbers.dtype, rounded_type(captures, stage));
  }
  if (options.rounding) {
    run.rounding = parse_choice("rounding", *options.rounding, kRoundings);
    require(asked.dtype.empty() || asked.dtype == "bf16", "--rounding repeats a bf16 run, so --dtype cannot be f32");
    run.numbers.dtype = DType::bf16;
  }
  run.numbers = chosen_numbers(asked, run.numbers);
  // A run that does not describe itself is most likely ComfyUI's.
  run.rounds_global_scale =
      run.numbers.dtype == DType::bf16 && (run.rounding == Rounding::comfy || !captures.metadata().contains("run"));
  run.may_move_ties = true;
  return run;
}

}  // namespace

Report diff_captures(const io::TraceSource& captures, const io::Checkpoint& checkpoint, const LoadOptions& asked,
                     const CaptureOptions& options, const Progress& progress) {
  Context ctx(runtime::resolve({.device = asked.device.empty() ? "cpu" : asked.device,
                                .dtype = "f32",
                                .precision = "w4a16",
                                .kernels = asked.kernels,
                                .threads = asked.threads}));
  const models::Family& family = models::family_of(checkpoint);
  const models::StageTable& table = family.stages;
  const ReusedHostMemory reuse;
  const std::set<int64_t> layers = captured_layers(captures, table.stem);
  const Arithmetic run = captured_arithmetic(captures, table.stem, asked, options);
  const auto runner = open_runner(family, {.ctx = ctx,
                                           .checkpoint = checkpoint,
                                           .options = asked,
                                           .captures = &captures,
                                           .captured_layers = layers,
                                           .allow_missing = options.allow_missing,
                                           .repeats_roundings = run.rounding != Rounding::none});
  require(!layers.empty(), captures.path(), " has no stage named ", table.stem, "N.*, so nothing to recompute");

  Report report{captures.path(), checkpoint.path(), run.numbers};
  if (table.modalities != nullptr) report.modalities = table.modalities(captures);
  if (family.kind == models::Family::Kind::video && layers.size() == 1) report.block = *layers.begin();
  const Feeding feeding = options.isolate ? Feeding::all : options.reference_input ? Feeding::norm2 : Feeding::none;
  Replay replay{table, captures, ctx, ctx, run, run, feeding, options.exact, report.block.has_value()};
  int64_t done = 0;
  if (progress) replay.poll = [&] { progress(done, std::ssize(layers)); };
  std::set<std::string> used;
  for (const int64_t layer : layers) {
    const std::optional<models::LayerInput> input = runner->captured_input(layer);
    require(input || done > 0 || layer != *layers.rbegin(), captures.path(), " has no ",
            layer > 0 ? table.prefix(layer - 1) + "out" : std::string(table.inputs.back().name), ", the input of ",
            table.stem, layer);
    if (!input) continue;
    used.merge(replay_layer(*runner, *input, replay, report));
    // An earlier layer's output counts only where it was judged.
    for (const std::string& source : input->sources) {
      if (!source.starts_with(table.stem)) used.insert(source);
    }
    ++done;
  }
  require(!report.stages.empty(), captures.path(), " has no stage that the model computes");
  for (const io::TraceStage* stage : execution_order(captures, table)) {
    if (!used.contains(stage->name)) report.skipped.push_back(stage->name);
  }
  report.run = runtime::describe_run(ctx, {});
  return report;
}

}  // namespace halfbyte::verify
