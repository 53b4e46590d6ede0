#pragma once

#include "kernels/sparse_attention.h"

namespace halfbyte::kernels::generic {

class SparseKernels : public SparseAttentionKernels {
 public:
  void update_cache(Context& ctx, const CacheUpdate& update, const VisibleRows& out) const override;
  void turn_heads(Context& ctx, const Tensor& x, int64_t width, const HeadTurn& turn, const Tensor& out) const override;
  void score_keys(Context& ctx, const IndexQuery& query, int64_t too_few, const Tensor& scores) const override;
  void choose_keys(Context& ctx, const Tensor& scores, const Tensor& spans, const Tensor& choices) const override;
  void attend(Context& ctx, const SparseAttention& attention, const Tensor& out) const override;
};

}  // namespace halfbyte::kernels::generic
