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

}  // namespace halfbyte::kernels
