#pragma once

#include "kernels/operands.h"
#include "nn/probe.h"

namespace halfbyte::nn {

/// Transforms q and k, as the stages "q" and "k", and appends k and v to the cache. Returns the attention of the last
/// `wanted` rows, which is absent if there are none. It may overwrite the heads.
Tensor attend_to_cache(Context& ctx, const Probe& probe, const AttentionStep& step, int64_t wanted);

}  // namespace halfbyte::nn
