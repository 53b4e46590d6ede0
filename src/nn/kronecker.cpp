#include "nn/kronecker.h"

#include <algorithm>

#include "ops/backward.h"
#include "ops/elementwise.h"
#include "ops/linear.h"
#include "ops/prepare.h"

namespace halfbyte::nn {
namespace {

/// Of each intermediate.
constexpr int64_t kMostElements = int64_t{1} << 24;
/// A GPU's grid bounds the columns of a matrix that is transposed.
constexpr int64_t kMostColumns = int64_t{1} << 21;

int64_t tokens_of_group(int64_t outer, int64_t inner) {
  return std::max<int64_t>(1, std::min(kMostElements / inner, kMostColumns) / outer);
}

Tensor multiply(Context& ctx, const Tensor& x, const QuantMatrix& w) {
  return ops::linear(ctx, ops::prepare(ctx, RowSource::plain(x)), w);
}

Tensor contiguous(Context& ctx, const Tensor& x) {
  if (x.is_contiguous()) return x;
  Tensor packed = ctx.empty(x.shape(), x.dtype());
  ctx.copy(x, packed);
  return packed;
}

// A GEMM sums over the last axis, so b is transposed there for the second one, and back.
Tensor update_of(Context& ctx, const Kronecker& term, const Tensor& x) {
  const int64_t tokens = x.rows();
  const int64_t a = term.outer.rows;
  const int64_t b = term.outer.cols;
  const int64_t c = term.inner.back().rows;
  Tensor t = contiguous(ctx, x).reshape({tokens * b, x.cols() / b});
  for (const QuantMatrix& factor : term.inner) t = multiply(ctx, t, factor);  // [tokens, b, c]
  t = ops::transposed(ctx, t).codes.reshape({c * tokens, b});
  t = multiply(ctx, t, term.outer).reshape({c, tokens * a});
  return ops::transposed(ctx, t).codes.reshape({tokens, a * c});
}

}  // namespace

void add_kronecker(Context& ctx, const Kronecker& term, const Tensor& x, const Tensor& y) {
  int64_t inner = 0;
  for (const QuantMatrix& factor : term.inner) inner = std::max({inner, factor.rows, factor.cols});
  const int64_t group = tokens_of_group(std::max(term.outer.rows, term.outer.cols), inner);
  for (int64_t first = 0; first < x.rows(); first += group) {
    const int64_t last = std::min(first + group, x.rows());
    const Tensor update = ops::cast(ctx, update_of(ctx, term, x.slice_rows(first, last)), y.dtype());
    int64_t output = term.first_output;
    for (const auto& [begin, end] : term.order) {
      const Tensor target = y.slice_rows(first, last).slice_cols(output, output + end - begin);
      ops::add_residual(ctx, {target}, update.slice_cols(begin, end), target);
      output += end - begin;
    }
  }
}

// Two intermediates live at once, and a transposed one has an f32 scale for each row. The third allows for a cast to
// f32, and for the arena's gaps.
int64_t kronecker_scratch_bytes(const Shape& outer, int64_t inner, int64_t tokens, DType dtype) {
  const int64_t side = std::max(outer[0], outer[1]);
  return std::min(tokens, tokens_of_group(side, inner)) * side * (3 * inner * element_bytes(dtype) + 4) + 4 * inner;
}

}  // namespace halfbyte::nn
