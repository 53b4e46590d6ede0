// Tensors, JSON and progress callbacks, between Python and C++.
#include <nanobind/ndarray.h>

#include <algorithm>
#include <array>
#include <vector>

#include "bindings.h"

namespace halfbyte::python {
namespace {

using Code = nb::dlpack::dtype_code;
using Array = nb::ndarray<nb::ro>;

struct TypePair {
  DType dtype;
  Code code;

  nb::dlpack::dtype dlpack() const {
    return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * element_bytes(dtype)), 1};
  }
};

// The first match wins, so the 8-bit floats leave as bytes, which every library reads.
constexpr auto kTypes = std::to_array<TypePair>({
    {DType::f32, Code::Float},
    {DType::bf16, Code::Bfloat},
    {DType::f16, Code::Float},
    {DType::f64, Code::Float},
    {DType::i8, Code::Int},
    {DType::i16, Code::Int},
    {DType::i32, Code::Int},
    {DType::i64, Code::Int},
    {DType::u8, Code::UInt},
    {DType::e4m3, Code::UInt},
    {DType::e5m2, Code::UInt},
    {DType::e8m0, Code::UInt},
    {DType::e4m3, Code::Float8_E4M3FN},
    {DType::e5m2, Code::Float8_E5M2},
    {DType::e8m0, Code::Float8_E8M0FNU},
});

bool is_column_slice(const Array& array) {
  return array.ndim() == 2 && array.stride(1) == 1 && array.stride(0) > static_cast<int64_t>(array.shape(1));
}

bool is_contiguous(const Array& array) {
  int64_t stride = 1;
  for (size_t axis = array.ndim(); axis-- > 0; stride *= static_cast<int64_t>(array.shape(axis))) {
    if (array.shape(axis) > 1 && array.stride(axis) != stride) return false;
  }
  return true;
}

int gpu_device_type() {
  return gpu::platform() == gpu::Platform::hip ? nb::device::rocm::value : nb::device::cuda::value;
}

}  // namespace

bool from_python(nb::handle source, Tensor& tensor) {
  if (source.is_none()) return true;
  Array array;
  if (!nb::try_cast(source, array)) return false;
  // A bare DLPack capsule can be taken only once.
  if (!is_column_slice(array) && !is_contiguous(array))
    array = Array(nb::cast<nb::ndarray<nb::ro, nb::c_contig>>(source));
  const auto* type =
      std::find_if(kTypes.begin(), kTypes.end(), [&](const TypePair& pair) { return pair.dlpack() == array.dtype(); });
  const bool is_gpu = array.device_type() == gpu_device_type();
  const bool is_host =
      array.device_type() == nb::device::cpu::value || array.device_type() == nb::device::cuda_host::value;
  if (type == kTypes.end() || !(is_gpu || is_host)) return false;

  Shape shape(array.shape_ptr(), array.shape_ptr() + array.ndim());
  const int64_t cols = array.ndim() == 2 ? shape[1] : 0;
  if (is_column_slice(array)) shape[1] = array.stride(0);
  tensor = Tensor::wrap(array.data(), shape, type->dtype, is_gpu ? Device::gpu(array.device_id()) : Device::cpu(),
                        std::make_shared<Array>(array));
  if (is_column_slice(array)) tensor = tensor.slice_cols(0, cols);
  return true;
}

nb::object to_python(const Tensor& tensor) {
  if (!tensor) return nb::none();
  const std::vector<size_t> shape(tensor.shape().begin(), tensor.shape().end());
  std::vector<int64_t> strides(shape.size(), 1);
  for (int axis = tensor.rank() - 2; axis >= 0; --axis) {
    strides[axis] = axis == 0 ? tensor.row_stride() : strides[axis + 1] * tensor.dim(axis + 1);
  }
  const auto* type =
      std::find_if(kTypes.begin(), kTypes.end(), [&](const TypePair& pair) { return pair.dtype == tensor.dtype(); });
  const nb::capsule owner(new Tensor(tensor), [](void* kept) noexcept { delete static_cast<Tensor*>(kept); });
  const Device device = tensor.device();
  if (!device.is_gpu() && tensor.dtype() != DType::bf16) {
    return nb::cast(
        nb::ndarray<nb::numpy>(tensor.data(), shape.size(), shape.data(), owner, strides.data(), type->dlpack()));
  }
  return nb::cast(nb::ndarray<nb::array_api>(
      tensor.data(), shape.size(), shape.data(), owner, strides.data(), type->dlpack(),
      device.is_gpu() ? gpu_device_type() : nb::device::cpu::value, std::max(device.gpu_index, 0)));
}

bool from_python(nb::handle source, Json& json) {
  json = Json::parse(nb::cast<std::string>(nb::module_::import_("json").attr("dumps")(source)), "argument");
  return true;
}

nb::object to_python(const Json& json) {
  const std::string text = json.dump();
  return nb::module_::import_("json").attr("loads")(nb::bytes(text.data(), text.size()));
}

bool from_python(nb::handle source, Progress& progress) {
  progress = [source](int64_t done, int64_t total) {
    const nb::gil_scoped_acquire gil;
    check_signals();
    if (!source.is_none()) source(done, total);
  };
  return source.is_none() || PyCallable_Check(source.ptr()) != 0;
}

void check_signals() {
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

}  // namespace halfbyte::python
