// Attention's backward pass in f32, for any head size. Neighbouring lanes hold one row of a head.
#include "kernels/gpu/attention_backward_view.cuh"
#include "kernels/gpu/generic/generic.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/ragged_rows.cuh"
#include "kernels/gpu/reduce.cuh"

namespace halfbyte::kernels {
namespace {

constexpr int kThreads = 128;

struct StatisticsArgs {
  RaggedRows out, d_out;
  const float* log_sums;
  QueryStatistics statistics;
  int rows, lanes;
};

__global__ void __launch_bounds__(kThreads) gather_statistics(const __grid_constant__ StatisticsArgs args) {
  await_earlier_kernels();
  const int query = blockIdx.x * (kThreads / args.lanes) + threadIdx.x / args.lanes;
  const int head = blockIdx.y, channel = threadIdx.x % args.lanes * kChunk;
  const bool is_real = query < args.rows;
  const float part =
      is_real ? dot_chunks(args.out.load(query, channel, head), args.d_out.load(query, channel, head)) : 0;
  const float mean = reduce_lanes<Sum>(part, args.lanes);
  if (channel != 0 || query >= args.statistics.tiles * kQueryTile) return;
  args.statistics.mean(head, query) = mean;
  args.statistics.log_sum(head, query) =
      is_real ? args.log_sums[int64_t{head} * args.rows + query] * std::numbers::log2e_v<float> : 0;
}

/// There are two passes of one form. A pass owns some rows and streams all those of the other side: for keys, `own` is
/// (k, v) and `other` is (q, d_out); for queries it is the other way round. The first of each pair gives the scores,
/// and the second the gradient of the weights.
struct Pass {
  RaggedRows own[2], other[2];
  RaggedRows gradients[2];  ///< of `own`; queries have no second
  QueryStatistics statistics;
  int rows;
  float score_scale;  ///< to a base-2 logit
  float scale;        ///< to a natural one
  bool owns_keys;
  int lanes;
};

__global__ void __launch_bounds__(kThreads) pass_rows(const __grid_constant__ Pass pass) {
  await_earlier_kernels();
  const int wanted = blockIdx.x * (kThreads / pass.lanes) + threadIdx.x / pass.lanes, row = min(wanted, pass.rows - 1);
  const int head = blockIdx.y, channel = threadIdx.x % pass.lanes * kChunk;
  const Chunk own[] = {pass.own[0].load(row, channel, head), pass.own[1].load(row, channel, head)};
  Chunk sums[2] = {};
  for (int streamed = 0; streamed < pass.rows; ++streamed) {
    const Chunk other[] = {pass.other[0].load(streamed, channel, head), pass.other[1].load(streamed, channel, head)};
    const int query = pass.owns_keys ? streamed : row;
    const float score = reduce_lanes<Sum>(dot_chunks(own[0], other[0]), pass.lanes);
    const float d_weight = reduce_lanes<Sum>(dot_chunks(own[1], other[1]), pass.lanes);
    const float weight = exp2f(fmaf(score, pass.score_scale, -pass.statistics.log_sum(head, query)));
    const float d_score = weight * (d_weight - pass.statistics.mean(head, query)) * pass.scale;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      sums[0][i] = fmaf(d_score, other[0][i], sums[0][i]);
      sums[1][i] = fmaf(weight, other[1][i], sums[1][i]);
    }
  }
  if (wanted != row) return;
  pass.gradients[0].store(sums[0], row, channel, head);
  if (pass.owns_keys) pass.gradients[1].store(sums[1], row, channel, head);
}

Grid lanes_for_each_row(int64_t rows, int64_t heads, int lanes) {
  return {.blocks_x = ceil_div(rows, kThreads / lanes), .blocks_y = heads, .threads = kThreads};
}

}  // namespace

Tensor generic::query_statistics(Context& ctx, const AttentionOutput& attended, const Tensor& d_out) {
  const int64_t heads = attended.log_sums.rows(), rows = d_out.rows(), head_dim = d_out.cols() / heads;
  const Tensor statistics = ctx.empty({heads, ceil_div(rows, kQueryTile), 2, kQueryTile}, DType::f32);
  const int lanes = lanes_of_head(head_dim);
  launch(ctx, gather_statistics, lanes_for_each_row(round_up(rows, kQueryTile), heads, lanes),
         StatisticsArgs{{attended.out, head_dim},
                        {d_out, head_dim},
                        attended.log_sums.data<float>(),
                        statistics,
                        static_cast<int>(rows),
                        lanes});
  return statistics;
}

void Generic::attention_backward(Context& ctx, const Heads& heads, const AttentionOutput& attended, const Tensor& d_out,
                                 const Heads& gradients) const {
  ctx.note_use("generic.attention_backward");
  const Tensor statistics = generic::query_statistics(ctx, attended, d_out);
  const auto view = [&](const Tensor& tensor) { return RaggedRows(tensor, heads.head_dim); };
  const int lanes = lanes_of_head(heads.head_dim);
  for (const bool owns_keys : {true, false}) {
    launch(ctx, pass_rows, lanes_for_each_row(d_out.rows(), heads.query_heads(), lanes),
           Pass{{view(owns_keys ? heads.k : heads.q), view(owns_keys ? heads.v : d_out)},
                {view(owns_keys ? heads.q : heads.k), view(owns_keys ? d_out : heads.v)},
                {view(owns_keys ? gradients.k : gradients.q), view(gradients.v)},
                statistics,
                static_cast<int>(heads.q.rows()),
                log2_score_scale(heads.head_dim),
                static_cast<float>(1 / std::sqrt(heads.head_dim)),
                owns_keys,
                lanes});
  }
}

}  // namespace halfbyte::kernels
