// Sparse attention over gathered rows of 512 values with `mma.sync`, bound by the gather.
//
// A block takes 16 heads of one query. Each of its warps holds a quarter of the channels of q and of the result, and
// gathers that quarter of every row; the warps meet only to add up their parts of the scores.
#include "kernels/gpu/sm80/sm80.h"

#include "kernels/gpu/alignment.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/reduce.cuh"
#include "kernels/gpu/rows.cuh"
#include "kernels/gpu/sm80/indexed_rows.cuh"
#include "kernels/gpu/sm80/ptx.cuh"
#include "kernels/indexed_attention.h"

namespace halfbyte::kernels {
namespace {

using namespace sparse;

constexpr int kWarps = 4;
constexpr int kHeads = 16;
constexpr int kKeys = kWarpSize;
constexpr int kChannels = kWidth / kWarps;
constexpr int kPieces = kChannels / 8;

struct AttendArgs {
  Rows q;
  Rows out;
  ListView lists[2];
  const float2* rotation;
  const float2* out_rotation;
  const float* sinks;
  bool normalizes;
  float eps;
  int heads;
  int head_tiles;
};

struct SharedStorage {
  uint4 keys[kWarps][kKeys][kPieces + 1];
  float4 parts[kWarps][kKeys / 8][kWarpSize];
};

/// With g = lane / 4 and t = lane % 4, a thread holds heads g and g + 8 at channels 2t and 2t + 1 of each piece.
class Quarter {
 public:
  __device__ Quarter(const AttendArgs& args, SharedStorage& shared) : args_(args), shared_(shared) {
    float squares[kKeys / 8][4] = {};
#pragma unroll
    for (int i = 0; i < 2 * kPieces; ++i) {
      const uint32_t pair = *args.q.at<uint32_t>(query_, word(min(head(i % 2), args.heads - 1), i / 2));
      const float low = low_bf16(pair), high = high_bf16(pair);
      squares[0][i % 2] = fmaf(low, low, fmaf(high, high, squares[0][i % 2]));
      q_[i / 4][i % 4] = turn_to_bf16(low, high, angle(args.rotation, i / 2));
    }
    add_across_warps(squares);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      scale_[h] = score_scale(reduce_lanes<Sum>(squares[0][h], 4), args.normalizes, args.eps);
      largest_[h] = fmaxf(args.sinks[min(head(h), args.heads - 1)] * kLog2E, kLowestScore);
      total_[h] = lane_ % 4 == 0 ? 1 : 0;
    }
  }

  __device__ void add_list(const ListView& list) {
    const Span span = list.span(query_);
    for (int first = 0; first < list.entries(span); first += kKeys) {
      const int row = first + lane_ < list.entries(span) ? list.row(span, list.index(query_, first + lane_)) : -1;
      gather(list.pages, row);
      float scores[kKeys / 8][4] = {};
      score(scores);
      add_across_warps(scores);
      weigh(scores, __ballot_sync(0xFFFFFFFFU, row >= 0));
      add_values(scores);
    }
  }

  __device__ void store() const {
    const float finish[] = {1 / reduce_lanes<Sum>(total_[0], 4), 1 / reduce_lanes<Sum>(total_[1], 4)};
#pragma unroll
    for (int i = 0; i < 2 * kPieces; ++i) {
      const int piece = i / 2, h = i % 2;
      const float2 back = angle(args_.out_rotation, piece);
      const uint32_t pair =
          turn_to_bf16(sums_[piece][2 * h] * finish[h], sums_[piece][2 * h + 1] * finish[h], {back.x, -back.y});
      if (head(h) < args_.heads) *args_.out.at<uint32_t>(query_, word(head(h), piece)) = pair;
    }
  }

 private:
  __device__ int head(int h) const { return blockIdx.x % args_.head_tiles * kHeads + lane_ / 4 + 8 * h; }
  __device__ int word(int head, int piece) const {
    return head * kWidth / 2 + (warp_ * kPieces + piece) * 4 + lane_ % 4;
  }

  __device__ float2 angle(const float2* rotation, int piece) const {
    const int pair = 4 * (piece - kPieces) + kPairs;
    const bool turns = pair >= 0 && warp_ == kWarps - 1 && rotation != nullptr;
    return turns ? rotation[int64_t{query_} * kPairs + pair + lane_ % 4] : make_float2(1, 0);
  }

