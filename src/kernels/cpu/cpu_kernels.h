#pragma once

#include "kernels/kernels.h"

namespace halfbyte::kernels {

/// Threads and SIMD, in the instruction set that `instruction_sets.h` picks for each context.
const Kernels& cpu_kernels();

}  // namespace halfbyte::kernels
