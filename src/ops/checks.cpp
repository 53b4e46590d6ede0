#include "ops/checks.h"

#include "core/error.h"
#include "kernels/backend.h"

namespace halfbyte::ops {

void Checks::activations(std::string_view name, const Tensor& tensor) const {
  on_device(name, tensor);
  if (tensor.rank() == 2 && tensor.cols() > 0 && (tensor.dtype() == DType::f32 || tensor.dtype() == DType::bf16))
    return;
  fail(operation_, ": ", name, " is ", name_of(tensor.dtype()), " ", tensor.shape(), ", not a matrix of f32 or bf16");
}

void Checks::activations_or_f16(std::string_view name, const Tensor& tensor) const {
  if (tensor.dtype() != DType::f16 || tensor.rank() != 2 || !kernels::backend(ctx_).offers_f16(ctx_))
    activations(name, tensor);
  on_device(name, tensor);
}

void Checks::matrix(std::string_view name, const Tensor& tensor, DType dtype, int64_t rows, int64_t cols) const {
  on_device(name, tensor);
  if (tensor.dtype() == dtype && (rows == kAny || tensor.rows() == rows) && tensor.cols() == cols) return;
  fail(operation_, ": ", name, " is ", name_of(tensor.dtype()), " ", tensor.shape(), ", but ", name_of(dtype), " ",
       Shape{rows == kAny ? tensor.rows() : rows, cols}, " is needed");
}

void Checks::vector(std::string_view name, const Tensor& tensor, DType dtype, int64_t size) const {
  on_device(name, tensor);
  if (tensor.dtype() == dtype && tensor.size() == size && tensor.is_contiguous()) return;
  fail(operation_, ": ", name, " is ", name_of(tensor.dtype()), " ", tensor.shape(), ", but a contiguous ",
       name_of(dtype), " [", size, "] is needed");
}

void Checks::on_device(std::string_view name, const Tensor& tensor) const {
  if (!tensor) fail(operation_, ": ", name, " is missing");
  if (tensor.device() != ctx_.device())
    fail(operation_, ": ", name, " is on ", name_of(tensor.device()), ", not on ", name_of(ctx_.device()));
}

}  // namespace halfbyte::ops
