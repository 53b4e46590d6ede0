#pragma once

#include "kernels/kernels.h"

namespace halfbyte::kernels {

/// `best` takes the widest instruction set of this processor; the others take plain C++.
const Kernels& cpu_kernels(KernelSet set);

}  // namespace halfbyte::kernels
