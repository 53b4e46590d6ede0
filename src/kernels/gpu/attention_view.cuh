#pragma once

#include <cmath>
#include <numbers>

#include "kernels/gpu/alignment.h"
#include "kernels/gpu/rows.cuh"
#include "kernels/operands.h"

namespace halfbyte::kernels {

/// What turns a dot product into a base-2 logit.
inline float log2_score_scale(int64_t head_dim) {
  return static_cast<float>(std::numbers::log2e / std::sqrt(head_dim));
}

/// Cached or unmasked attention in one form, so that one kernel serves both.
struct AttentionView {
  Rows q, out;
  Rows keys, values;  ///< a row is one slot of the first head
  int64_t head_stride_bytes = 0;
  const int32_t* sequences = nullptr;  ///< null without a cache
  const int32_t* positions = nullptr;
  const int32_t* first_slots = nullptr;  ///< null if all rows are of one sequence that begins at slot 0
  int rows, heads, heads_per_key, head_dim;
  float* log_sums = nullptr;  ///< `AttentionOutput::log_sums`, if they are wanted
  int key_count = 0;          ///< without a cache
  int window = 0;
  float score_scale;
  bool is_aligned;  ///< heads are whole chunks, and all can be read with 16-byte loads

  AttentionView(const Heads& operands, const Tensor& out, const Tensor& log_sums = {})
      : AttentionView(operands.q, operands.k, operands.v, operands.key_heads(), operands.head_dim, out) {
    head_stride_bytes = head_dim * element_bytes(out.dtype());
    this->log_sums = log_sums.data<float>();
    key_count = static_cast<int>(operands.k.rows());
  }

  AttentionView(const Tensor& q, const TokenPositions& places, const KvCache& cache, int64_t window, const Tensor& out)
      : AttentionView(q, cache.keys, cache.values, cache.keys.dim(0), cache.keys.dim(2), out) {
    head_stride_bytes = keys.stride_bytes;
    keys.stride_bytes = values.stride_bytes = head_dim * element_bytes(out.dtype());
    first_slots = cache.first_slots.data<int32_t>();
    sequences = places.sequences.data<int32_t>();
    positions = places.positions.data<int32_t>();
    this->window = static_cast<int>(window < INT32_MAX ? window : 0);
  }

  /// Row `row` sees the keys from `first_key` up to, but not including, `end_key`.
  __device__ __forceinline__ int end_key(int row) const {
    return positions != nullptr ? positions[row] + 1 : key_count;
  }
  __device__ __forceinline__ int first_key(int row) const { return window > 0 ? max(0, end_key(row) - window) : 0; }

  /// `total` is the sum of the row's weights, each 2^(its base-2 logit - `offset`).
  __device__ __forceinline__ void keep_log_sum(int row, int head, float offset, float total) const {
    if (log_sums != nullptr)
      log_sums[int64_t{head} * rows + row] = (offset + log2f(total)) * std::numbers::ln2_v<float>;
  }

  __device__ __forceinline__ Rows keys_of(int row, int head) const { return select(keys, row, head); }
  __device__ __forceinline__ Rows values_of(int row, int head) const { return select(values, row, head); }

 private:
  AttentionView(const Tensor& q, const Tensor& k, const Tensor& v, int64_t key_heads, int64_t head_dim,
                const Tensor& out)
      : q(q),
        out(out),
        keys(k),
        values(v),
        rows(static_cast<int>(q.rows())),
        heads(static_cast<int>(q.cols() / head_dim)),
        heads_per_key(static_cast<int>(heads / key_heads)),
        head_dim(static_cast<int>(head_dim)),
        score_scale(log2_score_scale(head_dim)),
        is_aligned(head_dim % kChunk == 0 && kernels::is_aligned(q) && kernels::is_aligned(k) &&
                   kernels::is_aligned(v)) {}

  __device__ __forceinline__ Rows select(Rows all, int row, int head) const {
    all.data += head / heads_per_key * head_stride_bytes +
                (first_slots != nullptr ? first_slots[sequences[row]] * all.stride_bytes : 0);
    return all;
  }
};

}  // namespace halfbyte::kernels
