#pragma once

#include "kernels/kernels.h"

namespace halfbyte::kernels {

const Kernels& gpu_kernels(KernelSet set, const gpu::Properties& card);

}  // namespace halfbyte::kernels
