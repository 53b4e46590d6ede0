// A producer, ParoQuant's rotation and the E4M3 quantiser in one launch. With few rows its latency is what counts; with
// many, instruction issue bounds it. For its latency it also takes a few rows that have no rotation.
//
// A warp keeps one group's `ShufflePlan` in registers and takes row after row through it. A cluster spans a row, and
// its warps post their largest values to each other's shared memory.
#include <algorithm>

#include "kernels/gpu/alignment.h"
#include "kernels/gpu/generic/quantizers.cuh"
#include "kernels/gpu/sm90/pipeline.cuh"
#include "kernels/gpu/sm90/sm90.h"
#include "kernels/shuffle_plan.h"

namespace halfbyte::kernels::sm90 {
namespace {

using Kind = RowSource::Kind;

constexpr int kFewRows = 8;
constexpr int kMostWarps = 20;
constexpr int kMostCluster = 8;
constexpr int kMostGroups = kMostWarps * kMostCluster;
constexpr int kLaneCols = kRotationGroup / kWarpSize;
static_assert(kLaneCols == 4 && kShuffleLanes == kWarpSize);

struct RotatedArgs {
  Kind kind;
  Rows x, other, sum, kept, values;
  const float* gain;
  const ShufflePlan* shuffles;  ///< only a batch of one may lack them
  float* row_scales;            ///< null for rows that stay in bf16
  float eps;
  int rows, cols, gain_cols, cluster;
  bool interleaved;
};

template <int kBatch>
struct SharedStorage {
  uint2 sources[kMostWarps][kBatch][kWarpSize], results[kMostWarps][kBatch][kWarpSize];
  alignas(16) uint32_t amax_bits[2][kMostGroups][kBatch];
  Barrier posted[2];
};

/// A lane's part of a `ShufflePlan`.
struct LaneShuffles {
  float4 turns[kMostRotationRounds] = {};
  float4 scales{};
  uint4 moves{};
  uint2 channels;

  /// Without a plan, the lane keeps its four neighbouring channels.
  __device__ LaneShuffles(const ShufflePlan* route, int lane, bool interleaved)
      : channels{0, 0x03020100U + 0x04040404U * lane} {
    if (route != nullptr) {
      scales = *reinterpret_cast<const float4*>(route->scales[lane]);
      moves = *reinterpret_cast<const uint4*>(route->moves[lane]);
      channels = *reinterpret_cast<const uint2*>(route->channels[lane]);
#pragma unroll
      for (int r = 0; r < kMostRotationRounds; ++r) turns[r] = *reinterpret_cast<const float4*>(route->turns[r][lane]);
    }
    // `interleaved_col` of four bytes at once.
    if (interleaved)
      channels.y = (channels.y & ~0x3C3C3C3C) | (channels.y & 0x30303030) >> 2 | (channels.y & 0x0C0C0C0C) << 2;
  }

  /// Keeps the compiler from unpacking these once for all rows, into registers that there is no room for.
  __device__ __forceinline__ void keep_packed() {
    asm volatile("" : "+r"(moves.x), "+r"(moves.y), "+r"(moves.z), "+r"(moves.w), "+r"(channels.x), "+r"(channels.y));
  }

  template <int kBatch>
  __device__ __forceinline__ void rotate(const uint2 (&staged)[kBatch][kWarpSize], float4 (&v)[kBatch]) const {
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const auto channel = [&](int i) {
        return low_bf16(reinterpret_cast<const uint16_t*>(staged[b])[channels.x >> 8 * i & 0xFF]);
      };
      v[b] = make_float4(channel(0) * scales.x, channel(1) * scales.y, channel(2) * scales.z, channel(3) * scales.w);
    }
    const uint32_t words[] = {moves.x, moves.y, moves.z, moves.w};
#pragma unroll
    for (int r = 0; r < kMostRotationRounds; ++r) {
      const uint32_t move = words[r / 2] >> r % 2 * 16;
      const bool swaps_sent = move & ShufflePlan::kSwapSent, swaps_received = move & ShufflePlan::kSwapReceived;
#pragma unroll
      for (float4& four : v) {
        if (r > 0) {
          const float first = shuffle_from(swaps_sent ? four.w : four.y, move);
          const float second = shuffle_from(swaps_sent ? four.y : four.w, move >> ShufflePlan::kSecondLaneShift);
          four.y = swaps_received ? second : first;
          four.w = swaps_received ? first : second;
        }
        turn_pair(four.x, four.y, turns[r].x, turns[r].y);
        turn_pair(four.z, four.w, turns[r].z, turns[r].w);
      }
    }
  }

