// The backward passes that take one row at a time. Bound by memory.
#include "kernels/gpu/generic/generic.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/ragged_rows.cuh"
#include "kernels/gpu/reduce.cuh"

namespace halfbyte::kernels {
namespace {

constexpr int kThreads = 128;
constexpr int kSpan = kThreads * kChunk;

/// The gradient of x, given that of x / rms(x) and two sums over the `count` values that share the norm.
__device__ __forceinline__ void undo_norm(Chunk& gradient, const Chunk& x, float squares, float products, int count,
                                          float eps) {
  const float inverse = 1 / sqrtf(squares / count + eps);
  const float along = products / count * inverse * inverse;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) gradient[i] = inverse * fmaf(-x[i], along, gradient[i]);
}

__device__ __forceinline__ void multiply(Chunk& chunk, const Chunk& factors, float offset = 0) {
#pragma unroll
  for (int i = 0; i < kChunk; ++i) chunk[i] *= offset + factors[i];
}

struct GateArgs {
  RaggedRows gate, dy, out;
  const int32_t* table_rows;
};

__global__ void __launch_bounds__(kThreads) gate_rows(const GateArgs args) {
  await_earlier_kernels();
  const int64_t row = blockIdx.x;
  for (int col = threadIdx.x * kChunk; col < args.dy.width; col += kSpan) {
    Chunk gradient = args.dy.load(row, col);
    multiply(gradient, args.gate.load(args.table_rows[row], col));
    args.out.store(gradient, row, col);
  }
}

struct NormArgs {
  RaggedRows x, gain, scale, dy, base, out;
  const int32_t* table_rows;
  float eps;

  __device__ __forceinline__ Chunk gradient_of_normed(int64_t row, int col) const {
    Chunk gradient = dy.load(row, col);
    multiply(gradient, gain.load(0, col));
    if (scale) multiply(gradient, scale.load(table_rows[row], col), 1);
    return gradient;
  }
};

// The second pass finds its row in the cache.
__global__ void __launch_bounds__(kThreads) undo_row_norms(const __grid_constant__ NormArgs args) {
  await_earlier_kernels();
  const int64_t row = blockIdx.x;
  float squares = 0, products = 0;
  for (int col = threadIdx.x * kChunk; col < args.x.width; col += kSpan) {
    const Chunk x = args.x.load(row, col);
    squares += sum_of_squares(x);
    products += dot_chunks(x, args.gradient_of_normed(row, col));
  }
  squares = reduce_block<Sum>(squares);
  __syncthreads();
  products = reduce_block<Sum>(products);
  for (int col = threadIdx.x * kChunk; col < args.x.width; col += kSpan) {
    Chunk gradient = args.gradient_of_normed(row, col);
    undo_norm(gradient, args.x.load(row, col), squares, products, args.x.width, args.eps);
    const Chunk base = args.base ? args.base.load(row, col) : Chunk{};
#pragma unroll
    for (int i = 0; i < kChunk; ++i) gradient[i] += base[i];
    args.out.store(gradient, row, col);
  }
}

struct SwigluArgs {
  RaggedRows x, dy;
};

__global__ void __launch_bounds__(kThreads) undo_swiglu(const SwigluArgs args) {
  await_earlier_kernels();
  const int64_t row = blockIdx.x;
  for (int col = threadIdx.x * kChunk; col < args.dy.width; col += kSpan) {
    Chunk gates = args.x.load(row, col, 0), values = args.x.load(row, col, 1);
    const Chunk gradient = args.dy.load(row, col);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const float gate = gates[i], open = sigmoid(gate);
      gates[i] = gradient[i] * values[i] * open * (1 + gate * (1 - open));
      values[i] = gradient[i] * gate * open;
    }
    args.x.store(gates, row, col, 0);
    args.x.store(values, row, col, 1);
  }
}

struct HeadArgs {
  RaggedRows x, gain, gradient;
  const float2* rotation;
  int pairs, heads, lanes;
  float eps;

  /// The gradients of the channels that those from `channel` on turn with.
  __device__ __forceinline__ Chunk partners(int64_t row, int head, int channel) const {
    if (pairs % kChunk == 0) return gradient.load(row, channel < pairs ? channel + pairs : channel - pairs, head);
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const int own = channel + i, partner = own < pairs ? own + pairs : own - pairs;
      chunk[i] = own < 2 * pairs ? gradient.rows.load(row, head * gradient.width + partner) : 0;
    }
    return chunk;
  }
};

// Neighbouring lanes hold a head. All have read their partners before any stores.
__global__ void __launch_bounds__(kThreads) undo_head_transforms(const __grid_constant__ HeadArgs args) {
  await_earlier_kernels();
  const int64_t row = blockIdx.x;
  const int channel = threadIdx.x % args.lanes * kChunk;
  for (int first = 0; first < args.heads; first += kThreads / args.lanes) {
    const int wanted = first + threadIdx.x / args.lanes, head = min(wanted, args.heads - 1);
    const Chunk x = args.x.load(row, channel, head);
    Chunk gradient = args.gradient.load(row, channel, head);
    if (channel < 2 * args.pairs) {
      const Chunk partners = args.partners(row, head, channel);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        const int own = channel + i;
        if (own >= 2 * args.pairs) continue;
        const float2 turn = args.rotation[row * args.pairs + (own < args.pairs ? own : own - args.pairs)];
        gradient[i] = fmaf(partners[i], own < args.pairs ? turn.y : -turn.y, gradient[i] * turn.x);
      }
    }
    if (args.gain) multiply(gradient, args.gain.load(0, channel));
    const float squares = reduce_lanes<Sum>(sum_of_squares(x), args.lanes);
    const float products = reduce_lanes<Sum>(dot_chunks(x, gradient), args.lanes);
    if (args.gain) undo_norm(gradient, x, squares, products, args.x.width, args.eps);
    __syncthreads();
    if (wanted == head) args.gradient.store(gradient, row, channel, head);
  }
}

Grid block_for_each_row(const Tensor& rows) { return {.blocks_x = rows.rows(), .threads = kThreads}; }

}  // namespace

void Generic::gate_backward(Context& ctx, const Residual& residual, const Tensor& dy, const Tensor& out) const {
  launch(ctx, gate_rows, block_for_each_row(dy), GateArgs{residual.gate, dy, out, residual.table_rows.data<int32_t>()});
}

void Generic::norm_backward(Context& ctx, const RowSource& norm, const Tensor& dy, const Tensor& base,
                            const Tensor& out) const {
  const Modulation& modulation = norm.modulation;
  launch(ctx, undo_row_norms, block_for_each_row(dy),
         NormArgs{norm.x, norm.gain, modulation.scale, dy, base, out, modulation.table_rows.data<int32_t>(), norm.eps});
}

void Generic::swiglu_backward(Context& ctx, const Tensor& x, const Tensor& dy) const {
  launch(ctx, undo_swiglu, block_for_each_row(dy), SwigluArgs{{x, dy.cols()}, dy});
}

void Generic::transform_backward(Context& ctx, const Tensor& x, int64_t head_dim, const Tensor& gain,
                                 const HeadTransform& transform, const Tensor& gradient) const {
  launch(ctx, undo_head_transforms, block_for_each_row(x),
         HeadArgs{{x, head_dim},
                  gain,
                  {gradient, head_dim},
                  transform.rotation.data<float2>(),
                  static_cast<int>(transform.rotation.cols() / 2),
                  static_cast<int>(x.cols() / head_dim),
                  lanes_of_head(head_dim),
                  transform.eps});
}

}  // namespace halfbyte::kernels
