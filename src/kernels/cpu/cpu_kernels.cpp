#include "kernels/cpu/cpu_kernels.h"

#include "kernels/reference/reference.h"

namespace halfbyte::kernels {

const Kernels& cpu_kernels(KernelSet /*set*/) {
  static const Reference kReference;
  return kReference;
}

}  // namespace halfbyte::kernels
