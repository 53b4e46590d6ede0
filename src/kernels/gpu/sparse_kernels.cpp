#include "kernels/gpu/sm90/sparse_attention.h"
#include "kernels/with_sm90.h"

namespace halfbyte::kernels {

const SparseAttentionKernels& SparseAttentionKernels::on_gpu(Tier tier) {
  static const generic::SparseKernels kGeneric;
  static const sm80::SparseKernels kSm80;
  if constexpr (kWithSm90) {
    static const sm90::SparseKernels kSm90;
    if (tier == Tier::sm90) return kSm90;
  }
  return tier == Tier::generic ? kGeneric : kSm80;
}

}  // namespace halfbyte::kernels
