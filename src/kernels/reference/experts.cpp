// Each piece's rows are gathered and go to the context's own linear kernel, whatever their experts' formats.
#include "kernels/experts.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <span>

#include "kernels/backend.h"
#include "kernels/reference/reference.h"
#include "kernels/reference/rows.h"

namespace halfbyte::kernels {
namespace {

using namespace reference;

void choose_best(std::span<const float> logits, const Router& router, std::span<int32_t> chosen) {
  std::vector<float> ranks(logits.size());
  for (size_t expert = 0; expert < ranks.size(); ++expert)
    ranks[expert] = expert_rank(router.scoring, logits[expert], router.bias ? router.bias.data<float>()[expert] : 0);
  for (int32_t& expert : chosen) {
    expert = static_cast<int32_t>(std::ranges::max_element(ranks) - ranks.begin());
    ranks[expert] = -INFINITY;
  }
}

void copy_row(const Tensor& source, int64_t from, const Tensor& target, int64_t to) {
  std::memcpy(target.row(to), source.row(from), static_cast<size_t>(source.cols() * element_bytes(source.dtype())));
}

Prepared rows_of_pairs(Context& ctx, const ExpertGemm& gemm, std::span<const int32_t> pairs) {
  Prepared x = gemm.x;
  x.rows = std::ssize(pairs);
  for (Tensor* tensor : {&x.values, &x.block_scales, &x.row_scales}) {
    if (!*tensor) continue;
    Shape shape = tensor->shape();
    shape[0] = x.rows;
    const Tensor gathered = ctx.empty(shape, tensor->dtype());
    for (int64_t row = 0; row < x.rows; ++row) copy_row(*tensor, pairs[row] / gemm.pairs_per_row(), gathered, row);
    *tensor = gathered;
  }
  return x;
}

}  // namespace

void Reference::route(Context& ctx, const Tensor& logits, const Router& router, const Tensor& ids,
                      const Routing& out) const {
  ctx.threads().run(logits.rows(), [&](int64_t row, int /*worker*/) {
    const std::span chosen(out.experts.row<int32_t>(row), router.count);
    const std::span weights(out.weights.row<float>(row), router.count);
    const std::span<const float> own(logits.row<float>(row), logits.cols());
    if (router.table) {
      copy_row(router.table, ids ? ids.data<int32_t>()[row] : row, out.experts, row);
    } else {
      choose_best(own, router, chosen);
    }
    const float largest = std::ranges::max(own);
    const auto score = [&](float logit) { return expert_score(router.scoring, logit, largest); };
    for (size_t i = 0; i < chosen.size(); ++i) weights[i] = score(own[chosen[i]]);
    const float sum = router.renormalizes ? std::accumulate(weights.begin(), weights.end(), 0.0F)
                                          : std::transform_reduce(own.begin(), own.end(), 0.0F, std::plus(), score);
    for (float& weight : weights) weight = expert_weight(weight, sum, router.scale);
  });
}

void Reference::group_by_expert(Context& ctx, const Tensor& chosen, int64_t /*experts*/,
                                const ExpertGroups& out) const {
  const auto expert_of = [&](int32_t pair) { return chosen.data<int32_t>()[pair]; };
  const std::span pairs(out.pairs.data<int32_t>(), out.pairs.size());
  std::iota(pairs.begin(), pairs.end(), 0);
  std::ranges::stable_sort(pairs, {}, expert_of);
  ctx.fill_zero(out.pieces);
  auto* piece = out.pieces.data<ExpertPiece>();
  for (int32_t i = 0; i < std::ssize(pairs); ++i) {
    const int32_t expert = expert_of(pairs[i]);
    if (piece->count == ExpertPiece::kMostPairs || (i > 0 && piece->expert != expert)) ++piece;
    if (piece->count == 0) *piece = {expert, i, 0};
    ++piece->count;
  }
}

void Reference::expert_gemm(Context& ctx, const ExpertGemm& gemm) const {
  const auto& [x, groups, w, out] = gemm;
  for (const ExpertPiece& piece : std::span(groups.pieces.data<ExpertPiece>(), groups.pieces.rows())) {
    const QuantMatrix* matrices = &w.matrices[piece.expert * w.parts];
    if (piece.count == 0 || !matrices->codes) continue;
    const std::span<const int32_t> pairs(groups.pairs.data<int32_t>() + piece.first, piece.count);
    const Prepared rows = rows_of_pairs(ctx, gemm, pairs);
    const Tensor y = ctx.empty({rows.rows, out.cols()}, out.dtype());
    for (int64_t part = 0; part < w.parts; ++part) {
      const int64_t first = piece.expert * out.cols() + part * w.rows;
      const Tensor bias = w.biases ? w.biases.reshape({w.biases.size()}).slice_rows(first, first + w.rows) : Tensor();
      linear(ctx, {rows, matrices[part], {bias}, y.slice_cols(part * w.rows, (part + 1) * w.rows)});
    }
    for (int64_t row = 0; row < rows.rows; ++row) copy_row(y, row, out, pairs[row]);
  }
}

void Reference::expert_swiglu(Context& ctx, const Tensor& x, const ExpertSwiglu& rule, const Tensor& out) const {
  ctx.threads().run(x.rows(), [&](int64_t row, int /*worker*/) {
    std::vector<float> values = load_row(x, row);
    for (int64_t col = 0; col < out.cols(); ++col) {
      const int64_t gate = rule.interleaved ? 2 * col : col;
      const int64_t value = gate + (rule.interleaved ? 1 : out.cols());
      values[col] = clamped_swiglu(values[gate], values[value], rule, RoundTo{x.dtype()});
    }
    store_row(values, out, row);
  });
}

void Reference::combine_experts(Context& ctx, const Tensor& outputs, const Tensor& weights, const Tensor& shared,
                                const Tensor& shared_gate, const Tensor& out) const {
  ctx.threads().run(out.rows(), [&](int64_t row, int /*worker*/) {
    std::vector<float> sum = load_row(shared, row);
    if (shared_gate) {
      const float share = sigmoid(*shared_gate.row<float>(row));
      for (float& value : sum) value *= share;
    }
    for (int64_t choice = 0; choice < weights.cols(); ++choice) {
      const std::vector<float> values = load_row(outputs, row * weights.cols() + choice);
      const float weight = weights.row<float>(row)[choice];
      for (size_t col = 0; col < sum.size(); ++col) sum[col] += weight * values[col];
    }
    store_row(sum, out, row);
  });
}

}  // namespace halfbyte::kernels
