#include "jobs/doctor/doctor.h"

#include "bindings.h"

namespace halfbyte::python {
namespace {

Json doctor(const jobs::Choices& choices, const Progress& progress) { return jobs::examine(choices, progress); }

const Bindings kDoctor([](nb::module_& module) {
  using namespace nb::literals;
  module.def("doctor", &doctor, "choices"_a, "progress"_a.none(), ReleaseGil());
});

}  // namespace
}  // namespace halfbyte::python
