// Checks that operations share. Each error names the operation and the operand.
#pragma once

#include <string_view>

#include "core/context.h"

namespace halfbyte::ops {

class Checks {
 public:
  Checks(const Context& ctx, std::string_view operation) : device_(ctx.device()), operation_(operation) {}

  /// A matrix of f32 or bf16.
  void activations(std::string_view name, const Tensor& tensor) const;
  /// `rows` may be `kAny`.
  void matrix(std::string_view name, const Tensor& tensor, DType dtype, int64_t rows, int64_t cols) const;
  void vector(std::string_view name, const Tensor& tensor, DType dtype, int64_t size) const;
  void on_device(std::string_view name, const Tensor& tensor) const;

  static constexpr int64_t kAny = -1;

 private:
  Device device_;
  std::string_view operation_;
};

}  // namespace halfbyte::ops
