#include "ops/batched_attention.h"

#include "core/error.h"
#include "kernels/batched_attention.h"
#include "ops/attention.h"

namespace halfbyte::ops {

Tensor batched_attention(Context& ctx, const Heads& heads, const HeadTransform& transform, int64_t sequence_rows) {
  require(sequence_rows > 0 && heads.q.rows() % sequence_rows == 0 && heads.k.rows() == heads.q.rows(),
          "attention: ", heads.q.rows(), " queries and ", heads.k.rows(), " keys do not form sequences of ",
          sequence_rows);
  transform_heads(ctx, heads, transform);
  Tensor out = ctx.empty(heads.q.shape(), heads.q.dtype());
  if (out.size() > 0) kernels::select<kernels::BatchedAttention>(ctx).attend(ctx, heads, sequence_rows, out);
  return out;
}

}  // namespace halfbyte::ops
