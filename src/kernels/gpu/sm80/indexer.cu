// The indexer's scores, bound by the tensor cores, or for a few queries by latency.
//
// A warp holds all heads of one query in registers as the MMA's rows, and streams keys past them straight from the
// cache; the warps beside it read the same keys. An MMA does not care in which order its columns come, so each thread
// takes 8 neighbouring channels of both operands with one load.
#include <algorithm>

#include "kernels/gpu/alignment.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/rows.cuh"
#include "kernels/gpu/sm80/indexed_rows.cuh"
#include "kernels/gpu/sm80/ptx.cuh"
#include "kernels/gpu/sm80/sm80.h"
#include "kernels/indexed_attention.h"

namespace halfbyte::kernels {
namespace {

constexpr int kWidth = 128;
constexpr int kPairs = sparse::kPairs;
constexpr int kMostHeads = 64;
constexpr int kHeadTiles = kMostHeads / 16;
constexpr int kLoads = kWidth / 32;  // of a thread, for one head or key
constexpr int kWarps = 4;
constexpr int kResidentBlocks = 2;

struct IndexerArgs {
  Rows q;
  Rows weights;
  const float2* rotation;
  ListView keys;
  Rows scores;
  int rows;
  int heads;
  int keys_per_warp;
  int too_few;
  float scale;
};

/// With g = lane / 4 and t = lane % 4, a thread holds heads g, g + 8, ... at channels 32i + 8t to 32i + 8t + 7.
struct Query {
  uint32_t fragments[kHeadTiles][2 * kLoads][4];
  float weights[kHeadTiles][2];

  __device__ Query(const IndexerArgs& args, int row) {
    const int g = threadIdx.x % kWarpSize / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int eighth = 0; eighth < 2 * kHeadTiles; ++eighth) {
      const int head = min(8 * eighth + g, args.heads - 1);
      const float weight = decode_bf16(*args.weights.at<uint16_t>(row, head));
      weights[eighth / 2][eighth % 2] = head == 8 * eighth + g ? weight * args.scale : 0;
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const uint4 eight = *reinterpret_cast<const uint4*>(args.q.at<uint16_t>(row, head * kWidth + 32 * i + 8 * t));
        const uint32_t words[] = {eight.x, eight.y, eight.z, eight.w};
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          const int pair = 16 * i + word - (kWidth / 2 - kPairs);
          fragments[eighth / 2][2 * i + word / 2][word % 2 * 2 + eighth % 2] =
              pair < 0 ? words[word]
                       : sparse::turn_to_bf16(low_bf16(words[word]), high_bf16(words[word]),
                                              args.rotation[int64_t{row} * kPairs + pair + 4 * t]);
        }
      }
    }
  }
};

/// A thread's channels of key g of eight, as they are stored.
template <bool kIsFp8>
struct Keys {
  uint32_t words[kIsFp8 ? 2 * kLoads : 4 * kLoads];

  __device__ explicit Keys(const uint8_t* key) {
    const int t = threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if constexpr (kIsFp8) {
        const uint32_t* source = reinterpret_cast<const uint32_t*>(key) + 8 * i + 2 * t;
        words[2 * i] = source[0], words[2 * i + 1] = source[1];
      } else {
        const uint4 eight = reinterpret_cast<const uint4*>(key)[4 * i + t];
        words[4 * i] = eight.x, words[4 * i + 1] = eight.y, words[4 * i + 2] = eight.z, words[4 * i + 3] = eight.w;
      }
    }
  }

  __device__ uint32_t pair(int step, int half) const {
    if constexpr (kIsFp8) {
      return decode_e4m3_pair(words[step], half);
    } else {
      return words[2 * step + half];
    }
  }
};

