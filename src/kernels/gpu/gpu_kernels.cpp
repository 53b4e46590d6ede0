#include "kernels/gpu/gpu_kernels.h"

#include "kernels/gpu/sm90/sm90.h"

namespace halfbyte::kernels {

const Kernels& gpu_kernels(KernelSet set, const gpu::Properties& card) {
  static const Generic kGeneric;
  static const Sm80 kSm80;
  static const Sm90 kSm90;
  if (set == KernelSet::generic) return kGeneric;
  if (set == KernelSet::best && card.capability == 90) return kSm90;
  return kSm80;
}

}  // namespace halfbyte::kernels
