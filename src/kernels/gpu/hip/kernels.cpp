// The kernel sets of a HIP build: the generic ones, with hipBLAS for dense products unless `generic` is asked for.
#include "kernels/batched_attention.h"
#include "kernels/gpu/generic/backward.h"
#include "kernels/gpu/generic/delta_net.h"
#include "kernels/gpu/generic/experts.h"
#include "kernels/gpu/generic/generic.h"
#include "kernels/gpu/generic/sparse_attention.h"
#include "kernels/gpu/gpu_kernels.h"
#include "kernels/gpu/hip/hipblas.h"

namespace halfbyte::kernels {
namespace {

class Hip final : public Generic {
  void multiply(Context& ctx, const Tensor& a, const Tensor& b, const Tensor& sums) const override {
    if (!hipblas::try_multiply(ctx, a, b, sums)) Generic::multiply(ctx, a, b, sums);
  }
};

template <class Set>
const Set& one() {
  static const Set kSet;
  return kSet;
}

}  // namespace

const Kernels& gpu_kernels(Tier tier) { return tier == Tier::hip ? one<Hip>() : one<Generic>(); }

std::vector<Library> gpu_libraries() { return {{"hipblas", hipblas::version()}}; }

const BackwardKernels& BackwardKernels::on_gpu(Tier /*tier*/) { return one<GenericBackward>(); }
const BatchedAttention& BatchedAttention::on_gpu(Tier tier) { return on_cpu(tier); }
const DeltaNetKernels& DeltaNetKernels::on_gpu(Tier /*tier*/) { return one<GenericDeltaNet>(); }
const ExpertKernels& ExpertKernels::on_gpu(Tier /*tier*/) { return one<GenericExperts>(); }
const SparseAttentionKernels& SparseAttentionKernels::on_gpu(Tier /*tier*/) { return one<generic::SparseKernels>(); }

}  // namespace halfbyte::kernels
