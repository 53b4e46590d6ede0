// The backends of a HIP build: the generic one, with hipBLAS for dense GEMMs unless `generic` is asked for.
#include "kernels/gpu/generic/generic.h"
#include "kernels/gpu/hip/hipblas.h"

namespace halfbyte::kernels {
namespace {

class Hip final : public Generic {
  void multiply(Context& ctx, const Tensor& a, const Tensor& b, const Tensor& sums) const override {
    if (!hipblas::try_multiply(ctx, a, b, sums)) Generic::multiply(ctx, a, b, sums);
  }
};

}  // namespace

const Backend& gpu_backend(Tier tier) {
  static const Generic kGeneric;
  static const Hip kHip;
  return tier == Tier::hip ? kHip : kGeneric;
}

std::vector<Library> gpu_libraries() { return {{"hipblas", hipblas::version()}}; }

}  // namespace halfbyte::kernels
