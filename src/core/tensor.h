#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "core/device.h"
#include "core/dtype.h"
#include "core/gpu.h"

namespace halfbyte {

using Shape = std::vector<int64_t>;

int64_t element_count(const Shape& shape);
/// Without the axes of extent 1, which move no byte, and which writers differ in keeping.
Shape squeezed(Shape shape);

/// A shared handle to row-major elements on one device. Copies and views share the memory, and `const` guards the
/// handle alone. Elements are contiguous within a row (all axes but the first); rows may lie further apart.
/// A default-constructed tensor is absent, and tests false.
class Tensor {
 public:
  Tensor() = default;
  // Not inline: expanding these wherever a tensor is passed on would take much of the time to compile.
  Tensor(const Tensor& other);
  Tensor(Tensor&& other) noexcept;
  Tensor& operator=(const Tensor& other);
  Tensor& operator=(Tensor&& other) noexcept;
  ~Tensor();

  static Tensor empty(Shape shape, DType dtype, Device device = {});
  static Tensor zeros(Shape shape, DType dtype, Device device = {});
  /// A view of memory that `owner` keeps alive.
  static Tensor wrap(const void* data, Shape shape, DType dtype, Device device, std::shared_ptr<const void> owner);
  /// A host copy of `values`: a vector, unless `shape` says otherwise.
  static Tensor from(const std::vector<float>& values, Shape shape = {});
  static Tensor from(const std::vector<int32_t>& values, Shape shape = {});

  explicit operator bool() const { return data_ != nullptr; }
  const Shape& shape() const { return shape_; }
  DType dtype() const { return dtype_; }
  Device device() const { return device_; }
  int rank() const { return static_cast<int>(shape_.size()); }
  int64_t dim(int axis) const { return shape_.at(static_cast<size_t>(axis)); }
  int64_t rows() const { return shape_.empty() ? 1 : shape_[0]; }
  int64_t cols() const { return cols_; }
  int64_t size() const { return rows() * cols_; }
  int64_t bytes() const { return size() * element_bytes(dtype_); }
  /// Elements from the start of one row to the start of the next.
  int64_t row_stride() const { return row_stride_; }
  bool is_contiguous() const { return row_stride_ == cols_ || rows() <= 1; }

  /// Null for an absent tensor.
  template <class Element = void>
  Element* data() const {
    return reinterpret_cast<Element*>(data_);
  }
  template <class Element = void>
  Element* row(int64_t index) const {
    return reinterpret_cast<Element*>(data_ + index * row_stride_ * element_bytes(dtype_));
  }

  Tensor slice_rows(int64_t begin, int64_t end) const;
  /// A matrix of the columns `begin` to `end` of every row. Both slices pass an absent tensor through.
  Tensor slice_cols(int64_t begin, int64_t end) const;
  Tensor reshape(Shape shape) const;
  /// The same bytes under another type and shape. They may be fewer than this tensor's.
  Tensor reinterpret(DType dtype, Shape shape) const;

  /// These wait for the device, so they have no place inside a step. `to` returns this very tensor when nothing
  /// would change, and passes an absent one through.
  Tensor to(Device device) const;
  Tensor to(DType dtype) const;
  Tensor clone() const;
  std::vector<float> floats() const;

 private:
  std::shared_ptr<const void> owner_;
  std::byte* data_ = nullptr;
  Shape shape_;
  int64_t cols_ = 0;
  int64_t row_stride_ = 0;
  DType dtype_ = DType::f32;
  Device device_;
};

/// Copies between tensors of one type and size on any devices: in order on `stream`, or at once without one.
void copy(const Tensor& source, const Tensor& target, const gpu::Stream& stream = {});

/// The rows of all `parts`, one after another, on the first one's device.
Tensor join_rows(const std::vector<Tensor>& parts);

}  // namespace halfbyte
