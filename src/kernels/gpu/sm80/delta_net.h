// The delta net's kernels for bf16, heads of 128 and four taps, which every released Qwen3.5 has.
#pragma once

#include "kernels/delta_net.h"

#include "kernels/gpu/sm80/sm80.h"

namespace halfbyte::kernels::sm80 {

constexpr int kDeltaHeadDim = 128;
constexpr int kDeltaTaps = 4;
constexpr int kMostTentativeRows = 8;

/// Each row is of another sequence, or all are tentative. The gates are bf16, and x has whole 16-byte pieces.
void delta_step(Context& ctx, const DeltaNetCall& call, const Tensor& x);

/// The rows are one run.
void convolve_run(Context& ctx, const DeltaNetCall& call, const Tensor& convolved);

ChunkRelations relate_chunks(Context& ctx, const DeltaNetCall& call, const Tensor& convolved, const Tensor& gates);
void scan_chunks(Context& ctx, const DeltaNetCall& call, const Tensor& convolved, const ChunkRelations& relations);

}  // namespace halfbyte::kernels::sm80
