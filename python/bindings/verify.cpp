// check, diff, trace and doctor.
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "core/choice.h"
#include "jobs/doctor/doctor.h"
#include "jobs/trace.h"
#include "models/h3/sparsity.h"
#include "runtime/options.h"
#include "verify/check.h"
#include "verify/check_modules.h"
#include "verify/diff.h"
#include "verify/graph_steps.h"

namespace halfbyte::python {
namespace {

io::Checkpoint open_part(const std::string& model, const LoadOptions& asked) {
  return runtime::open_checkpoint(model, asked, io::Shards::some);
}

Json diff_traces(const io::TraceSource& actual, const io::TraceSource& expected, const LoadOptions& asked, bool exact,
                 const Progress& progress) {
  return verify::diff_traces(actual, expected, asked, exact, progress).to_json();
}

Json diff_captures(const io::TraceSource& captures, const std::string& model, const LoadOptions& asked,
                   bool reference_input, bool isolate, bool exact, bool allow_missing,
                   const std::optional<std::string>& rounding, const Progress& progress) {
  const verify::CaptureOptions options{reference_input, isolate, exact, allow_missing, rounding};
  return verify::diff_captures(captures, open_part(model, asked), asked, options, progress).to_json();
}

Json check(const std::string& model, const LoadOptions& asked, std::optional<int64_t> first_layer,
           std::optional<int64_t> last_layer, std::optional<int64_t> rows, const std::vector<int32_t>& token_ids,
           const std::string& sparse, const std::vector<std::pair<std::string, double>>& loras,
           const Progress& progress) {
  const verify::CheckOptions options{
      first_layer, last_layer, rows.value_or(verify::CheckOptions{}.rows), token_ids, models::h3::parse_sparse(sparse),
      loras};
  return verify::check(open_part(model, asked), asked, options, progress).to_json();
}

Json check_modules(const std::string& model, const LoadOptions& asked, const std::vector<std::string>& modules,
                   const std::vector<int64_t>& layers, const std::optional<std::vector<int64_t>>& rows, int64_t tp,
                   int64_t rank, const Progress& progress) {
  verify::ModuleCheckOptions options{.modules = modules, .blocks = layers, .rank = {rank, tp}};
  if (rows) options.rows = *rows;
  return verify::check_modules(open_part(model, asked), asked, options, progress).to_json();
}

const Bindings kVerify([](nb::module_& module) {
  using namespace nb::literals;
  module.def("diff_traces", &diff_traces, "actual"_a, "expected"_a, "options"_a, "exact"_a, "progress"_a.none(),
             ReleaseGil());
  module.def("diff_captures", &diff_captures, "captures"_a, "model"_a, "options"_a, nb::kw_only(), "reference_input"_a,
             "isolate"_a, "exact"_a, "allow_missing"_a, "rounding"_a.none(), "progress"_a.none(), ReleaseGil());
  module.def("check", &check, "model"_a, "options"_a, "first_layer"_a.none(), "last_layer"_a.none(), "rows"_a.none(),
             "token_ids"_a, "sparse"_a, "loras"_a, "progress"_a.none(), ReleaseGil());
  module.def("check_modules", &check_modules, "model"_a, "options"_a, nb::kw_only(), "modules"_a, "layers"_a,
             "rows"_a.none(), "tp"_a, "rank"_a, "progress"_a.none(), ReleaseGil());
  module.attr("ROUNDINGS") = names_of(verify::kRoundings);
  module.def("trace", &jobs::trace, "case"_a, "output"_a, "options"_a, "progress"_a.none(), "tokenize"_a, ReleaseGil());
  module.def("doctor", nb::overload_cast<const LoadOptions&, const Progress&>(&jobs::examine), "options"_a,
             "progress"_a.none(), ReleaseGil());
});

}  // namespace
}  // namespace halfbyte::python
