#include "kernels/batched_attention.h"

#include "kernels/kernels.h"

namespace halfbyte::kernels {

void BatchedAttention::attend(Context& ctx, const Heads& heads, int64_t sequence_rows, const Tensor& out) const {
  for (int64_t first = 0; first < out.rows(); first += sequence_rows) {
    const auto own = [&](const Tensor& all) { return all.slice_rows(first, first + sequence_rows); };
    select(ctx).attention(ctx, {own(heads.q), own(heads.k), own(heads.v), heads.head_dim}, {}, AttentionMode::exact,
                          own(out));
  }
}

const BatchedAttention& BatchedAttention::on_cpu(Tier /*tier*/) {
  static const BatchedAttention kOneAtATime;
  return kOneAtATime;
}

}  // namespace halfbyte::kernels
