// A mixture of experts, in steps. The routing stays on the device, so a recorded step can hold all of them.
#pragma once

#include "kernels/experts.h"

namespace halfbyte::ops {

/// With s = sqrt(softplus(logits)) or exp(logits), the chosen experts and their weights s / sum(s) * scale.
/// logits: f32 [rows, experts].  ids: i32 [rows], read only for a table; without them, row i takes entry i.
Routing route(Context& ctx, const Tensor& logits, const Router& router, const Tensor& ids = {});

ExpertGroups group_by_expert(Context& ctx, const Routing& routing, int64_t experts);

/// Fills `w.views`, after any change to its matrices. It may be allocated already.
void publish(Context& ctx, ExpertMatrices& w);

/// Row p of `out` becomes `ops::linear` of pair p's row of x with the matrices and biases of its expert, side by side.
/// Any recipe but int8-hadamard will do. A pair's bits do not depend on which other experts are present.
void expert_gemm(Context& ctx, const ExpertGemm& gemm);

/// `rule` for each gate and value of x, with SwiGLU's roundings.
Tensor clamped_swiglu(Context& ctx, const Tensor& x, const ExpertSwiglu& rule);

/// `shared` plus each row's pairs of `outputs` times their weights: in f32, in the order of the choices, rounded once.
/// With `shared_gate`, f32 [rows, 1], `shared` is first multiplied by its sigmoid.
Tensor combine_experts(Context& ctx, const Tensor& outputs, const Routing& routing, const Tensor& shared,
                       const Tensor& shared_gate = {});

/// All of the above and the residual, with their bits, in fewer launches. Returns false, having done nothing, unless
/// there are kernels for these operands, which need few rows.
bool try_mix_experts(Context& ctx, const ExpertMix& mix);

}  // namespace halfbyte::ops
