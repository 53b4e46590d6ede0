#pragma once

#include "kernels/gpu/attention_view.cuh"
#include "kernels/gpu/generic/generic.h"

namespace halfbyte::kernels {

constexpr int kQueryTile = AttentionBackward::kQueryTile;

/// `AttentionBackward::statistics`.
struct QueryStatistics {
  float* values;
  int tiles;

  QueryStatistics(const Tensor& tensor) : values(tensor.data<float>()), tiles(static_cast<int>(tensor.dim(1))) {}

  __device__ __forceinline__ float& log_sum(int head, int query) const {
    return values[(int64_t{head} * tiles + query / kQueryTile) * 2 * kQueryTile + query % kQueryTile];
  }
  /// The mean of the query's d_out v^T under its weights.
  __device__ __forceinline__ float& mean(int head, int query) const { return (&log_sum(head, query))[kQueryTile]; }
};

/// Without atomics, attention's backward pass is two passes of one form. A pass owns some rows and streams all those
/// of the other side: for keys, `own` is (k, v) and `other` is (q, d_out); for queries it is the other way round.
/// The first of each pair gives the scores, and the second the gradient of the weights.
template <class Matrix>
struct BackwardPass {
  Matrix own[2], other[2];
  Matrix gradients[2];  ///< of `own`; queries have no second
  QueryStatistics statistics;
  int rows;
  float score_scale;  ///< to a base-2 logit
  float scale;        ///< to a natural one

  /// `view` turns a tensor into a `Matrix`.
  template <class View>
  static BackwardPass of(const AttentionBackward& operands, bool owns_keys, const View& view) {
    const auto& [heads, d_out, statistics, gradients] = operands;
    return {{view(owns_keys ? heads.k : heads.q), view(owns_keys ? heads.v : d_out)},
            {view(owns_keys ? heads.q : heads.k), view(owns_keys ? d_out : heads.v)},
            {view(owns_keys ? gradients.k : gradients.q), view(gradients.v)},
            statistics,
            static_cast<int>(heads.q.rows()),
            log2_score_scale(heads.head_dim),
            static_cast<float>(1 / std::sqrt(heads.head_dim))};
  }
};

}  // namespace halfbyte::kernels
