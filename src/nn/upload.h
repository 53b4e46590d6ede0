// Weights from the host to the device at the speed of the bus. A plain copy from a mapped file runs at that of one
// core.
#pragma once

#include <vector>

#include "core/context.h"

namespace halfbyte::nn {

/// `Context::copy`, with every thread of the context feeding a few page-locked buffers. `source` is free on return.
void upload(Context& ctx, const Tensor& source, const Tensor& target);

/// `source` in the arena; itself if it is absent or on the context's device already.
Tensor upload(Context& ctx, const Tensor& source);

/// Replaces each of `tensors` by the above.
void upload_all(Context& ctx, const std::vector<Tensor*>& tensors);

}  // namespace halfbyte::nn
