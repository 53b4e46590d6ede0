#include "jobs/families.h"

#include "bindings.h"

namespace halfbyte::python {
namespace {

std::string model_kind(const std::string& path, const jobs::Choices& choices) {
  return std::string(jobs::family_of(jobs::open_checkpoint(path, choices)).kind);
}

const Bindings kFamilies([](nb::module_& module) {
  module.def("model_kind", &model_kind, nb::arg("path"), nb::arg("choices"), ReleaseGil());
});

}  // namespace
}  // namespace halfbyte::python
