#include "models/family.h"
#include "runtime/options.h"

#include "bindings.h"

namespace halfbyte::python {
namespace {

std::string model_kind(const std::string& path, const jobs::Choices& choices) {
  return models::family_of(runtime::open_checkpoint(path, choices)).kind == models::Family::Kind::video ? "video"
                                                                                                        : "language";
}

const Bindings kFamilies([](nb::module_& module) {
  module.def("model_kind", &model_kind, nb::arg("path"), nb::arg("choices"), ReleaseGil());
});

}  // namespace
}  // namespace halfbyte::python
