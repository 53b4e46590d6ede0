// A LoKr's side branch: y += x kron(outer, inner)^T, without ever forming that matrix.
#pragma once

#include <vector>

#include "core/context.h"
#include "formats/quant_matrix.h"

namespace halfbyte::nn {

/// Rows `begin` to `end` of a weight matrix.
struct RowRun {
  int64_t begin;
  int64_t end;
};

/// With a token's input as a matrix X [b, d], its update is outer X inner^T, read as a row.
struct Kronecker {
  QuantMatrix outer;               ///< dense [a, b], with the scale in its global scales
  std::vector<QuantMatrix> inner;  ///< dense; applied in turn, they take d values to c
  /// The update's outputs in the order in which the layer has them, from its `first_output` on.
  std::vector<RowRun> order;
  int64_t first_output = 0;
};

/// y += the term's update of x. The tokens go through in groups, so that scratch stays under `kronecker_scratch_bytes`.
void add_kronecker(Context& ctx, const Kronecker& term, const Tensor& x, const Tensor& y);

/// `inner` is the longest side of the inner factors.
int64_t kronecker_scratch_bytes(const Shape& outer, int64_t inner, int64_t tokens, DType dtype);

}  // namespace halfbyte::nn
