#pragma once

#include <cstdint>
#include <vector>

#include "nn/adapter.h"
#include "nn/expert_linear.h"

namespace halfbyte::nn {

/// A LoRA for each expert of an `ExpertLinear`, run as two more grouped GEMMs on the unquantised input. It never
/// streams.
class ExpertLora {
 public:
  /// `updates` has those of each expert, which may be none, for weights [outputs, inputs]. They are no LoKrs.
  ExpertLora(Context& ctx, std::vector<std::vector<LowRank>> updates, int64_t outputs, int64_t inputs)
      : ExpertLora(ctx, join(std::move(updates), outputs, inputs, ctx.dtype())) {}

  int64_t bytes() const { return down_.bytes() + up_.bytes(); }
  /// Adds (x down^T) up^T to y, the base layer's output for x.
  void add_to(Context& ctx, const Tensor& y, const Tensor& x, const Dispatch& dispatch) const;

 private:
  /// One LoRA for each expert, all of the same rank.
  static std::vector<Lora> join(std::vector<std::vector<LowRank>> updates, int64_t outputs, int64_t inputs,
                                DType dtype);
  ExpertLora(Context& ctx, const std::vector<Lora>& loras);

  ExpertLinear down_;
  ExpertLinear up_;
};

}  // namespace halfbyte::nn
