#include "nn/convolution.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "ops/vae.h"

namespace halfbyte::nn {
namespace {

// For the unfolded rows, their sums and their results. The rest of the scratch is a library's workspace, and slack.
constexpr int64_t kPieceBytes = int64_t{192} << 20;

}  // namespace

Tensor kernel_matrix(const Tensor& kernel, ThreadPool& threads) {
  const int64_t inputs = kernel.dim(1), taps = kernel.cols() / inputs;
  Tensor matrix = Tensor::empty({kernel.rows(), taps * inputs}, DType::f32);
  threads.run(kernel.rows(), [&](int64_t output, int /*worker*/) {
    const std::vector<float> source = kernel.slice_rows(output, output + 1).floats();
    auto* target = matrix.row<float>(output);
    for (int64_t tap = 0; tap < taps; ++tap) {
      for (int64_t input = 0; input < inputs; ++input) *target++ = source[input * taps + tap];
    }
  });
  return matrix;
}

Tensor untransposed_kernel(const Tensor& kernel, int64_t stride, ThreadPool& threads) {
  const int64_t inputs = kernel.dim(0), outputs = kernel.dim(1), taps = kernel.dim(2);
  HB_ASSERT(kernel.dtype() == DType::f32 && taps >= stride && (taps - stride) % 2 == 0);
  const int64_t padding = (taps - stride) / 2, reach = (stride - 1 + padding) / stride;
  Tensor plain = Tensor::empty({stride * outputs, inputs, 2 * reach + 1}, DType::f32);
  threads.run(plain.rows(), [&](int64_t row, int /*worker*/) {
    auto* target = plain.row<float>(row);
    for (int64_t input = 0; input < inputs; ++input) {
      const float* source = kernel.row<float>(input) + row % outputs * taps;
      for (int64_t offset = -reach; offset <= reach; ++offset) {
        const int64_t tap = row / outputs + padding - offset * stride;
        *target++ = tap >= 0 && tap < taps ? source[tap] : 0;
      }
    }
  });
  return plain;
}

void set_row_lengths(const Tensor& directions, const Tensor& lengths, ThreadPool& threads) {
  HB_ASSERT(directions.dtype() == DType::f32 && lengths.size() == directions.rows());
  threads.run(directions.rows(), [&](int64_t row, int /*worker*/) {
    auto* begin = directions.row<float>(row);
    float* end = begin + directions.cols();
    double squares = 0;
    for (const float* value = begin; value != end; ++value) squares += static_cast<double>(*value) * *value;
    const auto factor = static_cast<float>(lengths.data<float>()[row] / std::sqrt(squares));
    for (float* value = begin; value != end; ++value) *value *= factor;
  });
}

Tensor convolve(Context& ctx, const Linear& layer, const Tensor& x, const Window& window, const Tensor& base) {
  if (x.dtype() == DType::f16) return layer.convolve_f16(ctx, x, window, base);
  Tensor out = ctx.empty({x.rows() / window.inputs() * window.outputs(), layer.outputs()}, x.dtype());
  const int64_t row_bytes = (layer.inputs() + layer.outputs()) * element_bytes(x.dtype()) + 4 * layer.outputs();
  const int64_t piece_rows = ceil_div(out.rows(), ceil_div(out.rows() * row_bytes, kPieceBytes));
  for (int64_t first = 0; first < out.rows(); first += piece_rows) {
    const int64_t end = std::min(out.rows(), first + piece_rows);
    const RowSource rows =
        RowSource::plain(window.is_pointwise() ? x.slice_rows(first, end) : ops::unfold(ctx, x, window, first, end));
    if (base) {
      layer.add_to(ctx, {base.slice_rows(first, end)}, rows, out.slice_rows(first, end));
    } else {
      layer(ctx, rows, out.slice_rows(first, end));
    }
  }
  return out;
}

}  // namespace halfbyte::nn
