// Pages and reports, which appear whole or not at all.
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "io/staging.h"

namespace halfbyte::python {
namespace {

const Bindings kTextFiles([](nb::module_& module) {
  module.def("require_writable", &io::require_writable, nb::arg("path"),
             nb::arg("inputs") = std::vector<std::string>());
  module.def("write_text_file", &io::write_text_file, nb::arg("path"), nb::arg("text"));
});

}  // namespace
}  // namespace halfbyte::python