  __device__ void add_across_warps(float (&values)[kKeys / 8][4]) const {
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kKeys / 8; ++j)
      shared_.parts[warp_][j][lane_] = make_float4(values[j][0], values[j][1], values[j][2], values[j][3]);
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kKeys / 8; ++j) {
      float4 sum = shared_.parts[0][j][lane_];
#pragma unroll
      for (int warp = 1; warp < kWarps; ++warp) {
        const float4 part = shared_.parts[warp][j][lane_];
        sum = make_float4(sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w);
      }
      values[j][0] = sum.x, values[j][1] = sum.y, values[j][2] = sum.z, values[j][3] = sum.w;
    }
  }

  /// Lane i names the row of key i. One that is absent becomes zeros.
  __device__ void gather(const PagesView& pages, int own_row) const {
    const int col = warp_ * kChannels + lane_ % kPieces * 8;
    __syncwarp();
#pragma unroll 4
    for (int key = lane_ / kPieces; key < kKeys; key += kWarpSize / kPieces) {
      const int row = shuffle_from(own_row, key);
      uint4& target = shared_.keys[warp_][key][lane_ % kPieces];
      if (pages.fp8_width == 0) {
        copy_async(&target, pages.values(max(row, 0)) + 2 * col, row >= 0);
      } else {
        target = row < 0 ? uint4{} : load_fp8_piece(pages, row, col);
      }
    }
    commit_copies();
    await_copies<0>();
    __syncwarp();
  }

  __device__ void score(float (&scores)[kKeys / 8][4]) const {
#pragma unroll
    for (int i = 0; i < kPieces / 4 * kKeys / 8; ++i) {
      const int steps = i / (kKeys / 8), j = i % (kKeys / 8);
      uint32_t keys[4];
      load_matrices(keys, &shared_.keys[warp_][8 * j + lane_ % 8][4 * steps + lane_ / 8]);
      mma_bf16(scores[j], q_[2 * steps], keys[0], keys[1]);
      mma_bf16(scores[j], q_[2 * steps + 1], keys[2], keys[3]);
    }
  }

  __device__ void weigh(float (&scores)[kKeys / 8][4], uint32_t present) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float best = largest_[h];
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        float& score = scores[i / 2][2 * h + i % 2];
        score = (present >> (i / 2 * 8 + lane_ % 4 * 2 + i % 2) & 1) != 0 ? score * scale_[h] : -INFINITY;
        best = fmaxf(best, score);
      }
      best = reduce_lanes<Max>(best, 4);
      const float rescale = fast_exp2(largest_[h] - best);
      largest_[h] = best;
      total_[h] *= rescale;
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        float& score = scores[i / 2][2 * h + i % 2];
        total_[h] += score = fast_exp2(score - best);
      }
#pragma unroll
      for (auto& sums : sums_) sums[2 * h] *= rescale, sums[2 * h + 1] *= rescale;
    }
  }

  __device__ void add_values(const float (&weights)[kKeys / 8][4]) {
#pragma unroll
    for (int j = 0; j < kKeys / 8; j += 2) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        pairs[i] = pack_bf16(weights[j + i / 2][i % 2 * 2], weights[j + i / 2][i % 2 * 2 + 1]);
#pragma unroll
      for (int piece = 0; piece < kPieces; piece += 2) {
        uint32_t values[4];
        load_matrices_transposed(values, &shared_.keys[warp_][8 * j + lane_ % 16][piece + lane_ / 16]);
        mma_bf16(sums_[piece], pairs, values[0], values[1]);
        mma_bf16(sums_[piece + 1], pairs, values[2], values[3]);
      }
    }
  }

  const AttendArgs& args_;
  SharedStorage& shared_;
  int lane_ = threadIdx.x % kWarpSize, warp_ = threadIdx.x / kWarpSize, query_ = blockIdx.x / args_.head_tiles;
  uint32_t q_[kPieces / 2][4];
  float sums_[kPieces][4] = {};
  float scale_[2], largest_[2], total_[2];  ///< scores are in base 2, and totals by lane
};

__global__ void __launch_bounds__(kWarps* kWarpSize, 3) attend_in_quarters(const __grid_constant__ AttendArgs args) {
  __shared__ SharedStorage shared;
  await_earlier_kernels();
  Quarter quarter(args, shared);
#pragma unroll 1
  for (const ListView& list : args.lists) quarter.add_list(list);
  quarter.store();
}

bool can_gather(const RowPages& rows) {
  const RowFormat& format = rows.format;
  if (format.encoding == RowEncoding::bf16) return format.width == kWidth && is_aligned(rows.pages);
  return format == RowFormat{RowEncoding::fp8_blocks, kWidth, 2 * kPairs} &&
         (reinterpret_cast<uintptr_t>(rows.pages.data()) | rows.pages.row_stride()) % 8 == 0;
}

}  // namespace

bool Sm80::has_real_sizes(const IndexedAttention& attention) {
  const auto can_turn = [](const Tensor& rotation) { return !rotation || rotation.cols() == 2 * kPairs; };
  const auto& [first, second] = attention.lists;
  return attention.q.dtype() == DType::bf16 && is_aligned(attention.q) && can_gather(first.rows) &&
         (!second.rows || can_gather(second.rows)) && can_turn(attention.turn.rotation) &&
         can_turn(attention.out_rotation);
}

void Sm80::indexed_attention(Context& ctx, const IndexedAttention& attention, const Tensor& out) const {
  if (!has_real_sizes(attention)) return Generic::indexed_attention(ctx, attention, out);
  ctx.note_use("sm80.sparse_attention");
  const int64_t head_tiles = ceil_div(attention.heads(), kHeads);
  launch(ctx, attend_in_quarters, {.blocks_x = out.rows() * head_tiles, .threads = kWarps * kWarpSize},
         AttendArgs{attention.q,
                    out,
                    {attention.lists[0], attention.lists[1]},
                    attention.turn.rotation.data<float2>(),
                    attention.out_rotation.data<float2>(),
                    attention.sinks.data<float>(),
                    attention.turn.normalizes,
                    attention.turn.eps,
                    static_cast<int>(attention.heads()),
                    static_cast<int>(head_tiles)});
}

}  // namespace halfbyte::kernels