  /// Puts the lane's results where their channels belong in a staged row.
  template <class Element>
  __device__ __forceinline__ void scatter(void* row, uint32_t a, uint32_t b, uint32_t c, uint32_t d) const {
    const uint32_t results[] = {a, b, c, d};
#pragma unroll
    for (int i = 0; i < kLaneCols; ++i) static_cast<Element*>(row)[channels.y >> 8 * i & 0xFF] = results[i];
  }
};

/// Four neighbouring columns of a row's operands.
struct Operands {
  uint2 x, other;
};

/// Stores the first `live` of a lane's pieces, one to a row.
template <class Piece, int kBatch>
__device__ __forceinline__ void store_rows(const Rows& matrix, int row, int byte, int live,
                                           const Piece (&pieces)[kBatch]) {
  char* target = matrix.at<char>(row, byte);
#pragma unroll
  for (int b = 0; b < kBatch; ++b, target += matrix.stride_bytes) {
    if (b < live) *reinterpret_cast<Piece*>(target) = pieces[b];
  }
}

// Every block sums the whole row, in the very order of `quantize_rows`, so that the unfused norm has the same bits.
__device__ __forceinline__ float row_inverse_rms(const RotatedArgs& args, int row) {
  const int threads = quantizer_threads(args.cols);
  float squares[kChunksPerThread] = {};
#pragma unroll
  for (int i = 0; i < kChunksPerThread; ++i) {
    const int col = (i * threads + threadIdx.x) * kChunk;
    if (threadIdx.x >= threads || col >= args.cols) continue;
    const Chunk x = load_bf16_chunk(args.x.at<uint16_t>(row, col));
    squares[i] = sum_of_squares(args.other ? add(x, load_bf16_chunk(args.other.at<uint16_t>(row, col))) : x);
  }
  __syncthreads();
  return inverse_rms(reduce_block<Sum>(squares[0] + squares[1]), args.cols, args.eps);
}

/// Four values, and the two pairs of bf16 that they come from or round to.
struct Four {
  float values[kLaneCols];

  __device__ explicit Four(uint2 pairs)
      : values{low_bf16(pairs.x), high_bf16(pairs.x), low_bf16(pairs.y), high_bf16(pairs.y)} {}

