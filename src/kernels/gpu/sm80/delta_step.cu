// One token of the delta net in one launch: convolution, norms, gates and the update. For one sequence it is bound by
// latency, so the state is fetched to L2 while the GEMM before it runs, and there are only two barriers: the result
// is read from the old matrix, as exp(g) S^T q + (k . q) delta. A block takes half the columns of one head.
//
// A few tentative rows of one sequence run through the same arithmetic in turn, with the matrix held in registers.
#include "kernels/gpu/launch.h"
#include "kernels/gpu/sm80/delta_convolve.cuh"
#include "kernels/gpu/sm80/shared_tile.cuh"

namespace halfbyte::kernels::sm80 {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kCols = kDeltaHeadDim / 2;
constexpr int kQuads = kCols / 4;                            // threads across the block's columns
constexpr int kDepth = kDeltaHeadDim / (kThreads / kQuads);  // rows of the matrix that a thread holds
constexpr int kFilterWarps = 2;                              // the others take the gates
constexpr int kLineBytes = 128;

struct StepArgs {
  DeltaView view;
  Rows x;
  Rows gate_weights;
  int hidden;
};

/// What the block works out for one row.
struct SharedRow {
  uint4 qkv[3][PieceFilter::kLanes];
  float2 gates[kWarps - kFilterWarps];
  float4 key_reads[kWarps][kQuads];
  float4 query_reads[kWarps][kQuads];
  float overlaps[kWarps];
};

struct Place {
  const int row = blockIdx.y;  // the first of the run
  const int head = blockIdx.x / 2;
  const int half = blockIdx.x % 2;
  const int warp = threadIdx.x / kWarpSize;
  const int quad = threadIdx.x % kQuads;
  const int depth = threadIdx.x / kQuads;
  const int col = half * kCols + quad * 4;

