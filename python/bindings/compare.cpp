#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "models/family.h"
#include "models/h3/sparsity.h"
#include "runtime/options.h"
#include "verify/check.h"
#include "verify/diff.h"

namespace halfbyte::python {
namespace {

Json diff_captures(const io::TraceSource& captures, const std::string& model, const jobs::Choices& choices,
                   bool reference_input, bool isolate, bool exact, bool allow_missing,
                   const std::optional<std::string>& rounding, const Progress& progress) {
  return jobs::diff_captures(captures, runtime::open_checkpoint(model, choices, io::Shards::some), choices,
                             {reference_input, isolate, exact, allow_missing, rounding}, progress);
}

Json check(const std::string& model, const jobs::Choices& choices, std::optional<int64_t> first_layer,
           std::optional<int64_t> last_layer, std::optional<int64_t> rows, const std::vector<int32_t>& token_ids,
           const std::string& sparse, const Progress& progress) {
  const jobs::CheckOptions options{first_layer, last_layer, rows.value_or(jobs::CheckOptions{}.rows),
                                   nullptr,     token_ids,  models::h3::parse_sparse(sparse)};
  return jobs::check(runtime::open_checkpoint(model, choices, io::Shards::some), choices, options, progress);
}

const Bindings kCompare([](nb::module_& module) {
  using namespace nb::literals;
  module.def("diff_traces", &jobs::diff_traces, "actual"_a, "expected"_a, "choices"_a, "exact"_a, "progress"_a.none(),
             ReleaseGil());
  module.def("diff_captures", &diff_captures, "captures"_a, "model"_a, "choices"_a, nb::kw_only(), "reference_input"_a,
             "isolate"_a, "exact"_a, "allow_missing"_a, "rounding"_a.none(), "progress"_a.none(), ReleaseGil());
  module.def("check", &check, "model"_a, "choices"_a, "first_layer"_a.none(), "last_layer"_a.none(), "rows"_a.none(),
             "token_ids"_a, "sparse"_a, "progress"_a.none(), ReleaseGil());
});

}  // namespace
}  // namespace halfbyte::python