  template <class Function>
  __device__ __forceinline__ static uint2 rounded(Function value) {
    return make_uint2(pack_bf16(value(0), value(1)), pack_bf16(value(2), value(3)));
  }
  __device__ __forceinline__ float operator[](int index) const { return values[index]; }
};

__device__ __forceinline__ uint2 multiply_fours(uint2 a, uint2 b) {
  return make_uint2(multiply_bf16_pairs(a.x, b.x), multiply_bf16_pairs(a.y, b.y));
}

/// The source's rows in bf16. Only a batch of one can take the norm of a whole row.
template <int kBatch>
__device__ __forceinline__ void produce(const RotatedArgs& args, const Operands (&in)[kBatch], float4 four_gains,
                                        int row, int col, bool writes, uint2 (&out)[kBatch]) {
  const float gains[] = {four_gains.x, four_gains.y, four_gains.z, four_gains.w};
  const auto each_row = [&](auto formula) {
#pragma unroll
    for (int b = 0; b < kBatch; ++b) out[b] = formula(b, Four(in[b].x), Four(in[b].other));
  };
  if (args.kind == Kind::plain) return each_row([&](int b, Four, Four) { return in[b].x; });
  if (args.kind == Kind::swiglu) {
    return each_row([&](int b, Four gate, Four) {
      return multiply_fours(Four::rounded([&](int i) { return silu(gate[i]); }), in[b].other);
    });
  }
  if (args.kind == Kind::gate) {
    return each_row([&](int b, Four, Four gate) {
      return multiply_fours(Four::rounded([&](int i) { return sigmoid(gate[i]); }), in[b].x);
    });
  }
  if (kBatch > 1 || args.kind == Kind::gated_norm) {
    // Lane b takes the root for row b.
    float own = 0;
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const float squares = reduce_lanes<Sum>(squares_of_four(Four(in[b].x).values));
      own = threadIdx.x % kBatch == b ? squares : own;
    }
    own = inverse_rms(own, kRotationGroup, args.eps);
    return each_row([&](int b, Four x, Four gate) {
      const float factor = kBatch == 1 ? own : shuffle_from(own, b);
      return Four::rounded([&](int i) { return normalize_gated(x[i], factor, gains[i], gate[i], KeepF32{}); });
    });
  }
  const float factor = row_inverse_rms(args, row);
  each_row([&](int, Four x, Four residual) {
    const auto sum = [&](int i) { return args.other ? x[i] + residual[i] : x[i]; };
    if (writes && args.sum) *reinterpret_cast<uint2*>(args.sum.at<uint16_t>(row, col)) = Four::rounded(sum);
    return Four::rounded([&](int i) { return normalize(sum(i), factor, gains[i], KeepF32{}); });
  });
}

/// The largest size in each row of a batch, over the cluster. Sizes order as their bits do, and NaN comes last.
/// Two buffers are enough: a warp posts again only after every warp has posted since reading the older one.
template <int kBatch>
class AmaxExchange {
 public:
  __device__ AmaxExchange(SharedStorage<kBatch>& shared, int cluster) : shared_(shared), cluster_(cluster) {}

  __device__ __forceinline__ void post(const float4 (&v)[kBatch], int slot, int turn) const {
    uint32_t bits[kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const float amax = device_grow_amax(device_grow_amax(device_grow_amax(fabsf(v[b].x), v[b].y), v[b].z), v[b].w);
      bits[b] = __reduce_max_sync(0xFFFFFFFF, to_bits(amax));
    }
    Barrier& posted = shared_.posted[turn % 2];
    if (threadIdx.x == 0) posted.arrive_expecting(slots() * sizeof(bits));
    if (const int lane = threadIdx.x % kWarpSize; lane < cluster_)
      store_in(lane, shared_.amax_bits[turn % 2][slot], bits, posted);
  }

  /// Lane b gets row b's, and other lanes the first row's.
  __device__ __forceinline__ float collect(int turn) const {
    shared_.posted[turn % 2].wait(turn / 2 % 2);
    uint32_t bits[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kMostGroups; i += kWarpSize) {
      const int slot = i + threadIdx.x % kWarpSize;
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        if (slot < slots()) bits[b] = max(bits[b], shared_.amax_bits[turn % 2][slot][b]);
      }
    }
    uint32_t own = 0;
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const uint32_t largest = __reduce_max_sync(0xFFFFFFFF, bits[b]);
      own = b == 0 || threadIdx.x % kWarpSize == b ? largest : own;
    }
    return from_bits(own);
  }

 private:
  __device__ int slots() const { return cluster_ * (blockDim.x / kWarpSize); }

  SharedStorage<kBatch>& shared_;
  int cluster_;
};

template <class Piece, int kBatch>
__device__ __forceinline__ void store_staged(const RotatedArgs& args, const uint2 (&staged)[kBatch][kWarpSize], int row,
                                             int byte, int live) {
  __syncwarp();
  Piece pieces[kBatch];
#pragma unroll
  for (int b = 0; b < kBatch; ++b) pieces[b] = reinterpret_cast<const Piece*>(staged[b])[threadIdx.x % kWarpSize];
  store_rows(args.values, row, byte, live, pieces);
}

