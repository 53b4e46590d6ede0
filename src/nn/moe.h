#pragma once

#include <cmath>
#include <string>
#include <vector>

#include "io/checkpoint.h"
#include "nn/expert_linear.h"
#include "nn/linear.h"
#include "nn/probe.h"

namespace halfbyte::nn {

/// The layers `names` of a checkpoint, `parts` for each expert in turn and each [rows, cols], from their headers.
ExpertSource describe_experts(Context& ctx, const io::Checkpoint& checkpoint, const std::vector<std::string>& names,
                              int64_t parts, int64_t rows, int64_t cols);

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
  float swiglu_limit = INFINITY;

  /// x: [tokens, hidden].  ids: i32 [tokens], read only by a router with a table.
  Tensor forward(Context& ctx, const Tensor& x, const Tensor& ids, const Probe& probe) const;
};

}  // namespace halfbyte::nn
