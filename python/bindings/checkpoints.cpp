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

namespace halfbyte::python {
namespace {

using Name = const std::optional<std::string>&;

io::Checkpoint open(const std::string& path, Name layout) {
  return io::Checkpoint(path, io::parse_layout(layout.value_or("auto")));
}

Json inspect(const std::string& path, Name layout, bool verify, int threads, const Progress& progress) {
  return jobs::inspect(path, {io::parse_layout(layout.value_or("auto")), verify, threads}, progress);
}

Json convert(const std::string& path, const std::string& output, Name layout, Name to, Name dialect, bool quantize_head,
             bool quantize_embedding, Name rotations, const std::vector<int32_t>& calibration,
             std::optional<int32_t> opening_id, Name device, std::optional<int64_t> steps, Name qkv_order, int threads,
             const Progress& progress) {
  jobs::ConvertOptions options{.quantize_head = quantize_head,
                               .quantize_embedding = quantize_embedding,
                               .threads = threads,
                               .rotations = rotations.value_or(""),
                               .calibration = {calibration, opening_id, device},
                               .steps = steps,
                               .qkv_order = qkv_order};
  if (to) options.set_target(jobs::parse_target(*to));
  if (dialect) options.dialect = io::parse_dialect(*dialect);
  return jobs::convert(open(path, layout), output, options, progress);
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

Json synth_presets() {
  Json::Array names;
  for (const std::string_view name : jobs::synth_presets()) names.emplace_back(name);
  return names;
}

const Bindings kCheckpoints([](nb::module_& module) {
  using namespace nb::literals;
  module.def("inspect", &inspect, "path"_a, nb::kw_only(), "layout"_a.none(), "verify"_a, "threads"_a,
             "progress"_a.none(), ReleaseGil());
  module.def("convert", &convert, "path"_a, "output"_a, nb::kw_only(), "layout"_a.none(), "to"_a.none(),
             "dialect"_a.none(), "quantize_head"_a, "quantize_embedding"_a, "rotations"_a.none(), "calibration"_a,
             "opening_id"_a.none(), "device"_a.none(), "steps"_a.none(), "qkv_order"_a = nb::none(), "threads"_a,
             "progress"_a.none(), ReleaseGil());
  module.def("synth", &synth, "preset"_a, "output"_a, nb::kw_only(), "layers"_a, "experts"_a, "to"_a, "seed"_a,
             "threads"_a, "progress"_a.none(), ReleaseGil());
  module.attr("DIALECTS") = names_of(io::kWritableDialects);
  module.def("is_rotation_tensor", [](const std::string& name) { return io::layer_rotated_by(name).has_value(); });
  module.def("check_quantization_config", &check_quantization_config);
  module.def("synth_presets", &synth_presets);
});

}  // namespace
}  // namespace halfbyte::python
