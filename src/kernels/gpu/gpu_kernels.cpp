#include "kernels/gpu/gpu_kernels.h"

#include "kernels/gpu/sm90/sm90.h"

namespace halfbyte::kernels {

const Kernels& gpu_kernels(Tier tier) {
  static const Generic kGeneric;
  static const Sm80 kSm80;
  static const Sm90 kSm90;
  if (tier == Tier::generic) return kGeneric;
  if (tier == Tier::sm90) return kSm90;
  return kSm80;
}

}  // namespace halfbyte::kernels
