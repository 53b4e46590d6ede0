// What the binding files share. Each file covers one job and registers itself:
//
//   const Bindings kJob([](nb::module_& module) { module.def("job", &job, ReleaseGil()); });
//
// `Tensor`, `Json` and `Progress` cross as arguments and results.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include <vector>

#include "core/json.h"
#include "core/progress.h"
#include "core/tensor.h"
#include "runtime/options.h"

namespace nb = nanobind;

namespace halfbyte::python {

/// Lets other Python threads run during a call. The function must not touch Python objects.
using ReleaseGil = nb::call_guard<nb::gil_scoped_release>;

struct Bindings {
  using Define = void (*)(nb::module_&);
  explicit Bindings(Define define) { all().push_back(define); }

  static std::vector<Define>& all() {
    static std::vector<Define> registered;
    return registered;
  }
};

/// Shares the memory of a NumPy array or any other DLPack producer, on the CPU or a GPU. None is an absent tensor.
/// Rows may be strided; other arrays are copied by their own library first. False if `source` is no such array.
bool from_python(nb::handle source, Tensor& tensor);
/// Shares `tensor` as a NumPy array, or, if it is bf16 or on a GPU, as an object for `from_dlpack`. The 8-bit floats
/// come as bytes. Work that writes it must have finished, or be on the reader's stream.
nb::object to_python(const Tensor& tensor);

bool from_python(nb::handle source, Json& json);
nb::object to_python(const Json& json);

/// Calls `source(done, total)`, unless it is None, and raises a pending Ctrl-C either way. It needs no GIL, but must
/// not outlive the call that it was passed to.
bool from_python(nb::handle source, Progress& progress);

/// Raises a pending Ctrl-C through the C++ frames above. The caller holds the GIL.
void check_signals();

}  // namespace halfbyte::python

namespace nanobind::detail {

template <class Type>
struct halfbyte_caster {
  NB_TYPE_CASTER(Type, const_name("typing.Any"))

  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    try {
      return halfbyte::python::from_python(source, value);
    } catch (const std::exception&) {
      return false;
    }
  }

  static handle from_cpp(const Type& result, rv_policy /*policy*/, cleanup_list* /*cleanup*/) noexcept {
    try {
      return halfbyte::python::to_python(result).release();
    } catch (python_error& error) {
      error.restore();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return {};
  }
};

template <>
struct type_caster<halfbyte::Tensor> : halfbyte_caster<halfbyte::Tensor> {};
template <>
struct type_caster<halfbyte::Json> : halfbyte_caster<halfbyte::Json> {};
template <>
struct type_caster<halfbyte::Progress> : halfbyte_caster<halfbyte::Progress> {};

}  // namespace nanobind::detail
