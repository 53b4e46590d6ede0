// Stages of attention that exist only inside the cache or a kernel, rebuilt on the host for a probe that wants them.
#pragma once

#include <string_view>

#include "kernels/indexed_attention.h"
#include "nn/probe.h"

namespace halfbyte::models::deepseek_v4 {

/// Shows the step's window rows as "kv", and stores their replacement if there is one.
void watch_window(Context& ctx, const nn::Probe& probe, const CacheUpdate& update, const VisibleRows& visible);

/// Likewise for the rows of `compressor` that the step has closed.
void watch_closed_rows(Context& ctx, const nn::Probe& probe, std::string_view stage, const TokenPositions& places,
                       const Compressor& compressor);

/// Shows "index_scores".
void watch_scores(Context& ctx, const nn::Probe& probe, const IndexQuery& query);

/// Shows `choices` as "index_mask".
void watch_mask(Context& ctx, const nn::Probe& probe, const Tensor& choices, const Tensor& spans);

}  // namespace halfbyte::models::deepseek_v4
