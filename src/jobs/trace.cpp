#include "jobs/trace.h"

#include <algorithm>
#include <filesystem>
#include <functional>
#include <ranges>
#include <set>

#include "core/error.h"
#include "formats/codecs.h"
#include "io/staging.h"
#include "io/trace_source.h"
#include "jobs/single_layer.h"
#include "models/family.h"
#include "runtime/language/decoder.h"
#include "runtime/options.h"

namespace halfbyte::jobs {
namespace {

namespace fs = std::filesystem;

std::vector<std::string> layer_names(const Json& one_or_list) {
  if (!one_or_list.is_array()) return {one_or_list.string()};
  std::vector<std::string> names;
  for (const Json& name : one_or_list.array()) names.push_back(name.string());
  return names;
}

/// The values that FP4 activations' codes and scales stand for.
void add_fp4_activations(Trace& trace, const Prepared& x) {
  if (x.recipe != Recipe::nvfp4 && x.recipe != Recipe::mxfp4) return;
  std::vector<float> values;
  for (int64_t i = 0; i < x.rows * x.cols; ++i)
    values.push_back(decode_e2m1(x.values.data<uint8_t>()[i / 2] >> (i % 2 * 4)));
  std::vector<float> scales;
  for (int64_t i = 0; i < x.block_scales.size(); ++i) {
    const uint8_t byte = x.block_scales.data<uint8_t>()[i];
    scales.push_back(x.recipe == Recipe::nvfp4 ? decode_e4m3(byte) : decode_e8m0(byte));
  }
  trace.stages["act_values"] = Tensor::from(values, {x.rows, x.cols});
  trace.stages["act_block_scales"] = Tensor::from(scales, x.block_scales.shape());
  if (x.row_scales && x.rows > 0) trace.stages["act_global_scale"] = x.row_scales.slice_rows(0, 1);
}

/// One tensor [layers, ...] of what `pick` takes from each layer's prepared input.
template <class Pick>
Tensor stack_inputs(SingleLayer& layer, int64_t layers, const Tensor& x, const Pick& pick) {
  std::vector<Tensor> parts;
  parts.reserve(layers);
  for (int64_t index = 0; index < layers; ++index) parts.push_back(pick(layer.prepare(x, index)));
  Shape shape = parts[0].shape();
  shape.insert(shape.begin(), layers);
  return join_rows(parts).reshape(shape);
}

/// E4M3 codes as numbers, with one zero for both signs.
Tensor code_numbers(const Prepared& x) {
  std::vector<float> codes = x.values.reinterpret(DType::u8, x.values.shape()).floats();
  std::ranges::replace(codes, float{0x80}, 0.0F);
  return Tensor::from(codes, x.values.shape());
}

/// options.layer names the layers that read the input x.
void trace_linear(const TraceCase& job, const Progress& /*progress*/, Trace& trace) {
  const Json& settings = job.description.at("options");
  const std::vector<std::string> names = layer_names(settings.at("layer"));
  const Tensor x = job.input("x");
  require(x.rank() > 0, job.path("inputs.safetensors"), ": x is a scalar, but must have a column for each input");
  const Json& expert = settings["expert"];
  require(expert.integer_or(0) >= 0, expert.where(), " must not be negative");
  const io::LayerRequest request{.cols = x.shape().back(), .expert = expert.integer_or(io::kAny)};
  const io::Checkpoint checkpoint = job.open_model();
  Options options = runtime::resolve(job.asked);

  SingleLayer layer(checkpoint, names, options, request);
  const auto wants = [&](const char* stage) { return std::ranges::count(job.order, stage) > 0; };
  if (wants("weight")) trace.stages["weight"] = layer.weight();
  if (wants("rotated")) {
    Options unquantised = options;
    unquantised.precision = Precision::w4a16;
    SingleLayer exact(checkpoint, names, unquantised, request);
    trace.stages["rotated"] = stack_inputs(exact, std::ssize(names), x, std::mem_fn(&Prepared::values));
  }
  trace.stages["y"] = layer(x);
  trace.run = layer.describe_run();
  if (settings["precision"].is_null()) return;

  // The case asks for a second GEMM, in a precision of its own.
  options.precision = parse_precision(settings["precision"].string());
  const bool wants_e4m3 = wants("act_scale") || wants("act_codes");
  if (wants_e4m3 && job.asked.recipe.empty()) options.eight_bit_recipe = Recipe::e4m3_token;
  SingleLayer rounding(checkpoint, names, options, request);
  trace.stages[cat("y_", name_of(options.precision))] = rounding(x);
  add_fp4_activations(trace, rounding.prepare(x));
  const auto takes_e4m3 = [&](size_t index) { return rounding.prepare(x, index).recipe == Recipe::e4m3_token; };
  if (wants_e4m3 && std::ranges::all_of(std::views::iota(size_t{0}, names.size()), takes_e4m3)) {
    trace.stages["act_scale"] = stack_inputs(rounding, std::ssize(names), x, std::mem_fn(&Prepared::row_scales));
    trace.stages["act_codes"] = stack_inputs(rounding, std::ssize(names), x, code_numbers);
  }
}

/// `asked` is the prompt's length, or a list of its chunks' lengths.
std::vector<int64_t> chunk_ends(const Json& asked, int64_t tokens) {
  std::vector<int64_t> ends{0};
  for (const Json& chunk : asked.is_array() ? asked.array() : Json::Array{asked}) {
    const int64_t length = chunk.integer_or(tokens);
    require(length >= 0 && length <= tokens - ends.back(), asked.where(), " is ", asked.dump(), ", but input_ids has ",
            tokens, " tokens");
    ends.push_back(ends.back() + length);
  }
  return ends;
}

/// The logits of a step's greedy drafts after all of `ids`.
Tensor trace_drafts(runtime::ResidentModel& resident, const models::DraftHead& head, std::span<const int32_t> ids,
                    const Json& asked) {
  const int64_t drafts = asked.integer_or(1);
  require(drafts >= 1 && drafts <= runtime::kMostDrafts, asked.where(), " must be 1 to ", runtime::kMostDrafts);
  const std::string stage(models::kDraftLogitsStage);
  nn::Recorder recorder({stage});
  runtime::Decoder decoder(resident, {}, {}, &head);
  decoder.add_prompt(ids);
  decoder.set_probe(nn::Probe(recorder));
  decoder.launch(std::vector(1 + drafts, runtime::StepRow{0, decoder.chosen(0).id}), runtime::StepKind::head_drafts);
  decoder.await();
  return recorder.result(stage).slice_rows(0, drafts);
}

/// The first options.prefill of input_ids run as a prompt, and the rest as decoded tokens.
void trace_language(const TraceCase& job, const Progress& progress, Trace& trace) {
  const std::vector<int32_t> ids =
      runtime::token_ids(job.input("input_ids"), job.path("inputs.safetensors") + ": input_ids");
  const std::vector<int64_t> cuts = chunk_ends(job.options()["prefill"], std::ssize(ids));
  runtime::ResidentModel resident(job.open_model(), job.asked);

  std::vector<std::string> inner = job.order;
  std::erase(inner, "logits");
  trace.recorder = nn::Recorder(inner);
  const auto is_of_head = [](const std::string& stage) { return stage.starts_with("mtp."); };
  std::unique_ptr<models::DraftHead> head;
  if (std::ranges::any_of(inner, is_of_head))
    head = resident.model().load_draft_head(resident.ctx(), resident.checkpoint(), /*quantizes=*/false);
  trace.stages["logits"] = runtime::all_logits(
      resident, ids, cuts.back(), inner.empty() ? nn::Probe() : nn::Probe(trace.recorder), progress, cuts, head.get());
  for (const std::string& stage : inner) {
    if (head == nullptr || !is_of_head(stage)) continue;
    // The head's last row would need a token after the last.
    trace.stages[stage] = stage == "mtp.draft_logits" ? trace_drafts(resident, *head, ids, job.options()["drafts"])
                                                      : trace.recorder.result(stage).slice_rows(0, std::ssize(ids) - 1);
  }
  trace.run = resident.describe_run();
  const auto is_expert = [](const std::string& layer) { return layer.find(".experts.") != std::string::npos; };
  if (std::ranges::any_of(resident.checkpoint().layers(), is_expert))
    trace.run.set("layers_with_experts", std::ssize(models::stored_part(resident.checkpoint()).layers));
}

CaseFamily case_family(const Json& name) {
  std::vector<CaseFamily> families = h3_case_families();
  families.insert(families.begin(), {{"linear", trace_linear}, {"lm", trace_language}});
  std::string known;
  for (const CaseFamily& family : families) {
    if (family.name == name.string()) return family;
    known += cat(known.empty() ? "" : ", ", family.name);
  }
  fail(name.where(), " is '", name.string(), "': expected one of ", known);
}

TraceCase read_case(const std::string& folder, LoadOptions asked) {
  std::error_code ignored;
  const fs::path file = fs::is_regular_file(folder, ignored) ? fs::path(folder) : fs::path(folder) / "case.json";
  require(fs::exists(file, ignored), file.string(), " does not exist: a case is a folder with a case.json");
  if (asked.device.empty()) asked.device = "cpu";
  if (asked.dtype.empty()) asked.dtype = "f32";
  if (asked.precision.empty() && asked.recipe.empty()) asked.precision = "w4a16";

  TraceCase job{file.parent_path().string(), Json::read_file(file.string()), {}, asked};
  std::set<std::string_view> named;
  for (const Json& stage : job.description.at("order").array()) {
    if (named.insert(stage.string()).second) job.order.push_back(stage.string());
  }
  require(!job.order.empty(), job.description["order"].where(), " names no stage");
  return job;
}

}  // namespace

std::string TraceCase::path(const std::string& relative) const { return (fs::path(folder) / relative).string(); }

io::Checkpoint TraceCase::open_model() const { return runtime::open_checkpoint(model(), asked); }

io::SafetensorsFile TraceCase::open_inputs() const { return io::SafetensorsFile(path("inputs.safetensors")); }

Tensor TraceCase::input(std::string_view name) const {
  const io::SafetensorsFile inputs = open_inputs();
  require(inputs.find(name) != nullptr, inputs.path(), " has no tensor '", name, "', which this case needs");
  return inputs.tensor(name);
}

Json trace(const std::string& folder, const std::string& output, const LoadOptions& asked, const Progress& progress,
           const FolderTokenize& tokenize) {
  TraceCase job = read_case(folder, asked);
  job.tokenize = tokenize;
  const CaseFamily family = case_family(job.description.at("family"));
  // Replacing an earlier trace is usual; replacing what the case reads would lose it.
  std::vector<std::string> inputs =
      family.other_inputs != nullptr ? family.other_inputs(job) : std::vector<std::string>();
  inputs.insert(inputs.end(), {job.path("case.json"), job.path("inputs.safetensors"), job.model()});
  if (fs::is_regular_file(folder)) inputs.push_back(folder);
  io::require_writable(output, inputs);
  Trace result{nn::Recorder(job.order)};
  family.run(job, progress, result);

  std::vector<io::NamedTensor> tensors;
  Json::Array stages;
  for (const std::string& name : job.order) {
    const Tensor stage = result.stages.contains(name) ? result.stages[name] : result.recorder.result(name);
    require(static_cast<bool>(stage), job.description["order"].where(), " names '", name,
            "', which is no stage of this ", family.name, " case");
    tensors.push_back({name, stage.to(Device::cpu()).to(DType::f32)});
    stages.emplace_back(
        Json::Object{{"name", name}, {"shape", Json::Array(stage.shape().begin(), stage.shape().end())}});
  }
  io::write_trace(output, tensors, result.run.dump());
  return Json::Object{{"output", output}, {"stages", stages}, {"run", result.run}};
}

}  // namespace halfbyte::jobs
