// Checks that operations share. Each error names the operation and the operand.
#pragma once

#include <string_view>

#include "core/context.h"

namespace halfbyte::ops {

class Checks {
 public:
  Checks(Context& ctx, std::string_view operation) : ctx_(ctx), operation_(operation) {}

  /// A matrix of f32 or bf16.
  void activations(std::string_view name, const Tensor& tensor) const;
  /// That, or one of f16 where the kernels `offer_f16`.
  void activations_or_f16(std::string_view name, const Tensor& tensor) const;
  /// `rows` may be `kAny`.
  void matrix(std::string_view name, const Tensor& tensor, DType dtype, int64_t rows, int64_t cols) const;
  void vector(std::string_view name, const Tensor& tensor, DType dtype, int64_t size) const;
  void on_device(std::string_view name, const Tensor& tensor) const;

  static constexpr int64_t kAny = -1;

 private:
  Context& ctx_;
  std::string_view operation_;
};

}  // namespace halfbyte::ops
