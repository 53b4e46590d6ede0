// DLPack's table of C functions, which describes a framework's tensor some ten times faster than a capsule does.
#pragma once

#include <nanobind/ndarray.h>

#include <array>
#include <optional>

#include "bindings.h"

namespace halfbyte::python {

class DlpackExchange {
 public:
  /// `capsule` is a tensor type's `__dlpack_c_exchange_api__`. Anything but a table of version 1 views nothing.
  explicit DlpackExchange(nb::handle capsule) {
    constexpr const char* kName = "dlpack_exchange_api";
    if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return;
    const auto* table = static_cast<const Table*>(PyCapsule_GetPointer(capsule.ptr(), kName));
    while (table != nullptr && table->major != 1) table = table->older;
    if (table != nullptr) describe_ = table->describe;
  }

  /// A view that does not keep `source` alive. Absent unless that is contiguous f32, bf16 or u8 on `device`.
  Tensor view(nb::handle source, Device device) const {
    nb::dlpack::dltensor found;
    if (describe_ == nullptr || describe_(source.ptr(), &found) != 0) {
      PyErr_Clear();
      return {};
    }
    const bool is_there = device.is_gpu() ? found.device.device_type == nb::device::cuda::value &&
                                                found.device.device_id == device.gpu_index
                                          : found.device.device_type == nb::device::cpu::value;
    const std::optional<DType> dtype = dtype_of(found.dtype);
    if (!is_there || !dtype || found.data == nullptr || !is_contiguous(found)) return {};
    return Tensor::wrap(static_cast<std::byte*>(found.data) + found.byte_offset,
                        Shape(found.shape, found.shape + found.ndim), *dtype, device, nullptr);
  }

 private:
  using Describe = int (*)(void* object, nb::dlpack::dltensor* out);
  /// The start of `DLPackExchangeAPI`.
  struct Table {
    uint32_t major;
    uint32_t minor;
    const Table* older;
    std::array<void (*)(), 3> unused;
    Describe describe;
  };

  static std::optional<DType> dtype_of(nb::dlpack::dtype type) {
    if (type == nb::dtype<float>()) return DType::f32;
    if (type == nb::dtype<uint8_t>()) return DType::u8;
    if (type == nb::dlpack::dtype{static_cast<uint8_t>(nb::dlpack::dtype_code::Bfloat), 16, 1}) return DType::bf16;
    return std::nullopt;
  }

  static bool is_contiguous(const nb::dlpack::dltensor& array) {
    int64_t stride = 1;
    for (int axis = array.ndim; array.strides != nullptr && axis-- > 0; stride *= array.shape[axis]) {
      if (array.shape[axis] > 1 && array.strides[axis] != stride) return false;
    }
    return true;
  }

  Describe describe_ = nullptr;
};

}  // namespace halfbyte::python
