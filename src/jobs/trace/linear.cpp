// Cases of the family "linear": options.layer names the layers that read the input x.
#include <algorithm>
#include <functional>
#include <ranges>

#include "core/error.h"
#include "formats/codecs.h"
#include "jobs/single_layer.h"
#include "jobs/trace/trace.h"

namespace halfbyte::jobs {
namespace {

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

}  // namespace

Trace trace_linear(const TraceCase& job, const Progress& /*progress*/) {
  const Json& settings = job.description.at("options");
  const std::vector<std::string> names = layer_names(settings.at("layer"));
  const Tensor x = job.input("x");
  require(x.rank() > 0, job.path("inputs.safetensors"), ": x is a scalar, but must have a column for each input");
  const Json& expert = settings["expert"];
  require(expert.integer_or(0) >= 0, expert.where(), " must not be negative");
  const io::LayerRequest request{.cols = x.shape().back(), .expert = expert.integer_or(io::kAny)};
  const io::Checkpoint checkpoint = job.open_model();
  Options options = resolve(job.choices);

  Trace trace;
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
  if (settings["precision"].is_null()) return trace;

  // The case asks for a second product, in a precision of its own.
  options.precision = parse_precision(settings["precision"].string());
  const bool wants_e4m3 = wants("act_scale") || wants("act_codes");
  if (wants_e4m3 && job.choices.recipe.empty()) options.eight_bit_recipe = Recipe::e4m3_token;
  SingleLayer rounding(checkpoint, names, options, request);
  trace.stages[cat("y_", name_of(options.precision))] = rounding(x);
  add_fp4_activations(trace, rounding.prepare(x));
  const auto takes_e4m3 = [&](size_t index) { return rounding.prepare(x, index).recipe == Recipe::e4m3_token; };
  if (wants_e4m3 && std::ranges::all_of(std::views::iota(size_t{0}, names.size()), takes_e4m3)) {
    trace.stages["act_scale"] = stack_inputs(rounding, std::ssize(names), x, std::mem_fn(&Prepared::row_scales));
    trace.stages["act_codes"] = stack_inputs(rounding, std::ssize(names), x, code_numbers);
  }
  return trace;
}

}  // namespace halfbyte::jobs
