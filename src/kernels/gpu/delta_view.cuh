#pragma once

#include "kernels/delta_net.h"
#include "kernels/gpu/rows.cuh"

namespace halfbyte::kernels {

/// A `DeltaNetCall`, with the results of its earlier stages where there are any.
struct DeltaView {
  DeltaNetSizes sizes;
  Rows qkv, out, convolved, gates;
  Rows history, history_trail;  ///< a row is one slot
  const float* filters;
  const float* decay_rates;
  const float* step_biases;
  const int32_t* sequences;
  const int32_t* positions;
  float* matrices;
  float* matrix_trail;  ///< null unless the rows are tentative
  int run_rows;

  explicit DeltaView(const DeltaNetCall& call, const Tensor& convolved = {}, const Tensor& gates = {})
      : sizes(call.weights.sizes),
        qkv(call.qkv),
        out(call.out),
        convolved(convolved),
        gates(gates),
        history(slots_of(call.state.history, sizes)),
        history_trail(slots_of(call.state.history_trail, sizes)),
        filters(call.weights.filters.data<float>()),
        decay_rates(call.weights.decay_rates.data<float>()),
        step_biases(call.weights.step_biases.data<float>()),
        sequences(call.places.sequences.data<int32_t>()),
        positions(call.places.positions.data<int32_t>()),
        matrices(call.state.matrices.data<float>()),
        matrix_trail(call.state.matrix_trail.data<float>()),
        run_rows(static_cast<int>(call.run_rows())) {}

  __device__ __forceinline__ float* matrix(int sequence, int head) const { return matrices + offset(sequence, head); }
  __device__ __forceinline__ float* matrix_after(int row, int head) const { return matrix_trail + offset(row, head); }
  __device__ __forceinline__ float strength_at(int row, int head) const {
    return write_strength(*gates.at<float>(row, head));
  }
  __device__ __forceinline__ float log_decay_at(int row, int head) const {
    return log_decay(*gates.at<float>(row, sizes.value_heads + head), decay_rates[head], step_biases[head]);
  }

 private:
  static Tensor slots_of(const Tensor& history, const DeltaNetSizes& sizes) {
    return history ? history.reshape({history.rows() * sizes.taps, sizes.channels()}) : history;
  }
  __device__ __forceinline__ int64_t offset(int entry, int head) const {
    return (int64_t{entry} * sizes.value_heads + head) * sizes.key_dim * sizes.value_dim;
  }
};

}  // namespace halfbyte::kernels
