// Symmetric positive definite systems on the context's device. Eigen factors and solves each diagonal tile in f64 on
// the host; all else, which is nearly all the work, is the backend's f32 GEMM.
#pragma once

#include <vector>

#include "core/context.h"

namespace halfbyte::jobs {

std::vector<float> read_diagonal(Context& ctx, const Tensor& matrix);
void add_to_diagonal(Context& ctx, const Tensor& matrix, const std::vector<float>& values);

/// A[order, order] = L L^T, for f32 A with its diagonal raised by a thousandth, or by as much more as f32 needs.
class Cholesky {
 public:
  /// A's diagonal is positive. It is worked through in tiles of `tile` rows.
  Cholesky(Context& ctx, const Tensor& matrix, const std::vector<int32_t>& order, int64_t tile);

  int64_t size() const { return order_.size(); }
  int64_t tile() const { return tile_; }
  /// i32, on the device like the others.
  const Tensor& order() const { return order_; }
  /// The rows and columns of L that are named, which lie within one tile or below the diagonal's tiles.
  Tensor lower(int64_t first_row, int64_t end_row, int64_t first_col, int64_t end_col) const;
  /// The same part, transposed.
  Tensor upper(int64_t first_row, int64_t end_row, int64_t first_col, int64_t end_col) const;
  /// The transposed inverse of L's diagonal tile that begins at `begin`.
  Tensor upper_inverse(int64_t begin) const { return tile_of(upper_inverses_, begin); }

  /// b A^-1, with columns in A's own order.
  Tensor solve(Context& ctx, const Tensor& b) const;

 private:
  bool try_factor(Context& ctx);
  Tensor tile_of(const Tensor& tiles, int64_t begin) const;

  int64_t tile_;
  Tensor order_;
  Tensor places_;  ///< the inverse of `order_`
  Tensor lower_;
  Tensor upper_;
  Tensor lower_inverses_;  ///< [size, tile]
  Tensor upper_inverses_;
};

}  // namespace halfbyte::jobs