template <int kBatch>
__device__ __forceinline__ void store_wide(const RotatedArgs& args, const LaneShuffles& route,
                                           const float4 (&v)[kBatch], uint2 (&staged)[kBatch][kWarpSize], int out_row,
                                           int col, int live) {
#pragma unroll
  for (int b = 0; b < kBatch; ++b) {
    const uint32_t low = pack_bf16(v[b].x, v[b].y), high = pack_bf16(v[b].z, v[b].w);
    route.scatter<uint16_t>(staged[b], low, low >> 16, high, high >> 16);
  }
  store_staged<uint2>(args, staged, out_row, 2 * col, live);
}

template <int kBatch>
__device__ __forceinline__ void store_e4m3(const RotatedArgs& args, const LaneShuffles& route,
                                           const float4 (&v)[kBatch], float amax, uint2 (&staged)[kBatch][kWarpSize],
                                           int out_row, int col, int live) {
  const int lane = threadIdx.x % kWarpSize;
  const E4m3Scale scale(amax);
  if (col < kRotationGroup && lane < min(live, kBatch)) args.row_scales[out_row + lane] = scale.scale;
#pragma unroll
  for (int b = 0; b < kBatch; ++b) {
    const float inverse = kBatch == 1 ? scale.inverse : shuffle_from(scale.inverse, b);
    const uint32_t codes = pack_e4m3(v[b].x * inverse, v[b].y * inverse, v[b].z * inverse, v[b].w * inverse);
    route.scatter<uint8_t>(staged[b], codes, codes >> 8, codes >> 16, codes >> 24);
  }
  store_staged<uint32_t>(args, staged, out_row, col, live);
}

/// `blockIdx.y` is the partition. Warps past the row's end repeat its last group and write nothing.
template <int kBatch>
__global__ void __launch_bounds__(kMostWarps* kWarpSize)
    produce_rotated_rows(const __grid_constant__ RotatedArgs args) {
  __shared__ SharedStorage<kBatch> shared;
  let_later_kernels_start();
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize, groups = args.cols / kRotationGroup;
  const int slot = blockIdx.x % args.cluster * (blockDim.x / kWarpSize) + warp, group = min(slot, groups - 1);
  const int col = group * kRotationGroup + lane * kLaneCols;
  const bool rotates = kBatch > 1 || args.shuffles != nullptr;
  LaneShuffles route(rotates ? args.shuffles + (blockIdx.y * groups + group) : nullptr, lane, args.interleaved);
  const float4 gains =
      args.gain != nullptr ? *reinterpret_cast<const float4*>(args.gain + col % args.gain_cols) : float4{};
  if (threadIdx.x < 2) shared.posted[threadIdx.x].init(1);
  publish_barriers();
  await_earlier_kernels();

  const AmaxExchange<kBatch> exchange(shared, args.cluster);
  const int stride = gridDim.x / args.cluster * kBatch;
  const auto live_from = [&](int row) { return slot < groups ? args.rows - row : 0; };
  Operands operands[kBatch] = {};
  const auto load = [&](int row) {
    if (row >= args.rows) return;
    const char* x = args.x.at<char>(row, 2 * col);
    const char* other = args.other.at<char>(row, 2 * col);
#pragma unroll
    for (int b = 0; b < kBatch; ++b, x += args.x.stride_bytes, other += args.other.stride_bytes) {
      if (row + b < args.rows) operands[b].x = *reinterpret_cast<const uint2*>(x);
      if (row + b < args.rows && args.other) operands[b].other = *reinterpret_cast<const uint2*>(other);
    }
  };
  const auto stage = [&](int row) {
    const int writes = blockIdx.y == 0 ? live_from(row) : 0;
    uint2 produced[kBatch];
    produce(args, operands, gains, row, col, writes > 0, produced);
#pragma unroll
    for (int b = 0; b < kBatch; ++b) shared.sources[warp][b][lane] = produced[b];
    if (args.kept) store_rows(args.kept, row, 2 * col, writes, produced);
    load(row + stride);
  };

  // The next batch is produced while this one's largest values cross the cluster.
  int row = blockIdx.x / args.cluster * kBatch;
  float4 v[kBatch] = {};
  load(row);
#pragma unroll 1
  for (int turn = -1;; ++turn, row += stride) {
    if (row < args.rows) stage(row);
    if (turn >= 0) {
      const int out_row = blockIdx.y * args.rows + row - stride, live = live_from(row - stride);
      if (args.row_scales == nullptr) {
        store_wide(args, route, v, shared.results[warp], out_row, col, live);
      } else {
        store_e4m3(args, route, v, exchange.collect(turn), shared.results[warp], out_row, col, live);
      }
    }
    if (row >= args.rows) return;
    route.keep_packed();
    __syncwarp();
    if (rotates) {
      route.rotate(shared.sources[warp], v);
    } else {
      const Four own(shared.sources[warp][0][lane]);
      v[0] = make_float4(own[0], own[1], own[2], own[3]);
    }
    __syncwarp();
    if (args.row_scales != nullptr) exchange.post(v, slot, turn + 1);
  }
}

