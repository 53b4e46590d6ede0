// A producer, ParoQuant's rotation and the E4M3 quantiser in one launch. With few rows its latency is what counts; with
// many, instruction issue bounds it.
//
// A warp keeps one group's `Route` in registers and takes row after row through it. A cluster spans a row, and its
// warps post their largest values to each other's shared memory.
#include <algorithm>

#include "kernels/gpu/alignment.h"
#include "kernels/gpu/generic/quantizers.cuh"
#include "kernels/gpu/sm90/pipeline.cuh"
#include "kernels/gpu/sm90/sm90.h"
#include "kernels/routes.h"

namespace halfbyte::kernels::sm90 {
namespace {

using Kind = RowSource::Kind;

constexpr int kMostWarps = 20;
constexpr int kMostCluster = 8;
constexpr int kMostGroups = kMostWarps * kMostCluster;
constexpr int kLaneCols = kRotationGroup / kWarpSize;
static_assert(kLaneCols == 4 && kRouteLanes == kWarpSize);

struct RotatedArgs {
  Kind kind;
  Rows x, other, sum, kept, values;
  const float* gain;
  const Route* routes;
  float* row_scales;  ///< null for rows that stay in bf16
  float eps;
  int rows, cols, gain_cols, cluster;
  bool interleaved;
};

template <int kBatch>
struct SharedStorage {
  uint2 staged[kMostWarps][kBatch][kWarpSize];
  alignas(16) uint32_t amax_bits[2][kMostGroups][kBatch];
  Barrier posted[2];
};

/// A lane's part of a `Route`.
struct LaneRoute {
  float4 turns[kMostRotationRounds];
  float4 scales;
  uint4 moves;
  uint2 channels;

