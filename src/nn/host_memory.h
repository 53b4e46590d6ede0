#pragma once

#include "core/tensor.h"

namespace halfbyte::nn {

/// Uninitialised u8 [bytes] on the host, which `device` can copy at full speed.
Tensor host_memory_for(Device device, int64_t bytes);

}  // namespace halfbyte::nn
