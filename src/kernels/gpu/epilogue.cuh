#pragma once

#include "kernels/gpu/alignment.h"
#include "kernels/gpu/halves.cuh"
#include "kernels/gpu/rows.cuh"
#include "kernels/operands.h"

namespace halfbyte::kernels {

/// An `Epilogue` with the operands' scales and the output, applied one value at a time.
struct EpilogueView {
  const float* x_scales;  ///< may be null
  const float* w_scales;
  const float* bias;
  Rows lora_input;
  Rows lora_weight;
  int rank;
  bool has_lora_vectors;  ///< both of its operands can be read eight bf16 at a time
  bool swiglu;
  Rows base;
  Rows gate;
  const int32_t* table_rows;
  Rows out;
  int64_t out_rows;
  int64_t out_cols;

  EpilogueView(const Tensor& x_scales, const Tensor& w_scales, const Epilogue& epilogue, const Tensor& out)
      : x_scales(x_scales.data<float>()),
        w_scales(w_scales.data<float>()),
        bias(epilogue.bias.data<float>()),
        lora_input(epilogue.lora_input),
        lora_weight(epilogue.lora_weight),
        rank(static_cast<int>(epilogue.lora_input.cols())),
        has_lora_vectors(rank % 8 == 0 && epilogue.lora_input.dtype() == DType::bf16 &&
                         is_aligned(epilogue.lora_input) && is_aligned(epilogue.lora_weight)),
        swiglu(epilogue.swiglu),
        base(epilogue.residual.base),
        gate(epilogue.residual.gate),
        table_rows(epilogue.residual.table_rows.data<int32_t>()),
        out(out),
        out_rows(out.rows()),
        out_cols(out.cols()) {}

  __device__ __forceinline__ float lora(int64_t m, int64_t n) const {
    float sum = 0;
    if (!has_lora_vectors) {
      for (int r = 0; r < rank; ++r) sum = fmaf(lora_input.load(m, r), lora_weight.load(n, r), sum);
      return sum;
    }
#pragma unroll 4
    for (int piece = 0; piece < rank / 8; ++piece) {
      float x[8], w[8];
      load_halves<DType::bf16, 8>(lora_input.at<PackedHalves<8>>(m, piece), x);
      load_halves<DType::bf16, 8>(lora_weight.at<PackedHalves<8>>(n, piece), w);
#pragma unroll
      for (int i = 0; i < 8; ++i) sum = fmaf(x[i], w[i], sum);
    }
    return sum;
  }

  /// The layer's output, rounded, from a sum that has the weight's scale already.
  __device__ __forceinline__ float scaled_output(int64_t m, int64_t n, float sum, float lora_sum) const {
    return out(sum * (x_scales != nullptr ? x_scales[m] : 1) + lora_sum + (bias != nullptr ? bias[n] : 0));
  }
  __device__ __forceinline__ float output(int64_t m, int64_t n, float sum, float lora_sum) const {
    return scaled_output(m, n, sum * w_scales[n], lora_sum);
  }

  /// Eight of the residual's gates, for a bf16 result that is aligned.
  __device__ __forceinline__ uint4 eight_gates(int table_row, int n) const {
    constexpr uint32_t kOnes = 0x3F803F80;
    return gate ? *reinterpret_cast<const uint4*>(gate.at<uint16_t>(table_row, n))
                : make_uint4(kOnes, kOnes, kOnes, kOnes);
  }

  /// Stores `y`, after the residual if there is one.
  __device__ __forceinline__ void store(int64_t m, int64_t n, float y) const {
    out.store(m, n, base ? add_gated(base.load(m, n), gate ? gate.load(table_rows[m], n) : 1, y, out) : y);
  }
};

}  // namespace halfbyte::kernels
