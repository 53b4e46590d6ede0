// Weights to rotated int8, by the activations' own quantiser.
#include "kernels/gpu/generic/generic.h"
#include "kernels/gpu/generic/quantizers.cuh"
#include "kernels/gpu/weights.cuh"

namespace halfbyte::kernels {
namespace {

struct WeightRow {
  using Args = MatrixView;

  const MatrixView& w;
  int64_t row;

  __device__ WeightRow(const MatrixView& w, int64_t row) : w(w), row(row) {}
  __device__ Chunk load(int col) const { return col < w.cols ? load_weight_chunk(w, row, col) : Chunk{}; }
  __device__ static bool needs_squares() { return false; }
  __device__ static void measure(float /*squares*/) {}
  __device__ static void produce(Chunk& /*chunk*/, int /*col*/) {}
  __device__ void finish(const SinkArgs& sink) const {
    if (threadIdx.x == 0) sink.row_scales[row] *= w.global_scales[row];
  }
};

}  // namespace

DenseOperand generic::expand_rotated(Context& ctx, const QuantMatrix& w) {
  const int64_t cols = padded_cols(Recipe::int8_hadamard, w.cols);
  DenseOperand expanded{ctx.empty({w.rows, cols}, DType::i8), ctx.empty({w.rows}, DType::f32)};
  launch_quantizer<WeightRow, Int8HadamardSink>(
      ctx, w.rows, w.view(),
      {.values = expanded.values, .row_scales = expanded.scales.data<float>(), .cols = static_cast<int>(cols)});
  return expanded;
}

}  // namespace halfbyte::kernels
