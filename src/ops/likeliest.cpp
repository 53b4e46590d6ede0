#include "ops/likeliest.h"

#include "kernels/decoding.h"
#include "ops/checks.h"

namespace halfbyte::ops {

void find_likeliest(Context& ctx, const Tensor& logits, const Tensor& ids) {
  const Checks check(ctx, "find_likeliest");
  check.activations("logits", logits);
  check.matrix("logits", logits, DType::f32, Checks::kAny, logits.cols());
  check.vector("ids", ids, DType::i32, logits.rows());
  if (logits.rows() > 0) kernels::select<kernels::DecodingKernels>(ctx).find_likeliest(ctx, logits, ids);
}

}  // namespace halfbyte::ops
