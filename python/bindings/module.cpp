// The module itself, with the types that every job uses.
#include <nanobind/stl/optional.h>

#include <cstring>
#include <vector>

#include "bindings.h"
#include "core/error.h"

namespace halfbyte::python {
namespace {

std::vector<Bindings::Define>& registered() {
  static std::vector<Bindings::Define> all;
  return all;
}

// A message may quote bytes from a damaged file, so it is not always UTF-8.
void translate_error(const std::exception_ptr& thrown, void* type) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const auto length = static_cast<Py_ssize_t>(std::strlen(error.what()));
    const nb::object message = nb::steal(PyUnicode_DecodeUTF8(error.what(), length, "backslashreplace"));
    PyErr_SetObject(static_cast<PyObject*>(type), message.ptr());
  }
}

void define_error(nb::module_& module) {
  const std::string name = nb::cast<std::string>(module.attr("__name__")) + ".Error";
  PyObject* type = PyErr_NewExceptionWithDoc(name.c_str(), "Bad input, or a request that this machine cannot serve.",
                                             PyExc_Exception, nullptr);
  module.attr("Error") = nb::handle(type);
  nb::register_exception_translator(translate_error, type);
}

void define_choices(nb::module_& module) {
  using Name = const std::optional<std::string>&;
  const auto open = [](const char* name) { return nb::arg(name) = nb::none(); };
  nb::class_<jobs::Choices>(module, "Choices", "How to run, in the words of the command line; None takes the default.")
      .def(
          "__init__",
          [](jobs::Choices* self, Name device, Name dtype, Name precision, Name recipe, Name kernels, Name attention,
             Name layout, int threads, Name qkv_order, Name max_memory, bool fp8_cache) {
            new (self) jobs::Choices{device, dtype,   precision, recipe,     kernels,  attention,
                                     layout, threads, qkv_order, max_memory, fp8_cache};
          },
          nb::kw_only(), open("device"), open("dtype"), open("precision"), open("recipe"), open("kernels"),
          open("attention"), open("layout"), nb::arg("threads") = 0, open("qkv_order"), open("max_memory"),
          nb::arg("fp8_cache") = false);
}

}  // namespace

Bindings::Bindings(Define define) { registered().push_back(define); }

}  // namespace halfbyte::python

NB_MODULE(_core, module) {
  using namespace halfbyte;
  module.def("version", [] { return HALFBYTE_VERSION; });
  python::define_error(module);
  python::define_choices(module);
  module.def("gpu_count", &gpu::count);
  module.def("gpu_kind", [] { return gpu::platform() == gpu::Platform::hip ? "hip" : "cuda"; });
  module.def("why_no_gpu", &gpu::why_absent);
  module.def("format_bytes", &format_bytes);
  for (const auto define : python::registered()) define(module);
}
