// Outputs, which appear whole or not at all.
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <optional>

#include "bindings.h"
#include "io/staging.h"

namespace halfbyte::python {
namespace {

const Bindings kOutputs([](nb::module_& module) {
  module.def("require_writable", &io::require_writable, nb::arg("path"),
             nb::arg("inputs") = std::vector<std::string>());
  module.def("write_text_file", &io::write_text_file, nb::arg("path"), nb::arg("text"));
  using StagedFile = std::optional<io::Staging>;
  struct Staged {
    StagedFile file;
  };
  nb::class_<Staged>(module, "StagedFile")
      .def("__init__",
           [](Staged* self, const std::string& path) {
             new (self) Staged{StagedFile(std::in_place, path, io::Staging::Kind::file)};
           })
      .def_prop_ro("path", [](Staged& self) { return self.file.value().path(); })
      .def("publish", [](Staged& self) { self.file.value().publish(); })
      .def("discard", [](Staged& self) { self.file.reset(); });
});

}  // namespace
}  // namespace halfbyte::python