  __device__ float4* in(float* matrix, int i) const {
    return reinterpret_cast<float4*>(matrix + (depth * kDepth + i) * kDeltaHeadDim + col);
  }
  /// A kernel for more rows than the run has repeats the last.
  __device__ int row_of(const DeltaView& view, int step) const { return row + min(step, view.run_rows - 1); }
  /// Sixteen lanes each take q, k and v. The rest of the second warp repeats v.
  __device__ int part() const { return min(static_cast<int>(threadIdx.x) / PieceFilter::kLanes, 2); }
  __device__ int filter_col(const DeltaNetSizes& sizes) const {
    return (part() == 0   ? sizes.query_col(head)
            : part() == 1 ? sizes.key_col(head)
                          : sizes.value_col(head)) +
           threadIdx.x % PieceFilter::kLanes * PieceFilter::kCols;
  }
};

__device__ void prefetch_operands(const StepArgs& args, const Place& at) {
  const DeltaView& view = args.view;
  const int sequence = guess_before_awaiting(view.sequences + at.row);
  static_assert(kDepth * 4 * sizeof(float) == kLineBytes, "the threads that share a line each fetch it for one row");
  prefetch_to_l2(at.in(view.matrix(sequence, at.head), at.quad % kDepth));
  for (int col = threadIdx.x * kLineBytes / 2; col < args.hidden; col += kThreads * kLineBytes / 2)
    prefetch_to_l2(args.gate_weights.at<uint16_t>(at.half * view.sizes.value_heads + at.head, col));
  if (at.warp >= kFilterWarps) return;
  for (int tap = 0; tap < kDeltaTaps; ++tap) {
    prefetch_to_l2(view.history.at<uint16_t>(sequence * kDeltaTaps + tap, at.filter_col(view.sizes)));
    prefetch_to_l2(view.filters + tap * view.sizes.channels() + at.filter_col(view.sizes));
  }
}

template <int kRows>
__device__ __forceinline__ void convolve(const DeltaView& view, const Place& at, int sequence, int position,
                                         SharedRow (&shared)[kRows]) {
  constexpr int kEarlier = kDeltaTaps - 1;
  const PieceFilter filter(view, at.filter_col(view.sizes));
  uint4 window[kEarlier + kRows];
#pragma unroll
  for (int step = 0; step < kRows; ++step) window[kEarlier + step] = filter.input(at.row_of(view, step));
#pragma unroll
  for (int back = 1; back <= kEarlier; ++back) window[kEarlier - back] = filter.remembered(sequence, position - back);
  const bool has_piece = threadIdx.x < 3 * PieceFilter::kLanes;
#pragma unroll
  for (int step = 0; step < kRows; ++step) {
    const uint4 result = filter(window + step);
    if (has_piece) shared[step].qkv[at.part()][threadIdx.x % PieceFilter::kLanes] = result;
  }
  const bool is_first_reader = at.head % (view.sizes.value_heads / view.sizes.key_heads) == 0;
  if (!has_piece || at.half != 0 || (at.part() != 2 && !is_first_reader)) return;
  if constexpr (kRows == 1) {
    *filter.slot(sequence, position) = window[kEarlier];
  } else {
#pragma unroll
    for (int i = 0; i < kRows * kDeltaTaps; ++i) {
      const int step = i / kDeltaTaps, tap = i % kDeltaTaps;
      // The oldest tap is three positions back, which is the slot of the next position.
      const int slot = step * kDeltaTaps + (position + step + tap + 1) % kDeltaTaps;
      if (step < view.run_rows)
        *reinterpret_cast<uint4*>(view.history_trail.at<uint16_t>(slot, at.filter_col(view.sizes))) =
            window[step + tap];
    }
  }
}

__device__ __forceinline__ float add_dot(float sum, const uint4& a, const uint4& b) {
  const uint32_t left[] = {a.x, a.y, a.z, a.w}, right[] = {b.x, b.y, b.z, b.w};
#pragma unroll
  for (int i = 0; i < 4; ++i)
    sum = fmaf(low_bf16(left[i]), low_bf16(right[i]), fmaf(high_bf16(left[i]), high_bf16(right[i]), sum));
  return sum;
}

template <int kRows>
__device__ __forceinline__ void multiply_gates(const StepArgs& args, const Place& at, SharedRow (&shared)[kRows]) {
  constexpr int kInFlight = kRows > 4 ? 2 : 4;
  constexpr int kStride = (kWarps - kFilterWarps) * kWarpSize * 8;
  float b[kRows] = {}, a[kRows] = {};
  for (int first = (threadIdx.x - kFilterWarps * kWarpSize) * 8; first < args.hidden; first += kInFlight * kStride) {
    uint4 x[kInFlight][kRows], weights[kInFlight][2];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int col = first + i * kStride;
      const auto load = [&](const Rows& rows, int row) {
        return col < args.hidden ? *reinterpret_cast<const uint4*>(rows.at<uint16_t>(row, col)) : uint4{};
      };
#pragma unroll
      for (int step = 0; step < kRows; ++step) x[i][step] = load(args.x, at.row_of(args.view, step));
      weights[i][0] = load(args.gate_weights, at.head);
      weights[i][1] = load(args.gate_weights, args.view.sizes.value_heads + at.head);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
#pragma unroll
      for (int step = 0; step < kRows; ++step) {
        b[step] = add_dot(b[step], x[i][step], weights[i][0]);
        a[step] = add_dot(a[step], x[i][step], weights[i][1]);
      }
    }
  }
#pragma unroll
  for (int step = 0; step < kRows; ++step) {
    const float2 sums{reduce_lanes<Sum>(b[step]), reduce_lanes<Sum>(a[step])};
    if (threadIdx.x % kWarpSize == 0) shared[step].gates[at.warp - kFilterWarps] = sums;
  }
}

__device__ __forceinline__ float element(const uint4& piece, int i) {
  const uint32_t pairs[] = {piece.x, piece.y, piece.z, piece.w};
  return i % 2 == 0 ? low_bf16(pairs[i / 2]) : high_bf16(pairs[i / 2]);
}

__device__ __forceinline__ float4 add_scaled(const float4& sum, float factor, const float4& x) {
  return {fmaf(factor, x.x, sum.x), fmaf(factor, x.y, sum.y), fmaf(factor, x.z, sum.z), fmaf(factor, x.w, sum.w)};
}
__device__ __forceinline__ float4 scaled(float factor, const float4& x) {
  return {factor * x.x, factor * x.y, factor * x.z, factor * x.w};
}

/// This warp's share of S^T k, S^T q and k . q.
__device__ __forceinline__ void read_matrix(const float4 (&matrix)[kDepth], const Place& at, SharedRow& shared) {
  const uint4 q = shared.qkv[0][at.depth], k = shared.qkv[1][at.depth];
  float4 by_key{}, by_query{};
#pragma unroll
  for (int i = 0; i < kDepth; ++i) {
    by_key = add_scaled(by_key, element(k, i), matrix[i]);
    by_query = add_scaled(by_query, element(q, i), matrix[i]);
  }
  const auto both = [](float value) { return value + shuffle_xor(value, kQuads); };
  const auto join = [&](const float4& x) { return float4{both(x.x), both(x.y), both(x.z), both(x.w)}; };
  by_key = join(by_key), by_query = join(by_query);
  const float overlap = both(add_dot(0, q, k));
  if (at.depth % 2 == 0) shared.key_reads[at.warp][at.quad] = by_key;
  if (at.depth % 2 == 1) shared.query_reads[at.warp][at.quad] = by_query;
  if (threadIdx.x % kWarpSize == 0) shared.overlaps[at.warp] = overlap;
}

