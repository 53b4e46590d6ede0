// Whole linear layers on the host: what they amount to, and their shares among tensor-parallel ranks.
#pragma once

#include <cstdint>
#include <vector>

#include "formats/quant_matrix.h"

namespace halfbyte {

/// The f32 matrix D with y = x D^T + bias: dequantised, with any `pre_quant_scale` or rotation folded in.
Tensor effective_weight(const LinearWeights& layer, ThreadPool& threads);

/// Rank `index` of `count`.
struct Rank {
  int64_t index = 0;
  int64_t count = 1;
};

/// The rank's equal share of the outputs, which keep their bits. A layer that stacks several projections, such as q, k
/// and v, gives their rows as `sections`, and each is shared out by itself. A rotation stays whole.
LinearWeights split_outputs(const LinearWeights& layer, Rank rank, ThreadPool& threads,
                            std::vector<int64_t> sections = {});

/// The rank's equal share of the inputs, which must be whole blocks and rotation groups. The ranks' outputs are to be
/// summed, so only the first has the bias. No weight is rounded again.
LinearWeights split_inputs(const LinearWeights& layer, Rank rank, ThreadPool& threads);

}  // namespace halfbyte
