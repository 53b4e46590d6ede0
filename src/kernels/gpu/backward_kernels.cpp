#include <algorithm>

#include "kernels/gpu/alignment.h"
#include "kernels/gpu/generic/backward.h"
#include "kernels/with_sm90.h"

namespace halfbyte::kernels {
namespace {

bool suits_tensor_cores(const Heads& heads, std::initializer_list<Tensor> others) {
  return heads.q.dtype() == DType::bf16 && heads.head_dim == kTunedHeadDim && is_aligned(heads.q) &&
         is_aligned(heads.k) && is_aligned(heads.v) && std::ranges::all_of(others, is_aligned);
}

template <auto kForward, auto kBackward>
class TunedBackward final : public GenericBackward {
 public:
  void attend(Context& ctx, const Heads& heads, const Attended& result) const override {
    if (!suits_tensor_cores(heads, {result.out})) return GenericBackward::attend(ctx, heads, result);
    kForward(ctx, heads, result);
  }

  void attention_backward(Context& ctx, const Heads& heads, const Attended& attended, const Tensor& d_out,
                          const Heads& gradients) const override {
    if (!suits_tensor_cores(heads, {d_out, gradients.q, gradients.k, gradients.v}))
      return GenericBackward::attention_backward(ctx, heads, attended, d_out, gradients);
    kBackward(ctx, {heads, d_out, generic::query_statistics(ctx, attended, d_out), gradients});
  }
};

}  // namespace

const BackwardKernels& BackwardKernels::on_gpu(Tier tier) {
  static const GenericBackward kGeneric;
  static const TunedBackward<sm80::attend_keeping, sm80::attention_backward> kSm80;
  if (tier == Tier::generic) return kGeneric;
  if constexpr (kWithSm90) {
    static const TunedBackward<sm90::attend_keeping, sm90::attention_backward> kSm90;
    if (tier == Tier::sm90) return kSm90;
  }
  return kSm80;
}

}  // namespace halfbyte::kernels
