// Traces, as the comparisons take them.
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "core/error.h"
#include "io/safetensors_types.h"
#include "verify/diff.h"

namespace halfbyte::python {
namespace {

using io::StagePlace;
using io::TraceSource;

StagePlace in_file(const std::string& name, const std::string& where, const std::string& type, const Shape& shape,
                   const Shape& strides, int64_t first_element, const std::string& file, int64_t storage_offset,
                   int64_t storage_bytes, bool big_endian) {
  const io::FileType* known = io::find_file_type(type);
  if (known == nullptr || !known->dtype) fail(where, " is ", type, ", which is not supported");
  return {{name, *known->dtype, shape, where}, file, storage_offset, storage_bytes, first_element, strides, big_endian};
}

StagePlace in_memory(const std::string& name, const std::string& where, const Tensor& values) {
  return {.stage = {name, values.dtype(), values.shape(), where}, .values = values.clone()};
}

Json describe_stages(const TraceSource& source) {
  Json::Array stages;
  for (const io::TraceStage* stage : verify::execution_order(source, verify::table_for(source))) {
    stages.emplace_back(Json::Object{{"name", stage->name},
                                     {"dtype", name_of(stage->dtype)},
                                     {"shape", Json::Array(stage->shape.begin(), stage->shape.end())}});
  }
  return stages;
}

void write_trace(const std::string& path, const std::vector<std::pair<std::string, Tensor>>& stages,
                 const std::string& run) {
  std::vector<io::NamedTensor> tensors;
  tensors.reserve(stages.size());
  for (const auto& [name, tensor] : stages) tensors.push_back({name, tensor});
  io::write_trace(path, tensors, run);
}

const Bindings kTraceSources([](nb::module_& module) {
  using namespace nb::literals;
  using Name = const std::string&;
  module.def("write_trace", &write_trace, "path"_a, "stages"_a, "run"_a);
  nb::class_<StagePlace>(module, "StagePlace")
      .def_static("in_file", &in_file, "name"_a, "where"_a, nb::kw_only(), "type"_a, "shape"_a, "strides"_a,
                  "first_element"_a, "file"_a, "storage_offset"_a, "storage_bytes"_a, "big_endian"_a)
      .def_static("in_memory", &in_memory, "name"_a, "where"_a, "values"_a);
  nb::class_<TraceSource>(module, "TraceSource")
      .def_static("of_safetensors", &io::open_safetensors_trace, "path"_a)
      .def_static("of_places", &io::open_placed_trace, "path"_a, "places"_a, "metadata"_a)
      .def_prop_ro("path", &TraceSource::path)
      .def_prop_ro("metadata", &TraceSource::metadata)
      .def_prop_ro("stages", &describe_stages)
      .def("tensor", [](const TraceSource& self, Name name) { return self.tensor(name); })
      .def("rows",
           [](const TraceSource& self, Name name, int64_t begin, int64_t end) { return self.rows(name, begin, end); });
});

}  // namespace
}  // namespace halfbyte::python
