#include "verify/modules.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "models/family.h"
#include "runtime/options.h"

namespace halfbyte::python {
namespace {

Json check_modules(const std::string& model, const jobs::Choices& choices, const std::vector<std::string>& modules,
                   const std::vector<int64_t>& layers, const std::optional<std::vector<int64_t>>& rows, int64_t tp,
                   int64_t rank, const Progress& progress) {
  jobs::ModuleCheckOptions options{.modules = modules, .blocks = layers, .rank = {rank, tp}};
  if (rows) options.rows = *rows;
  return jobs::check_modules(runtime::open_checkpoint(model, choices, io::Shards::some), choices, options, progress);
}

const Bindings kCheckModules([](nb::module_& module) {
  using namespace nb::literals;
  module.def("check_modules", &check_modules, "model"_a, "choices"_a, nb::kw_only(), "modules"_a, "layers"_a,
             "rows"_a.none(), "tp"_a, "rank"_a, "progress"_a.none(), ReleaseGil());
});

}  // namespace
}  // namespace halfbyte::python