__device__ __forceinline__ float4 sum_warps(const float4 (&shares)[kWarps][kQuads], int quad) {
  float4 sum{};
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) sum = add_scaled(sum, 1, shares[warp][quad]);
  return sum;
}

__device__ __forceinline__ void store_result(const DeltaView& view, const Place& at, int row, const SharedRow& shared,
                                             float decay, const float4& delta) {
  float overlap = 0;
#pragma unroll
  for (const float share : shared.overlaps) overlap += share;
  const float4 read = add_scaled(scaled(decay, sum_warps(shared.query_reads, at.quad)), overlap, delta);
  const float4 out = scaled(1 / sqrtf(kDeltaHeadDim), read);
  *reinterpret_cast<uint2*>(view.out.at<uint16_t>(row, at.head * kDeltaHeadDim + at.col)) = {pack_bf16(out.x, out.y),
                                                                                             pack_bf16(out.z, out.w)};
}

/// One row of the rule. It holds a barrier.
__device__ __forceinline__ void advance(const DeltaView& view, const Place& at, int row, float rate, float bias,
                                        SharedRow& shared, float4 (&matrix)[kDepth]) {
  read_matrix(matrix, at, shared);
  float b = 0, a = 0;
#pragma unroll
  for (const float2& share : shared.gates) b += share.x, a += share.y;
  const float strength = write_strength(b), decay = expf(log_decay(a, rate, bias));
  __syncthreads();

  const uint2 v = reinterpret_cast<const uint2*>(shared.qkv[2])[at.col / 4];
  const float4 value{low_bf16(v.x), high_bf16(v.x), low_bf16(v.y), high_bf16(v.y)};
  const float4 delta = scaled(strength, add_scaled(value, -decay, sum_warps(shared.key_reads, at.quad)));
  if (at.depth == 0) store_result(view, at, row, shared, decay, delta);
  const uint4 k = shared.qkv[1][at.depth];
#pragma unroll
  for (int i = 0; i < kDepth; ++i) matrix[i] = add_scaled(scaled(decay, matrix[i]), element(k, i), delta);
}

/// With `kRows` above 1, for up to that many tentative rows.
template <int kRows>
__global__ void __launch_bounds__(kThreads, kRows == 1 ? 2 : 1) step_delta_net(const __grid_constant__ StepArgs args) {
  __shared__ SharedRow shared[kRows];
  const DeltaView& view = args.view;
  const Place at;
  prefetch_operands(args, at);
  const float rate = view.decay_rates[at.head], bias = view.step_biases[at.head];
  await_earlier_kernels();
  const int sequence = view.sequences[at.row], position = view.positions[at.row];
  float* stored = view.matrix(sequence, at.head);
  float4 matrix[kDepth];
#pragma unroll
  for (int i = 0; i < kDepth; ++i) matrix[i] = position > 0 ? *at.in(stored, i) : float4{};
  if (at.warp < kFilterWarps) {
    convolve(view, at, sequence, position, shared);
  } else {
    multiply_gates(args, at, shared);
  }
  __syncthreads();
  for (int step = 0; step < (kRows == 1 ? 1 : view.run_rows); ++step) {
    advance(view, at, at.row + step, rate, bias, shared[step], matrix);
    float* target = kRows == 1 ? stored : view.matrix_after(step, at.head);
#pragma unroll
    for (int i = 0; i < kDepth; ++i) *at.in(target, i) = matrix[i];
  }
}

}  // namespace

void delta_step(Context& ctx, const DeltaNetCall& call, const Tensor& x) {
  ctx.note_use("sm80.delta_step");
  const auto kernel = !call.is_tentative() ? step_delta_net<1>
                      : x.rows() <= 4      ? step_delta_net<4>
                                           : step_delta_net<kMostTentativeRows>;
  launch(ctx, kernel, {.blocks_x = 2 * call.weights.sizes.value_heads, .blocks_y = call.runs(), .threads = kThreads},
         StepArgs{DeltaView(call), x, call.weights.gates.codes, static_cast<int>(x.cols())});
}

}  // namespace halfbyte::kernels::sm80
