// A mixture of experts, in steps. The routing stays on the device, so a recorded step can hold all of them.
#pragma once

#include "kernels/experts.h"

namespace halfbyte::ops {

/// With s = sqrt(softplus(logits)), the chosen experts and their weights s / sum(s chosen) * scale.
/// logits: f32 [rows, experts].  ids: i32 [rows], read only for a table; without them, row i takes entry i.
Routing route(Context& ctx, const Tensor& logits, const Router& router, const Tensor& ids = {});

ExpertGroups group_by_expert(Context& ctx, const Routing& routing, int64_t experts);

/// Fills `w.views`, after any change to its matrices. It may be allocated already.
void publish(Context& ctx, ExpertMatrices& w);

/// Row p of `out` becomes `ops::linear` of pair p's row of x with the matrices of its expert, side by side.
/// Any recipe but int8-hadamard will do. A pair's bits do not depend on which other experts are present.
void expert_gemm(Context& ctx, const ExpertGemm& gemm);

/// silu(min(gate, limit)) * clamp(value, -limit, limit) for x = [gate | value], with SwiGLU's roundings.
Tensor clamped_swiglu(Context& ctx, const Tensor& x, float limit);

/// `shared` plus each row's pairs of `outputs` times their weights: in f32, in the order of the choices, rounded once.
Tensor combine_experts(Context& ctx, const Tensor& outputs, const Routing& routing, const Tensor& shared);

}  // namespace halfbyte::ops
