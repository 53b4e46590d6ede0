// The backward pass's GEMMs as calls of the CPU's dense GEMM, in f32. Its row passes are the reference's.
#include <array>
#include <cmath>

#include "kernels/cpu/cpu.h"
#include "kernels/reference/rows.h"

namespace halfbyte::kernels::cpu {
namespace {

constexpr int64_t kTile = 32;
/// Attention holds the scores of this many queries at a time.
constexpr int64_t kQueryTile = 256;

/// target[k, n] = source[n, k].
void transpose_into(Context& ctx, const Tensor& source, const Tensor& target) {
  ctx.threads().run(ceil_div(source.cols(), kTile), [&](int64_t task, int /*worker*/) {
    const int64_t first_col = task * kTile;
    const int64_t cols = std::min(kTile, source.cols() - first_col);
    std::array<float, kTile> line{};
    std::array<std::array<float, kTile>, kTile> tile{};
    for (int64_t first = 0; first < source.rows(); first += kTile) {
      const int64_t rows = std::min(kTile, source.rows() - first);
      for (int64_t n = 0; n < rows; ++n) {
        load_floats(rows_of(source, first + n, first_col).data, source.dtype(), cols, line.data());
        for (int64_t k = 0; k < cols; ++k) tile[k][n] = line[k];
      }
      for (int64_t k = 0; k < cols; ++k)
        store_floats(tile[k].data(), rows, target.dtype(), rows_of(target, first_col + k, first).data);
    }
  });
}

Tensor transposed(Context& ctx, const Tensor& x) {
  Tensor result = ctx.empty({x.cols(), x.rows()}, DType::f32);
  transpose_into(ctx, x, result);
  return result;
}

Tensor widened(Context& ctx, const Tensor& x) {
  Tensor result = ctx.empty(x.shape(), DType::f32);
  backend(ctx).map(ctx, Unary::identity, x, result);
  return result;
}

/// a b^T.
Tensor product(Context& ctx, const Tensor& a, const Tensor& b) {
  Tensor result = ctx.empty({a.rows(), b.rows()}, DType::f32);
  backend(ctx).multiply(ctx, a, b, result);
  return result;
}

Tensor head_of(const Heads& heads, const Tensor& all, int64_t head) {
  return all.slice_cols(head * heads.head_dim, (head + 1) * heads.head_dim);
}

float score_scale(const Heads& heads) { return 1 / std::sqrt(static_cast<float>(heads.head_dim)); }

void head_backward(Context& ctx, const Heads& head, const AttentionOutput& attended, const Tensor& d_out,
                   const Heads& gradients) {
  const float scale = score_scale(head);
  const Tensor keys_by_channel = transposed(ctx, head.k);
  const Tensor dk = ctx.empty(head.k.shape(), DType::f32);
  const Tensor dv = ctx.empty(head.k.shape(), DType::f32);
  ctx.fill_zero(dk);
  ctx.fill_zero(dv);
  for (int64_t first = 0; first < head.q.rows(); first += kQueryTile) {
    const int64_t end = std::min(first + kQueryTile, head.q.rows());
    const Tensor q = head.q.slice_rows(first, end);
    const Tensor dy = d_out.slice_rows(first, end);
    const Tensor weights = product(ctx, q, head.k);
    const Tensor d_scores = product(ctx, dy, head.v);
    ctx.threads().run(q.rows(), [&](int64_t i, int /*worker*/) {
      const float log_sum = attended.log_sums.data<float>()[first + i];
      const auto mean =
          static_cast<float>(reference::dot(dy.row<float>(i), attended.out.row<float>(first + i), dy.cols()));
      auto* weight = weights.row<float>(i);
      auto* d_score = d_scores.row<float>(i);
      for (int64_t j = 0; j < weights.cols(); ++j) {
        weight[j] = std::exp(weight[j] * scale - log_sum);
        d_score[j] = weight[j] * (d_score[j] - mean) * scale;
      }
    });
    backend(ctx).map(ctx, Unary::identity, product(ctx, d_scores, keys_by_channel), gradients.q.slice_rows(first, end));
    backend(ctx).add_outer_products(ctx, d_scores, q, dk);
    backend(ctx).add_outer_products(ctx, weights, dy, dv);
  }
  backend(ctx).map(ctx, Unary::identity, dk, gradients.k);
  backend(ctx).map(ctx, Unary::identity, dv, gradients.v);
}

}  // namespace

void Cpu::transpose(Context& ctx, const QuantMatrix& w, int64_t first_col, const QuantMatrix& out) const {
  std::fill_n(out.global_scales.data<float>(), out.rows, 1.0F);
  if (!w.global_scales) return transpose_into(ctx, w.codes.slice_cols(first_col, first_col + out.rows), out.codes);
  constexpr int64_t kSlabRows = 256;
  QuantMatrix stored = w;
  stored.rotation_group = 0;
  for (int64_t first = 0; first < w.rows; first += kSlabRows) {
    const Tensor ids = ctx.empty({std::min(kSlabRows, w.rows - first)}, DType::i32);
    for (int64_t n = 0; n < ids.size(); ++n) ids.data<int32_t>()[n] = static_cast<int32_t>(first + n);
    const Tensor slab = ctx.empty({ids.size(), w.cols}, DType::f32);
    embed(ctx, ids, stored, slab);
    transpose_into(ctx, slab.slice_cols(first_col, first_col + out.rows),
                   out.codes.slice_cols(first, first + ids.size()));
  }
}

void Cpu::add_outer_products(Context& ctx, const Tensor& a, const Tensor& b, const Tensor& sums) const {
  add_residual(ctx, {sums}, product(ctx, transposed(ctx, a), transposed(ctx, b)), sums);
}

void Cpu::log_sum_exp(Context& ctx, const Heads& heads, const Tensor& log_sums) const {
  const float scale = score_scale(heads);
  for (int64_t head = 0; head < heads.query_heads(); ++head) {
    const Tensor q = widened(ctx, head_of(heads, heads.q, head));
    const Tensor k = widened(ctx, head_of(heads, heads.k, head));
    for (int64_t first = 0; first < q.rows(); first += kQueryTile) {
      const Tensor scores = product(ctx, q.slice_rows(first, std::min(first + kQueryTile, q.rows())), k);
      ctx.threads().run(scores.rows(), [&](int64_t i, int /*worker*/) {
        const float* row = scores.row<float>(i);
        const float largest = *std::max_element(row, row + k.rows());
        double total = 0;
        for (int64_t j = 0; j < k.rows(); ++j) total += std::exp((row[j] - largest) * scale);
        log_sums.row<float>(head)[first + i] = largest * scale + static_cast<float>(std::log(total));
      });
    }
  }
}

void Cpu::attention_backward(Context& ctx, const Heads& heads, const AttentionOutput& attended, const Tensor& d_out,
                             const Heads& gradients) const {
  HB_NOTE_CPU_KERNEL(ctx, "attention_backward");
  for (int64_t head = 0; head < heads.query_heads(); ++head) {
    const auto of = [&](const Tensor& all) { return head_of(heads, all, head); };
    const auto wide = [&](const Tensor& all) { return widened(ctx, of(all)); };
    head_backward(ctx, {wide(heads.q), wide(heads.k), wide(heads.v), heads.head_dim},
                  {wide(attended.out), attended.log_sums.slice_rows(head, head + 1)}, wide(d_out),
                  {of(gradients.q), of(gradients.k), of(gradients.v), heads.head_dim});
  }
}
}  // namespace halfbyte::kernels::cpu
