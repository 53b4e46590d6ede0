// What the calibrated quantiser is built from. Every matrix may be a slice of a larger one.
#pragma once

#include "core/context.h"
#include "kernels/solver.h"

namespace halfbyte::ops {

/// a b^T in f32, for two matrices of f32 or two of bf16.
Tensor multiply(Context& ctx, const Tensor& a, const Tensor& b);

/// The matrix that `gather` describes, computed in f32. It goes to `out` if that is given, which may be the base, and
/// otherwise to a new tensor of f32. The caller keeps the indices inside x.
Tensor gather(Context& ctx, const Gather& gather, Tensor out = {});

/// target += scale * x.
void add_scaled(Context& ctx, const Tensor& target, const Tensor& x, float scale = 1);

/// f32 [rows, 2]: each row's sum of squares, and its largest magnitude.
Tensor row_norms(Context& ctx, const Tensor& x);

/// Rounds each row w to FP4 values q so that |(w - q) L + carried|^2 is small, for the lower triangular L = `factor`:
/// GPTQ's error feedback, from the last column to the first. Each block tries all its `ScaleCandidates` under that
/// feedback, and keeps the one that adds least to the loss.
void round_panel(Context& ctx, const Panel& panel);

}  // namespace halfbyte::ops
