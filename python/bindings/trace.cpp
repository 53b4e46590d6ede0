#include "jobs/trace.h"

#include <nanobind/stl/function.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"

namespace halfbyte::python {
namespace {

const Bindings kTrace([](nb::module_& module) {
  module.def("trace", &jobs::trace, nb::arg("case"), nb::arg("output"), nb::arg("choices"), nb::arg("progress").none(),
             nb::arg("tokenize"), ReleaseGil());
});

}  // namespace
}  // namespace halfbyte::python
