// The operands of block-sparse attention on tensor cores, for Hopper's kernel and that of other GPUs.
#pragma once

#include "kernels/gpu/generic/block_sparse.h"
#include "kernels/gpu/sm80/quantized_attention.h"

namespace halfbyte::kernels::sm80 {

/// `block_records.cuh` has the layouts.
struct BlockOperands {
  Tensor queries{};  ///< [heads, query blocks] of `QueryRecord`
  Tensor keys{};     ///< [key heads, key blocks + records of means] of `KeyRecord`
  ValueRange v_range{};
  generic::BlockLists lists{};
};

/// `generic::multiply_means` on tensor cores, for heads of 128.
void multiply_means(Context& ctx, const generic::MeansGemm& gemm);

/// Transforms, gathers, averages and rounds bf16 heads of 128 in one pass, and routes them.
BlockOperands prepare_blocks(Context& ctx, const Heads& heads, const AttentionOptions& options);

}  // namespace halfbyte::kernels::sm80