bool is_row_norm(Kind kind) { return kind == Kind::norm || kind == Kind::add_norm; }

// Beyond these, rows go in batches, and their norm takes a launch of its own. The limits are estimates.
bool takes_single_rows(const RowSource& source, const Prepared& out) {
  return out.rows * out.partitions.count <= (is_row_norm(source.kind) ? 128 : 32);
}

}  // namespace

bool can_rotate_rows(const RowSource& source, const InputForm& form, const Prepared& out) {
  const bool can_produce = is_row_norm(source.kind)
                               ? takes_single_rows(source, out) && !source.modulation.scale
                               : source.kind != Kind::gated_norm || source.gain.size() == kRotationGroup;
  const bool is_worthwhile = form.rotations
                                 ? static_cast<bool>(form.rotations.shuffles)
                                 : out.recipe == Recipe::e4m3_token && source.kind != Kind::plain &&
                                       !form.channel_scales && out.rows <= kFewRows && out.cols % kRotationGroup == 0;
  return can_produce && is_worthwhile && out.dtype == DType::bf16 && out.cols <= kMostGroups * kRotationGroup &&
         is_aligned(source.x) && is_aligned(source.other) && is_aligned(source.sum) && is_aligned(source.gain);
}

void rotate_rows(Context& ctx, const RowSource& source, const InputForm& form, const Prepared& out) {
  ctx.note_use("sm90.rotate_rows");
  const bool is_single = takes_single_rows(source, out);
  const auto kernel = is_single ? produce_rotated_rows<1> : produce_rotated_rows<4>;
  const int64_t groups = out.cols / kRotationGroup;
  // Small blocks are quickest for a few rows; two of ten warps fill a multiprocessor. Posting needs a true cluster.
  const int64_t wanted_warps = out.rows * out.partitions.count <= kFewRows ? 4 : 10;
  const auto cluster = static_cast<int>(std::clamp<int64_t>(ceil_div(groups, wanted_warps), 2, kMostCluster));
  Grid grid{cluster, out.partitions.count, 1, static_cast<int>(ceil_div(groups, cluster)) * kWarpSize, 0, cluster};
  const int64_t resident = resident_clusters(ctx, reinterpret_cast<const void*>(kernel), grid) / out.partitions.count;
  grid.blocks_x *= std::clamp<int64_t>(resident, 1, ceil_div(out.rows, is_single ? 1 : 4));
  const Tensor other = source.kind == Kind::swiglu ? source.x.slice_cols(out.cols, 2 * out.cols) : source.other;
  launch(ctx, kernel, grid,
         RotatedArgs{source.kind, source.x, other, source.sum, out.source, out.values, source.gain.data<float>(),
                     form.rotations.shuffles.data<ShufflePlan>(), out.row_scales.data<float>(), source.eps,
                     static_cast<int>(out.rows), static_cast<int>(out.cols), static_cast<int>(source.gain.size()),
                     cluster, out.interleaved});
}

}  // namespace halfbyte::kernels::sm90
