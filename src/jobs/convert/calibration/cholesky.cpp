#include "jobs/convert/calibration/cholesky.h"

#include <Eigen/Cholesky>
#include <algorithm>
#include <memory>

#include "core/error.h"
#include "ops/backward.h"
#include "ops/solver.h"

namespace halfbyte::jobs {
namespace {

using HostMatrix = Eigen::Map<Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>>;

HostMatrix as_matrix(const Tensor& host) { return {host.data<float>(), host.rows(), host.cols()}; }

/// A view [size, 1].
Tensor diagonal_of(const Tensor& matrix) {
  const Shape skewed{matrix.rows(), matrix.row_stride() + 1};
  return Tensor::wrap(matrix.data(), skewed, DType::f32, matrix.device(), std::make_shared<Tensor>(matrix))
      .slice_cols(0, 1);
}

/// The factor of a host tile, its inverse and that transposed, one below the other; absent if it has none.
Tensor factor_tile(const Tensor& tile) {
  const int64_t size = tile.rows();
  const Eigen::LLT<Eigen::MatrixXd> factored(as_matrix(tile).cast<double>());
  if (factored.info() != Eigen::Success) return {};
  const Eigen::MatrixXd lower = factored.matrixL();
  const Eigen::MatrixXd inverse = factored.matrixL().solve(Eigen::MatrixXd::Identity(size, size));
  Tensor all = Tensor::empty({3 * size, size}, DType::f32);
  as_matrix(all) << lower.cast<float>(), inverse.cast<float>(), inverse.transpose().cast<float>();
  return as_matrix(all).allFinite() ? all : Tensor();
}

}  // namespace

std::vector<float> read_diagonal(Context& ctx, const Tensor& matrix) {
  return ctx.download(ops::gather(ctx, {diagonal_of(matrix)})).floats();
}

void add_to_diagonal(Context& ctx, const Tensor& matrix, const std::vector<float>& values) {
  ops::add_scaled(ctx, diagonal_of(matrix), ctx.upload(Tensor::from(values, {matrix.rows(), 1})));
}

Cholesky::Cholesky(Context& ctx, const Tensor& matrix, const std::vector<int32_t>& order, int64_t tile)
    : tile_(tile),
      order_(ctx.upload(Tensor::from(order))),
      lower_(ctx.empty(matrix.shape(), DType::f32)),
      lower_inverses_(ctx.empty({size(), tile}, DType::f32)),
      upper_inverses_(ctx.empty({size(), tile}, DType::f32)) {
  std::vector<int32_t> places(order.size());
  for (int32_t place = 0; place < size(); ++place) places[order[place]] = place;
  places_ = ctx.upload(Tensor::from(places));
  for (const float raised : {1e-3F, 1e-2F, 1e-1F, 1.0F}) {
    ops::gather(ctx, {.x = matrix, .rows = order_, .cols = order_}, lower_);
    ops::add_scaled(ctx, diagonal_of(lower_), diagonal_of(lower_), raised);
    if (!try_factor(ctx)) continue;
    upper_ = ops::transposed(ctx, lower_).codes;
    return;
  }
  fail("a matrix of second moments is not positive definite, so it holds NaN or infinity");
}

bool Cholesky::try_factor(Context& ctx) {
  for (int64_t begin = 0; begin < size(); begin += tile_) {
    const int64_t end = std::min(begin + tile_, size());
    if (begin > 0) {
      const Tensor known = ops::multiply(ctx, lower(begin, size(), 0, begin), lower(begin, end, 0, begin));
      ops::add_scaled(ctx, lower(begin, size(), begin, end), known, -1);
    }
    const Tensor corner = lower(begin, end, begin, end);
    Tensor factored = factor_tile(ctx.download(corner));
    if (!factored) return false;
    factored = ctx.upload(factored);
    int64_t row = 0;
    for (const Tensor& target : {corner, tile_of(lower_inverses_, begin), upper_inverse(begin)}) {
      ctx.copy(factored.slice_rows(row, row + target.rows()), target);
      row += target.rows();
    }
    if (end == size()) break;
    const Tensor below = lower(end, size(), begin, end);
    ctx.copy(ops::multiply(ctx, below, tile_of(lower_inverses_, begin)), below);
  }
  return true;
}

Tensor Cholesky::tile_of(const Tensor& tiles, int64_t begin) const {
  const int64_t end = std::min(begin + tile_, size());
  return tiles.slice_rows(begin, end).slice_cols(0, end - begin);
}

Tensor Cholesky::lower(int64_t first_row, int64_t end_row, int64_t first_col, int64_t end_col) const {
  return lower_.slice_rows(first_row, end_row).slice_cols(first_col, end_col);
}

Tensor Cholesky::upper(int64_t first_row, int64_t end_row, int64_t first_col, int64_t end_col) const {
  return upper_.slice_rows(first_col, end_col).slice_cols(first_row, end_row);
}

Tensor Cholesky::solve(Context& ctx, const Tensor& b) const {
  const Tensor z = ops::gather(ctx, {.x = b, .cols = order_});
  const auto substitute = [&](int64_t begin, const Tensor& known, const Tensor& factors, const Tensor& inverse) {
    const Tensor part = z.slice_cols(begin, begin + inverse.rows());
    if (known.cols() > 0) ops::add_scaled(ctx, part, ops::multiply(ctx, known, factors), -1);
    ctx.copy(ops::multiply(ctx, part, inverse), part);
  };
  for (int64_t begin = 0; begin < size(); begin += tile_) {
    const int64_t end = std::min(begin + tile_, size());
    substitute(begin, z.slice_cols(0, begin), lower(begin, end, 0, begin), tile_of(lower_inverses_, begin));
  }
  for (int64_t begin = (size() - 1) / tile_ * tile_; begin >= 0; begin -= tile_) {
    const int64_t end = std::min(begin + tile_, size());
    substitute(begin, z.slice_cols(end, size()), upper(end, size(), begin, end), upper_inverse(begin));
  }
  return ops::gather(ctx, {.x = z, .cols = places_});
}

}  // namespace halfbyte::jobs
