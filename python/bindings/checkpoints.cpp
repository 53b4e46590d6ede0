// inspect, convert and synth.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "core/choice.h"
#include "io/declarations.h"
#include "io/rotations.h"
#include "jobs/convert/convert.h"
#include "jobs/inspect.h"
#include "jobs/synth/synth.h"
#include "models/family.h"

namespace halfbyte::python {
namespace {

using Name = const std::optional<std::string>&;

Json inspect(const std::string& path, const LoadOptions& asked, bool verify, const Progress& progress) {
  const io::Layout layout = runtime::parse_given(asked.layout, io::parse_layout).value_or(io::Layout::automatic);
  return jobs::inspect(path, {layout, verify, asked.threads}, progress);
}

Json convert(const std::string& path, const std::string& output, const LoadOptions& asked, Name to, Name dialect,
             bool quantize_head, bool quantize_embedding, Name rotations, const std::vector<int32_t>& calibration,
             std::optional<int32_t> opening_id, std::optional<int64_t> steps, bool calibrate,
             const std::vector<std::vector<int32_t>>& openers, const std::string& prompt, int64_t tokens,
             bool input_scales, const Progress& progress) {
  jobs::ConvertOptions options{.quantize_head = quantize_head,
                               .quantize_embedding = quantize_embedding,
                               .threads = asked.threads,
                               .rotations = rotations.value_or(""),
                               .calibration = {calibration, opening_id, asked.device, openers, prompt, tokens},
                               .steps = steps,
                               .calibrate = calibrate,
                               .stores_input_scales = input_scales};
  if (!asked.qkv_order.empty()) options.qkv_order = asked.qkv_order;
  if (to) options.set_target(jobs::parse_target(*to));
  if (dialect) options.dialect = io::parse_dialect(*dialect);
  return jobs::convert(runtime::open_checkpoint(path, asked), output, options, progress);
}

Json synth(const std::string& preset, const std::string& output, int64_t layers, int64_t experts, const std::string& to,
           uint64_t seed, int threads, const Progress& progress) {
  const jobs::Target target = jobs::parse_target(to);
  const jobs::SynthResult result =
      jobs::synth(preset, output, {layers, target.format, seed, threads, experts, target.rotated}, progress);
  return Json::Object{
      {"output", result.path}, {"tensors", result.tensors}, {"weights", result.weights}, {"bytes", result.bytes}};
}

/// Refuses what the engine would. True if the config says that the high nibble comes first.
bool check_quantization_config(const std::string& text) {
  io::Declarations declared;
  io::read_method("MODEL", Json::parse(text, "quantization_config"), "quantization_config", declared);
  return declared.swapped_nibbles;
}

const Bindings kCheckpoints([](nb::module_& module) {
  using namespace nb::literals;
  nb::class_<io::Checkpoint>(module, "Checkpoint")
      .def(
          "__init__",
          [](io::Checkpoint* self, const std::string& path, const LoadOptions& asked) {
            new (self) io::Checkpoint(runtime::open_checkpoint(path, asked));
          },
          ReleaseGil())
      .def("path", &io::Checkpoint::path)
      .def("is_language_model",
           [](const io::Checkpoint& self) { return models::family_of(self).kind == models::Family::Kind::language; });
  module.def("inspect", &inspect, "path"_a, "options"_a, "verify"_a, "progress"_a.none(), ReleaseGil());
  module.def("convert", &convert, "path"_a, "output"_a, "options"_a, nb::kw_only(), "to"_a = nb::none(),
             "dialect"_a = nb::none(), "quantize_head"_a = false, "quantize_embedding"_a = false,
             "rotations"_a = nb::none(), "calibration"_a = std::vector<int32_t>(), "opening_id"_a = nb::none(),
             "steps"_a = nb::none(), "calibrate"_a = false, "openers"_a = std::vector<std::vector<int32_t>>(),
             "prompt"_a = "", "tokens"_a = 0, "input_scales"_a = true, "progress"_a = nb::none(), ReleaseGil());
  module.def("synth", &synth, "preset"_a, "output"_a, nb::kw_only(), "layers"_a, "experts"_a, "to"_a, "seed"_a,
             "threads"_a, "progress"_a.none(), ReleaseGil());
  module.attr("TARGETS") = names_of(jobs::kTargets);
  module.attr("DIALECTS") = names_of(io::kWritableDialects);
  module.def("is_rotation_tensor", [](const std::string& name) { return io::layer_rotated_by(name).has_value(); });
  module.def("check_quantization_config", &check_quantization_config);
  module.def("synth_presets", &jobs::synth_presets);
});

}  // namespace
}  // namespace halfbyte::python
