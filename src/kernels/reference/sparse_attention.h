#pragma once

#include <vector>

#include "kernels/sparse_formulas.h"

namespace halfbyte::kernels::reference {

class SparseKernels : public SparseAttentionKernels {
 public:
  void update_cache(Context& ctx, const CacheUpdate& update, const VisibleRows& out) const override;
  void turn_heads(Context& ctx, const Tensor& x, int64_t width, const HeadTurn& turn, const Tensor& out) const override;
  void score_keys(Context& ctx, const IndexQuery& query, int64_t too_few, const Tensor& scores) const override;
  void choose_keys(Context& ctx, const Tensor& scores, const Tensor& spans, const Tensor& choices) const override;
  void attend(Context& ctx, const SparseAttention& attention, const Tensor& out) const override;
};

/// Turns the last `2 * pairs` of `width` values by the (cos, sin) in `rotation`.
void turn_pairs(float* head, int64_t width, const float* rotation, int64_t pairs, bool inverse);

/// Applies `turn`, as it is for `row`, to each head of `values`.
void turn_row(std::vector<float>& values, int64_t width, const HeadTurn& turn, int64_t row);

/// Appends the rows that `list` names for `query` to `values`.
void gather(const ListView& list, int64_t query, std::vector<float>& values);

}  // namespace halfbyte::kernels::reference
