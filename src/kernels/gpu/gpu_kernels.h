#pragma once

#include "kernels/kernels.h"
#include "kernels/tiers.h"

namespace halfbyte::kernels {

const Kernels& gpu_kernels(Tier tier);

}  // namespace halfbyte::kernels
