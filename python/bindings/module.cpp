// The module itself, with the types that every job uses.
#include <algorithm>
#include <cstring>

#include "bindings.h"
#include "core/error.h"

namespace halfbyte::python {
namespace {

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

/// None leaves an option open. An empty string would too, but it is more likely an unset shell variable.
void set_option(LoadOptions& options, const std::string& name, nb::handle value) {
  const auto spec = std::ranges::find(runtime::option_table(), name, &runtime::OptionSpec::name);
  if (spec == runtime::option_table().end()) throw nb::type_error(cat("unknown option '", name, "'").c_str());
  if (value.is_none()) return;
  require(!value.equal(nb::str("")), "the option ", name, " is empty");
  if (!std::visit([&](auto member) { return nb::try_cast(value, options.*member); }, spec->member))
    throw nb::type_error(cat("the option ", name, " cannot be ", nb::repr(value).c_str()).c_str());
}

Json describe_options() {
  Json all;
  for (const runtime::OptionSpec& spec : runtime::option_table()) {
    all.set(spec.name,
            Json::Object{{"default", std::visit([](auto member) { return Json(LoadOptions{}.*member); }, spec.member)},
                         {"scope", spec.scope},
                         {"help", spec.help},
                         {"names", Json::Array(spec.names.begin(), spec.names.end())},
                         {"metavar", spec.metavar},
                         {"most", spec.most}});
  }
  return all;
}

void define_options(nb::module_& module) {
  nb::class_<LoadOptions>(module, "LoadOptions", "How to run. The keywords are those of `option_table`.")
      .def("__init__", [](LoadOptions* self, const nb::kwargs& given) {
        LoadOptions options;
        for (const auto [name, value] : given) set_option(options, nb::cast<std::string>(name), value);
        new (self) LoadOptions(options);
      });
  module.def("option_table", &describe_options);
}

}  // namespace

}  // namespace halfbyte::python

NB_MODULE(_core, module) {
  using namespace halfbyte;
  module.def("version", [] { return HALFBYTE_VERSION; });
  python::define_error(module);
  python::define_options(module);
  module.def("gpu_count", &gpu::count);
  module.def("gpu_kind", [] { return gpu::platform() == gpu::Platform::hip ? "hip" : "cuda"; });
  module.def("why_no_gpu", &gpu::why_absent);
  module.def("format_bytes", &format_bytes);
  module.def(
      "parse_bytes", [](const std::string& text) { return parse_bytes(text); }, nb::arg("text"));
  for (const auto define : python::Bindings::all()) define(module);
}
