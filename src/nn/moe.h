#pragma once

#include <optional>
#include <vector>

#include "nn/expert_linear.h"
#include "nn/expert_lora.h"
#include "nn/linear.h"
#include "nn/probe.h"
#include "nn/tensor_table.h"

namespace halfbyte::nn {

/// From headers. `specs` is one stack, or else `parts` layers of one shape for each expert in turn.
ExpertSource describe_experts(Context& ctx, const io::Checkpoint& checkpoint,
                              const std::vector<const TensorSpec*>& specs, int64_t parts);

/// A mixture of SwiGLU experts: y = shared(x) + sum over the chosen experts e of weight[e] * expert_e(x). Its stages:
///
///   expert_choices  i32 [tokens, experts per token]   may be replaced
///   router          f32 [tokens, experts]             dense view of the weights; 0 for an expert that is not chosen
///   moe_out         [tokens, hidden]
struct Moe {
  Linear gate;  ///< gives the router's logits
  Router router;
  ExpertLinear gate_up;
  ExpertLinear down;
  Linear shared_gate_up{};  ///< empty without a shared expert
  Linear shared_down{};
  ExpertSwiglu swiglu{};
  bool gates_shared = false;  ///< `gate` has one more output, whose sigmoid scales the shared expert
  std::optional<ExpertLora> gate_up_lora{};
  std::optional<ExpertLora> down_lora{};

  /// x: [tokens, hidden].  ids: i32 [tokens], read only by a router with a table.
  Tensor forward(Context& ctx, const Tensor& x, const Tensor& ids, const Probe& probe) const;
  /// base + y, for a router without a table.
  Tensor add_to(Context& ctx, const Tensor& base, const RowSource& x, const Probe& probe) const;
};

}  // namespace halfbyte::nn
