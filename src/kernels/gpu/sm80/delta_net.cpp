#include "kernels/gpu/sm80/delta_net.h"

#include "kernels/gpu/alignment.h"
#include "kernels/gpu/generic/delta_net.h"
#include "kernels/with_sm90.h"

namespace halfbyte::kernels {
namespace {

bool is_tuned_for(const DeltaNetCall& call) {
  const DeltaNetSizes& sizes = call.weights.sizes;
  return sizes.key_dim == sm80::kDeltaHeadDim && sizes.value_dim == sm80::kDeltaHeadDim &&
         sizes.taps == sm80::kDeltaTaps && call.qkv.dtype() == DType::bf16 && is_aligned(call.qkv);
}

class Sm80DeltaNet final : public GenericDeltaNet {
 public:
  void convolve(Context& ctx, const DeltaNetCall& call, const Tensor& convolved) const override {
    if (is_tuned_for(call) && call.runs() == 1) return sm80::convolve_run(ctx, call, convolved);
    GenericDeltaNet::convolve(ctx, call, convolved);
  }

  void apply_rule(Context& ctx, const DeltaNetCall& call, const Tensor& convolved, const Tensor& gates) const override {
    if (!is_tuned_for(call) || call.runs() > 1) return GenericDeltaNet::apply_rule(ctx, call, convolved, gates);
    auto scan = sm80::scan_chunks;
    if constexpr (kWithSm90) {
      if (tier_of(ctx) == Tier::sm90) scan = sm90::scan_chunks;
    }
    scan(ctx, call, convolved, sm80::relate_chunks(ctx, call, convolved, gates));
  }

  bool try_step(Context& ctx, const DeltaNetCall& call, const Tensor& x) const override {
    const Tensor& gates = call.weights.gates.codes;
    if (!is_tuned_for(call) || call.run_rows() > 1 || gates.dtype() != DType::bf16 || !is_aligned(gates) ||
        !is_aligned(x))
      return false;
    sm80::delta_step(ctx, call, x);
    return true;
  }
};

}  // namespace

const DeltaNetKernels& DeltaNetKernels::on_gpu(Tier tier) {
  static const GenericDeltaNet kGeneric;
  static const Sm80DeltaNet kSm80;
  return tier == Tier::generic ? kGeneric : kSm80;
}

}  // namespace halfbyte::kernels
