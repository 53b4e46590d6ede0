#include "core/tensor.h"

#include <cstring>
#include <utility>

#include "core/error.h"

namespace halfbyte {
namespace {

template <class Element>
Tensor from_vector(const std::vector<Element>& values, Shape shape, DType dtype) {
  if (shape.empty()) shape = {static_cast<int64_t>(values.size())};
  Tensor tensor = Tensor::empty(std::move(shape), dtype);
  HB_ASSERT(tensor.size() == static_cast<int64_t>(values.size()));
  if (!values.empty()) std::memcpy(tensor.data(), values.data(), static_cast<size_t>(tensor.bytes()));
  return tensor;
}

}  // namespace

int64_t element_count(const Shape& shape) {
  constexpr int64_t kLimit = int64_t{1} << 56;
  int64_t count = 1;
  for (const int64_t extent : shape) {
    const bool overflows = __builtin_mul_overflow(count, extent, &count);
    require(extent >= 0 && !overflows && count < kLimit, "no tensor can have the shape ", shape);
  }
  return count;
}

Shape squeezed(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

Tensor::Tensor(const Tensor& other) = default;
Tensor::Tensor(Tensor&& other) noexcept = default;
Tensor& Tensor::operator=(const Tensor& other) = default;
Tensor& Tensor::operator=(Tensor&& other) noexcept = default;
Tensor::~Tensor() = default;

Tensor Tensor::empty(Shape shape, DType dtype, Device device) {
  const std::shared_ptr<void> memory = allocate(device, element_count(shape) * element_bytes(dtype));
  return wrap(memory.get(), std::move(shape), dtype, device, memory);
}

Tensor Tensor::zeros(Shape shape, DType dtype, Device device) {
  Tensor tensor = empty(std::move(shape), dtype, device);
  if (device.is_gpu()) {
    gpu::fill_zero(tensor.data(), tensor.bytes(), {});
  } else {
    std::memset(tensor.data(), 0, static_cast<size_t>(tensor.bytes()));
  }
  return tensor;
}

Tensor Tensor::wrap(const void* data, Shape shape, DType dtype, Device device, std::shared_ptr<const void> owner) {
  Tensor tensor;
  tensor.owner_ = std::move(owner);
  tensor.data_ = static_cast<std::byte*>(const_cast<void*>(data));
  tensor.shape_ = std::move(shape);
  tensor.cols_ = 1;
  for (int axis = 1; axis < tensor.rank(); ++axis) tensor.cols_ *= tensor.dim(axis);
  tensor.row_stride_ = tensor.cols_;
  tensor.dtype_ = dtype;
  tensor.device_ = device;
  return tensor;
}

Tensor Tensor::from(const std::vector<float>& values, Shape shape) {
  return from_vector(values, std::move(shape), DType::f32);
}

Tensor Tensor::from(const std::vector<int32_t>& values, Shape shape) {
  return from_vector(values, std::move(shape), DType::i32);
}

Tensor Tensor::slice_rows(int64_t begin, int64_t end) const {
  if (!*this) return *this;
  HB_ASSERT(rank() > 0 && 0 <= begin && begin <= end && end <= rows());
  Tensor view = *this;
  view.data_ = row<std::byte>(begin);
  view.shape_[0] = end - begin;
  return view;
}

Tensor Tensor::slice_cols(int64_t begin, int64_t end) const {
  if (!*this) return *this;
  HB_ASSERT(0 <= begin && begin <= end && end <= cols_);
  Tensor view = *this;
  view.data_ += begin * element_bytes(dtype_);
  view.shape_ = {rows(), end - begin};
  view.cols_ = end - begin;
  return view;
}

Tensor Tensor::reshape(Shape shape) const {
  HB_ASSERT(element_count(shape) == size());
  return reinterpret(dtype_, std::move(shape));
}

Tensor Tensor::reinterpret(DType dtype, Shape shape) const {
  HB_ASSERT(is_contiguous() && element_count(shape) * element_bytes(dtype) <= bytes());
  return wrap(data_, std::move(shape), dtype, device_, owner_);
}

Tensor Tensor::to(Device device) const {
  if (!*this || device == device_) return *this;
  Tensor moved = empty(shape_, dtype_, device);
  copy(*this, moved);
  return moved;
}

Tensor Tensor::to(DType dtype) const {
  if (!*this || dtype == dtype_) return *this;
  const Tensor source = to(Device::cpu());
  const Tensor converted = empty(shape_, dtype);
  const bool whole = source.is_contiguous();
  const int64_t run = whole ? size() : cols_;
  constexpr int64_t kChunk = 4096;
  std::vector<float> values(kChunk);
  for (int64_t r = 0; r < (whole ? 1 : rows()); ++r) {
    for (int64_t done = 0; done < run; done += kChunk) {
      const int64_t count = run - done < kChunk ? run - done : kChunk;
      load_floats(source.row<std::byte>(r) + done * element_bytes(dtype_), dtype_, count, values.data());
      store_floats(values.data(), count, dtype, converted.row<std::byte>(r) + done * element_bytes(dtype));
    }
  }
  return converted.to(device_);
}

Tensor Tensor::clone() const {
  Tensor cloned = empty(shape_, dtype_, device_);
  copy(*this, cloned);
  return cloned;
}

std::vector<float> Tensor::floats() const {
  const Tensor host = to(Device::cpu());
  std::vector<float> values(static_cast<size_t>(size()));
  for (int64_t r = 0; r < rows(); ++r) load_floats(host.row(r), dtype_, cols_, values.data() + r * cols_);
  return values;
}

void copy(const Tensor& source, const Tensor& target, const gpu::Stream& stream) {
  const bool whole = source.is_contiguous() && target.is_contiguous();
  HB_ASSERT(source.dtype() == target.dtype() && source.size() == target.size());
  HB_ASSERT(whole || source.rows() == target.rows());
  if (source.size() == 0) return;
  const int64_t width = element_bytes(source.dtype());
  const int64_t rows = whole ? 1 : source.rows();
  const int64_t row_bytes = source.bytes() / rows;
  if (source.device().is_gpu() || target.device().is_gpu()) {
    gpu::select((target.device().is_gpu() ? target : source).device().gpu_index);
    gpu::copy({target.data(), target.row_stride() * width, source.data(), source.row_stride() * width, row_bytes, rows},
              stream);
    return;
  }
  for (int64_t r = 0; r < rows; ++r) std::memcpy(target.row(r), source.row(r), static_cast<size_t>(row_bytes));
}

Tensor join_rows(const std::vector<Tensor>& parts) {
  HB_ASSERT(!parts.empty() && parts[0].rank() > 0);
  if (parts.size() == 1) return parts[0];
  Shape shape = parts[0].shape();
  shape[0] = 0;
  for (const Tensor& part : parts) shape[0] += part.rows();
  Tensor joined = Tensor::empty(shape, parts[0].dtype(), parts[0].device());
  int64_t begin = 0;
  for (const Tensor& part : parts) {
    copy(part, joined.slice_rows(begin, begin + part.rows()));
    begin += part.rows();
  }
  return joined;
}

}  // namespace halfbyte
