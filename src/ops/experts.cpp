#include "ops/experts.h"

#include <algorithm>

#include "core/error.h"
#include "kernels/backend.h"
#include "ops/checks.h"

namespace halfbyte::ops {

Routing route(Context& ctx, const Tensor& logits, const Router& router, const Tensor& ids) {
  const Checks check(ctx, "route");
  const int64_t rows = logits.rows();
  check.matrix("logits", logits, DType::f32, rows, logits.cols());
  require(router.count >= 1 && router.count <= logits.cols() && logits.cols() <= kMostExperts, "route: cannot choose ",
          router.count, " of ", logits.cols(), " experts");
  if (router.table) {
    check.matrix("table", router.table, DType::i32, ids ? Checks::kAny : rows, router.count);
    HB_ASSERT(router.table.is_contiguous());
    if (ids) check.vector("ids", ids, DType::i32, rows);
  } else if (router.bias) {
    check.vector("bias", router.bias, DType::f32, logits.cols());
  }
  Routing out{ctx.empty({rows, router.count}, DType::i32), ctx.empty({rows, router.count}, DType::f32)};
  if (rows > 0) kernels::backend(ctx).route(ctx, logits, router, ids, out);
  return out;
}

ExpertGroups group_by_expert(Context& ctx, const Routing& routing, int64_t experts) {
  const int64_t pairs = routing.experts.size();
  HB_ASSERT(pairs > 0 && experts <= kMostExperts && routing.experts.is_contiguous());
  const int64_t first_pieces = std::min(pairs, experts);
  const int64_t pieces = first_pieces + (pairs - first_pieces) / ExpertPiece::kMostPairs;
  ExpertGroups out{ctx.empty({pairs}, DType::i32), ctx.empty({pieces, 3}, DType::i32)};
  kernels::backend(ctx).group_by_expert(ctx, routing.experts, experts, out);
  return out;
}

void publish(Context& ctx, ExpertMatrices& w) {
  std::vector<MatrixView> views;
  for (const QuantMatrix& matrix : w.matrices) {
    HB_ASSERT(!matrix.codes || (matrix.rows == w.rows && matrix.cols == w.cols && matrix.device() == ctx.device() &&
                                matrix.rotation_group == 0 && (!is_fp4(w.format) || matrix.format == w.format)));
    views.push_back(matrix.view());
  }
  const Shape shape{std::ssize(views) * int64_t{sizeof(MatrixView)}};
  if (!w.views) w.views = Tensor::empty(shape, DType::u8, ctx.device());
  ctx.copy(Tensor::wrap(views.data(), shape, DType::u8, Device::cpu(), {}), w.views);
}

void expert_gemm(Context& ctx, const ExpertGemm& gemm) {
  const Checks check(ctx, "multiply_by_experts");
  const auto& [x, groups, w, out] = gemm;
  check.on_device("x", x.values);
  check.on_device("the weights", w.views);
  require(x.cols == w.cols, "multiply_by_experts: x has ", x.cols, " columns, but the experts need ", w.cols);
  require(x.recipe == Recipe::wide || (is_fp4(w.format) && x.recipe != Recipe::int8_hadamard),
          "multiply_by_experts: ", name_of(w.format), " experts cannot take ", name_of(x.recipe), " inputs");
  check.matrix("out", out, x.dtype, groups.pairs.size(), w.parts * w.rows);
  if (w.biases) check.vector("biases", w.biases, DType::f32, w.experts() * out.cols());
  HB_ASSERT(x.rows > 0 && out.rows() % x.rows == 0);
  kernels::backend(ctx).expert_gemm(ctx, gemm);
}

Tensor clamped_swiglu(Context& ctx, const Tensor& x, const ExpertSwiglu& rule) {
  Checks(ctx, "clamped_swiglu").activations("x", x);
  require(x.cols() % 2 == 0, "clamped_swiglu: x is ", x.shape(), ", which has no two equal halves");
  Tensor out = ctx.empty({x.rows(), x.cols() / 2}, x.dtype());
  if (x.rows() > 0) kernels::backend(ctx).expert_swiglu(ctx, x, rule, out);
  return out;
}

Tensor combine_experts(Context& ctx, const Tensor& outputs, const Routing& routing, const Tensor& shared,
                       const Tensor& shared_gate) {
  const Checks check(ctx, "combine_experts");
  check.activations("shared", shared);
  if (shared_gate) check.matrix("shared_gate", shared_gate, DType::f32, shared.rows(), 1);
  check.matrix("weights", routing.weights, DType::f32, shared.rows(), routing.weights.cols());
  check.matrix("outputs", outputs, shared.dtype(), routing.weights.size(), shared.cols());
  Tensor out = ctx.empty({shared.rows(), shared.cols()}, shared.dtype());
  if (out.rows() > 0) kernels::backend(ctx).combine_experts(ctx, outputs, routing.weights, shared, shared_gate, out);
  return out;
}

bool try_mix_experts(Context& ctx, const ExpertMix& mix) {
  const Checks check(ctx, "mix_experts");
  const int64_t rows = mix.x.rows();
  const int64_t experts = mix.gate_up.experts();
  check.activations("x", mix.x);
  for (const Tensor* each : {&mix.x, &mix.base, &mix.out})
    check.matrix("the rows", *each, mix.x.dtype(), rows, mix.gate_up.cols);
  check.matrix("logits", mix.logits, DType::f32, rows, mix.logits.cols() > experts ? experts + 1 : experts);
  HB_ASSERT(mix.router.count >= 1 && mix.router.count <= experts && mix.down.experts() == experts);
  HB_ASSERT(mix.gate_up.parts * mix.gate_up.rows == 2 * mix.down.cols &&
            mix.down.parts * mix.down.rows == mix.x.cols());
  return rows > 0 && kernels::backend(ctx).try_mix_experts(ctx, mix);
}

}  // namespace halfbyte::ops