/// The score of key 2t + g % 2, before its own scale.
template <bool kIsFp8>
__device__ __forceinline__ float score_eight(const Query& query, const Keys<kIsFp8>& keys) {
  float dots[kHeadTiles][4] = {};
#pragma unroll
  for (int step = 0; step < 2 * kLoads; ++step) {
    const uint32_t low = keys.pair(step, 0), high = keys.pair(step, 1);
#pragma unroll
    for (int tile = 0; tile < kHeadTiles; ++tile) mma_bf16(dots[tile], query.fragments[tile][step], low, high);
  }
  float sums[2] = {};
#pragma unroll
  for (int i = 0; i < 4 * kHeadTiles; ++i)
    sums[i % 2] = fmaf(query.weights[i / 4][i / 2 % 2], fmaxf(dots[i / 4][i % 4], 0), sums[i % 2]);
  const bool is_odd = threadIdx.x / 4 % 2 == 1;
  float score = (is_odd ? sums[1] : sums[0]) + shuffle_xor(is_odd ? sums[0] : sums[1], 4);
  score += shuffle_xor(score, 8);
  return score + shuffle_xor(score, 16);
}

template <bool kIsFp8>
__global__ void __launch_bounds__(kWarps* kWarpSize, kResidentBlocks) score_keys_with_mma(const IndexerArgs args) {
  constexpr int64_t kKeyBytes = kIsFp8 ? kWidth + 4 : 2 * kWidth;
  await_earlier_kernels();
  const int64_t task = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  const int row = static_cast<int>(task % args.rows), lane = threadIdx.x % kWarpSize;
  const int begin = static_cast<int>(task / args.rows) * args.keys_per_warp;
  const Span span = args.keys.span(row);
  const int count = args.keys.entries(span);
  const int end = min(count, begin + args.keys_per_warp);
  if (count <= args.too_few || begin >= end) return;

  const auto key = [&](int entry) { return args.keys.pages.data + (span.first + min(entry, end - 1)) * kKeyBytes; };
  for (int byte = 0; byte < kKeyBytes; byte += 64) prefetch_to_l2(key(begin + lane) + byte);
  Keys<kIsFp8> next(key(begin + lane / 4));
  const Query query(args, row);
#pragma unroll 2
  for (int first = begin; first < end; first += 8) {
    const Keys<kIsFp8> keys = next;
    next = Keys<kIsFp8>(key(first + 8 + lane / 4));
    const int entry = first + lane % 4 * 2 + lane / 4 % 2;
    const float scale = kIsFp8 ? *reinterpret_cast<const float*>(key(entry) + kWidth) : 1;
    const float score = score_eight(query, keys) * scale;
    if (lane < 8 && entry < end) *args.scores.at<float>(row, entry) = score;
  }
}

}  // namespace

void Sm80::score_keys(Context& ctx, const IndexQuery& query, int64_t too_few, const Tensor& scores) const {
  const RowPages& keys = query.keys.rows;
  const bool is_fp8 = keys.format.encoding == RowEncoding::fp8_whole;
  const bool is_readable = keys.page_rows == 1 && keys.pages.is_contiguous() &&
                           (is_fp8 || (keys.format.encoding == RowEncoding::bf16 && is_aligned(keys.pages)));
  if (!is_readable || keys.format.width != kWidth || query.rotation.cols() != 2 * kPairs ||
      query.weights.cols() > kMostHeads || query.q.dtype() != DType::bf16 || !is_aligned(query.q)) {
    return Generic::score_keys(ctx, query, too_few, scores);
  }
  ctx.note_use("sm80.indexer");
  // Enough warps for a few waves, each with enough keys to pay for loading its query.
  const int64_t warps = int64_t{4} * kResidentBlocks * kWarps * ctx.gpu().multiprocessors;
  const int64_t keys_per_warp = std::clamp<int64_t>(round_up(scores.size() / warps, 32), 32, 1024);
  launch(ctx, is_fp8 ? score_keys_with_mma<true> : score_keys_with_mma<false>,
         {.blocks_x = ceil_div(scores.rows() * ceil_div(scores.cols(), keys_per_warp), kWarps),
          .threads = kWarps * kWarpSize},
         IndexerArgs{query.q, query.weights, query.rotation.data<float2>(), query.keys, scores,
                     static_cast<int>(scores.rows()), static_cast<int>(query.weights.cols()),
                     static_cast<int>(keys_per_warp), static_cast<int>(too_few), index_scale(query)});
}

}  // namespace halfbyte::kernels