  __device__ LaneRoute(const Route& route, int lane, bool interleaved)
      : scales(*reinterpret_cast<const float4*>(route.scales[lane])),
        moves(*reinterpret_cast<const uint4*>(route.moves[lane])),
        channels(*reinterpret_cast<const uint2*>(route.channels[lane])) {
#pragma unroll
    for (int r = 0; r < kMostRotationRounds; ++r) turns[r] = *reinterpret_cast<const float4*>(route.turns[r][lane]);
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
      const bool swaps_sent = move & Route::kSwapSent, swaps_received = move & Route::kSwapReceived;
#pragma unroll
      for (float4& four : v) {
        if (r > 0) {
          const float first = shuffle_from(swaps_sent ? four.w : four.y, move);
          const float second = shuffle_from(swaps_sent ? four.y : four.w, move >> Route::kSecondLaneShift);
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

__device__ __forceinline__ Operands load_operands(const RotatedArgs& args, int row, int col) {
  row = min(row, args.rows - 1);
  return {*reinterpret_cast<const uint2*>(args.x.at<uint16_t>(row, col)),
          args.other ? *reinterpret_cast<const uint2*>(args.other.at<uint16_t>(row, col)) : uint2{}};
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

/// The row's values in bf16. Only a batch of one can take the norm of a whole row.
template <int kBatch>
__device__ __forceinline__ uint2 produce(const RotatedArgs& args, const Operands& in, float4 four_gains, int row,
                                         int col, bool writes) {
  if (args.kind == Kind::plain) return in.x;
  float x[] = {low_bf16(in.x.x), high_bf16(in.x.x), low_bf16(in.x.y), high_bf16(in.x.y)};
  const float other[] = {low_bf16(in.other.x), high_bf16(in.other.x), low_bf16(in.other.y), high_bf16(in.other.y)};
  const float gains[] = {four_gains.x, four_gains.y, four_gains.z, four_gains.w};
  const auto packed = [&] { return make_uint2(pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3])); };
  const auto times = [&](uint2 pairs) {
    const uint2 rounded = packed();
    return make_uint2(multiply_bf16_pairs(rounded.x, pairs.x), multiply_bf16_pairs(rounded.y, pairs.y));
  };
  if (args.kind == Kind::swiglu) {
#pragma unroll
    for (float& value : x) value = silu(value);
    return times(in.other);
  }
  if (args.kind == Kind::gate) {
#pragma unroll
    for (int i = 0; i < kLaneCols; ++i) x[i] = sigmoid(other[i]);
    return times(in.x);
  }
  if (kBatch > 1 || args.kind == Kind::gated_norm) {
    const float factor = inverse_rms(reduce_lanes<Sum>(squares_of_four(x)), kRotationGroup, args.eps);
#pragma unroll
    for (int i = 0; i < kLaneCols; ++i) x[i] = normalize_gated(x[i], factor, gains[i], other[i], KeepF32{});
    return packed();
  }
  const float factor = row_inverse_rms(args, row);
  if (args.kind == Kind::add_norm) {
#pragma unroll
    for (int i = 0; i < kLaneCols; ++i) x[i] += other[i];
    if (writes) *reinterpret_cast<uint2*>(args.sum.at<uint16_t>(row, col)) = packed();
  }
#pragma unroll
  for (int i = 0; i < kLaneCols; ++i) x[i] = normalize(x[i], factor, gains[i], KeepF32{});
  return packed();
}

/// The largest size in each row of a batch, over the cluster. Sizes order as their bits do, and NaN comes last.
/// Two mailboxes are enough: a warp posts again only after every warp has posted since reading the older one.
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

template <int kBatch>
__device__ __forceinline__ void store_wide(const RotatedArgs& args, const LaneRoute& route, const float4 (&v)[kBatch],
                                           uint2 (&staged)[kBatch][kWarpSize], int out_row, int col, int live) {
#pragma unroll
  for (int b = 0; b < kBatch; ++b) {
    const uint32_t low = pack_bf16(v[b].x, v[b].y), high = pack_bf16(v[b].z, v[b].w);
    route.scatter<uint16_t>(staged[b], low, low >> 16, high, high >> 16);
  }
  __syncwarp();
#pragma unroll
  for (int b = 0; b < kBatch; ++b) {
    if (b < live)
      *reinterpret_cast<uint2*>(args.values.at<uint16_t>(out_row + b, col)) = staged[b][threadIdx.x % kWarpSize];
  }
}

template <int kBatch>
__device__ __forceinline__ void store_e4m3(const RotatedArgs& args, const LaneRoute& route, const float4 (&v)[kBatch],
                                           float amax, uint2 (&staged)[kBatch][kWarpSize], int out_row, int col,
                                           int live) {
  const int lane = threadIdx.x % kWarpSize;
  const E4m3Scale scale(amax);
  if (col < kRotationGroup && lane < min(live, kBatch)) args.row_scales[out_row + lane] = scale.scale;
#pragma unroll
  for (int b = 0; b < kBatch; ++b) {
    const float inverse = kBatch == 1 ? scale.inverse : shuffle_from(scale.inverse, b);
    const uint32_t codes = pack_e4m3(v[b].x * inverse, v[b].y * inverse, v[b].z * inverse, v[b].w * inverse);
    route.scatter<uint8_t>(staged[b], codes, codes >> 8, codes >> 16, codes >> 24);
  }
  __syncwarp();
#pragma unroll
  for (int b = 0; b < kBatch; ++b) {
    if (b < live)
      *reinterpret_cast<uint32_t*>(args.values.at<uint8_t>(out_row + b, col)) =
          reinterpret_cast<uint32_t*>(staged[b])[lane];
  }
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
  LaneRoute route(args.routes[blockIdx.y * groups + group], lane, args.interleaved);
  const float4 gains =
      args.gain != nullptr ? *reinterpret_cast<const float4*>(args.gain + col % args.gain_cols) : float4{};
  if (threadIdx.x < 2) shared.posted[threadIdx.x].init(1);
  publish_barriers();
  await_earlier_kernels();

  const AmaxExchange<kBatch> exchange(shared, args.cluster);
  auto& staged = shared.staged[warp];
  const int stride = gridDim.x / args.cluster * kBatch;
  int row = blockIdx.x / args.cluster * kBatch;
  Operands operands[kBatch];
#pragma unroll
  for (int b = 0; b < kBatch; ++b) operands[b] = load_operands(args, row + b, col);
#pragma unroll 1
  for (int turn = 0; row < args.rows; ++turn, row += stride) {
    const int live = slot < groups ? args.rows - row : 0;
    route.keep_packed();
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const bool writes = b < live && blockIdx.y == 0;
      const uint2 produced = produce<kBatch>(args, operands[b], gains, row + b, col, writes);
      if (writes && args.kept) *reinterpret_cast<uint2*>(args.kept.at<uint16_t>(row + b, col)) = produced;
      staged[b][lane] = produced;
    }
    if (row + stride < args.rows) {
#pragma unroll
      for (int b = 0; b < kBatch; ++b) operands[b] = load_operands(args, row + stride + b, col);
    }
    __syncwarp();
    float4 v[kBatch];
    route.rotate(staged, v);
    __syncwarp();
    if (args.row_scales == nullptr) {
      store_wide(args, route, v, staged, blockIdx.y * args.rows + row, col, live);
    } else {
      exchange.post(v, slot, turn);
      store_e4m3(args, route, v, exchange.collect(turn), staged, blockIdx.y * args.rows + row, col, live);
    }
    __syncwarp();
  }
}

bool is_row_norm(Kind kind) { return kind == Kind::norm || kind == Kind::add_norm; }

// Beyond these, batches of rows win even where their norm takes a launch of its own. Measured on an H100.
bool takes_single_rows(const RowSource& source, const Prepared& out) {
  return out.rows * out.partitions.count <= (is_row_norm(source.kind) ? 128 : 32);
}

}  // namespace

bool can_rotate_rows(const RowSource& source, const InputForm& form, const Prepared& out) {
  const bool can_produce = is_row_norm(source.kind)
                               ? takes_single_rows(source, out) && !source.modulation.scale
                               : source.kind != Kind::gated_norm || source.gain.size() == kRotationGroup;
  return can_produce && form.rotations.routes && out.dtype == DType::bf16 && out.cols <= kMostGroups * kRotationGroup &&
         is_aligned(source.x) && is_aligned(source.other) && is_aligned(source.sum) && is_aligned(source.gain);
}

void rotate_rows(Context& ctx, const RowSource& source, const InputForm& form, const Prepared& out) {
  ctx.note_use("sm90.rotate_rows");
  const bool is_single = takes_single_rows(source, out);
  const auto kernel = is_single ? produce_rotated_rows<1> : produce_rotated_rows<4>;
  const int64_t groups = out.cols / kRotationGroup;
  // Small blocks are quickest for a few rows; two of ten warps fill a multiprocessor.
  const int64_t wanted_warps = out.rows * out.partitions.count <= 8 ? 4 : 10;
  const auto cluster = static_cast<int>(std::clamp<int64_t>(ceil_div(groups, wanted_warps), 2, kMostCluster));
  Grid grid{cluster, out.partitions.count, 1, static_cast<int>(ceil_div(groups, cluster)) * kWarpSize, 0, cluster};
  const int64_t resident = resident_clusters(ctx, reinterpret_cast<const void*>(kernel), grid) / out.partitions.count;
  grid.blocks_x *= std::clamp<int64_t>(resident, 1, ceil_div(out.rows, is_single ? 1 : 4));
  const Tensor other = source.kind == Kind::swiglu ? source.x.slice_cols(out.cols, 2 * out.cols) : source.other;
  launch(ctx, kernel, grid,
         RotatedArgs{source.kind, source.x, other, source.sum, out.source, out.values, source.gain.data<float>(),
                     form.rotations.routes.data<Route>(), out.row_scales.data<float>(), source.eps,
                     static_cast<int>(out.rows), static_cast<int>(out.cols), static_cast<int>(source.gain.size()),
                     cluster, out.interleaved});
}

}  // namespace halfbyte::kernels::sm90
