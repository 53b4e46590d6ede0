#include "kernels/batched_attention.h"

#include "kernels/gpu/sm90/sm90.h"
#include "kernels/with_sm90.h"

namespace halfbyte::kernels {
namespace {

class InOneLaunch final : public BatchedAttention {
 public:
  void attend(Context& ctx, const Heads& heads, int64_t sequence_rows, const Tensor& out) const override {
    if (!sm90::attends_in_place(heads)) return BatchedAttention::attend(ctx, heads, sequence_rows, out);
    sm90::attend_in_sequences(ctx, heads, out.rows() / sequence_rows, out);
  }
};

}  // namespace

const BatchedAttention& BatchedAttention::on_gpu(Tier tier) {
  if constexpr (kWithSm90) {
    static const InOneLaunch kHopper;
    if (tier == Tier::sm90) return kHopper;
  }
  return on_cpu(tier);
}

}  // namespace halfbyte::kernels
