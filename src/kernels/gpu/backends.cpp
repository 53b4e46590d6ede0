#include "kernels/gpu/sm100/sm100.h"
#include "kernels/gpu/sm80/cublas.h"
#include "kernels/gpu/sm90/sm90.h"

namespace halfbyte::kernels {

const Backend& gpu_backend(Tier tier) {
  static const Generic kGeneric;
  static const Sm80 kSm80;
  static const Sm100 kSm100;
  if (tier == Tier::generic) return kGeneric;
  if constexpr (kWithSm90) {
    static const Sm90 kSm90;
    if (tier == Tier::sm90) return kSm90;
  }
  if (tier == Tier::sm100) return kSm100;
  return kSm80;
}

std::vector<Library> gpu_libraries() { return {{"cublaslt", cublas::version()}}; }

}  // namespace halfbyte::kernels
