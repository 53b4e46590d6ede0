// GEMMs of a few bf16 rows, which a block holds in shared memory while strips of 16 weight rows stream past them.
// An output's bits depend on its weights' format and width alone, so they are the same in any batch and any kernel.
#pragma once

#include <optional>

#include "core/context.h"
#include "kernels/experts.h"

namespace halfbyte::kernels::sm80 {

constexpr int kStripRows = 16;
/// The rows of x in one MMA.
constexpr int kMostStagedRows = 8;
/// Four such rows fit a consumer GPU's shared memory beside the weights.
constexpr int kMostStripCols = 5120;

enum class StripFormat : uint8_t { nvfp4, mxfp4, e4m3, bf16 };

/// Nothing if the kernels cannot read `w`, which may lack its tensors.
std::optional<StripFormat> strip_format(const QuantMatrix& w);

/// For at most `kMostStagedRows` rows. With SwiGLU, gate and value are whole strips. Weights that `are_stored`, and not
/// an earlier kernel's result, start to load while that kernel runs.
void strip_gemm(Context& ctx, const SourceGemm& gemm, bool are_stored);
bool can_stage(const RowSource& source);

/// Up to this mean, few experts have more pairs than one MMA takes.
inline bool has_few_pairs(int64_t pairs, int64_t experts) { return pairs <= 4 * experts; }

/// Beyond this many, a block's start costs more than in `expert_gemm.cu`, whose blocks are smaller. It covers
/// the most drafts with ten experts each, whose bits must be those of single steps.
constexpr int kMostStripPairs = 10 * kMostStagedRows;

/// Returns false, having done nothing, for experts that the kernels cannot read.
bool try_strip_experts(Context& ctx, const ExpertGemm& gemm);

}  // namespace halfbyte::kernels::sm80
