// The pass that makes block-sparse attention's records and block means from q, k and v. It is bound by memory.
//
// A thread block takes one block of one head, and each warp 16 of its rows as an MMA's first operand. In that layout
// both channels of a RoPE pair lie in one thread, and MMAs do what would take many shuffles: the sums of squares, the
// balance with its rotation, and the means.
#include "core/error.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/sm80/block_records.cuh"
#include "kernels/gpu/sm80/score_rounding.cuh"
#include "kernels/gpu/sm80/softmax.cuh"

namespace halfbyte::kernels::sm80 {
namespace {

constexpr int kHeadDim = kQuantizedHeadDim;
constexpr int kThreads = kSparseBlock / 16 * kWarpSize;
constexpr int kPieces = kHeadDim / 8;
constexpr int kFusedPairs = 48;  ///< H3's RoPE. Any other is applied beforehand.

template <class Format>
struct PackArgs {
  ScoreInputs inputs;
  ScoreBalance balance;
  Rows v;
  BlockRows queries, keys;
  BlockRecords<Format> records;
  float *q_means, *k_means, *v_means;
};

__device__ int lane() { return threadIdx.x % kWarpSize; }
__device__ int warp() { return threadIdx.x / kWarpSize; }
__device__ int own_slot(int h) { return warp() * 16 + lane() / 4 + 8 * h; }

/// The inverse of `key_slot`, within 16 keys.
__device__ constexpr int key_in_slot(int slot) { return slot / 4 * 2 + slot % 4 / 2 * 8 + slot % 2; }

/// A warp's rows in bf16.
struct Fragments {
  uint32_t steps[kHeadDim / 16][4];

  /// Channels 8 `piece` + 2 (lane % 4) and the next, of row `own_slot(h)`.
  __device__ uint32_t& pair(int h, int piece) { return steps[piece / 2][piece % 2 * 2 + h]; }
};

/// A block's rows in bf16, swizzled for `rows` and `columns` alike.
struct Staged {
  uint4 pieces[kSparseBlock][kPieces];

  __device__ uint4* at(int row, int piece) { return &pieces[row][piece ^ row % 8 ^ row / 16 * 2]; }
  __device__ uint32_t& pair(int row, int channel) {
    return reinterpret_cast<uint32_t*>(at(row, channel / 8))[channel % 8 / 2];
  }

  /// Starts copying the warp's rows. Lane l gives the source of row l % 16, or a negative number for zeros.
  __device__ __forceinline__ void start_copy(const Rows& x, int head, int source) {
    const uint16_t* first = x.at<uint16_t>(0, head * kHeadDim + lane() % kPieces * 8);
#pragma unroll
    for (int i = lane() / kPieces, done = 0; done < 8; i += 2, ++done) {
      const int row = shuffle_from(source, i);
      copy_async(at(warp() * 16 + i, lane() % kPieces), first + max(row, 0) * (x.stride_bytes / 2), row >= 0);
    }
    commit_copies();
  }

  __device__ __forceinline__ Fragments rows() {
    Fragments x;
#pragma unroll
    for (int step = 0; step < kHeadDim / 16; ++step)
      load_matrices(x.steps[step], at(warp() * 16 + lane() % 16, 2 * step + lane() / 16));
    return x;
  }

  __device__ __forceinline__ void store(Fragments& x) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2 * kPieces; ++i) pair(own_slot(i % 2), i / 2 * 8 + lane() % 4 * 2) = x.pair(i % 2, i / 2);
  }

  /// Lane 4g + t gets channel 8 `piece` + g of rows 16t to 16t + 15, in the order of `key_slot`.
  __device__ __forceinline__ void columns(int piece, uint32_t (&pairs)[2][4]) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      load_matrices_transposed(pairs[half],
                               at(lane() % 8 / 2 * 16 + key_in_slot(8 * half + lane() / 8 * 2 + lane() % 2), piece));
  }

  /// Of the first `length` rows.
  __device__ __forceinline__ void average(float* means, int length) {
    const auto counts = [&](int pair) {
      const int row = lane() % 4 * 16 + key_in_slot(2 * pair);
      return bf16_pair_of_power(0) & (row + 1 < length ? ~0U : row < length ? 0xFFFF : 0);
    };
    const float inverse = 1.0F / length;
#pragma unroll
    for (int i = 0; i < kPieces / 4; ++i) {
      uint32_t pairs[2][4];
      columns(4 * warp() + i, pairs);
      float sums[4] = {};
#pragma unroll
      for (int j = 0; j < 8; j += 2)
        mma_bf16(sums, {counts(j), 0, counts(j + 1), 0}, pairs[j / 4][j % 4], pairs[j / 4][j % 4 + 1]);
      if (lane() < 4)
        reinterpret_cast<float2*>(means)[(4 * warp() + i) * 4 + lane()] = {sums[0] * inverse, sums[1] * inverse};
    }
  }

  __device__ __forceinline__ void copy_to(BlockTile (&tiles)[2]) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = warp() * 16 + 2 * i + lane() / kPieces, piece = lane() % kPieces;
      *tiles[piece / 8].at(row, piece % 8) = *at(row, piece);
    }
  }
};

struct SharedStorage {
  Staged q, k, v;
  alignas(16) float weights[kSparseBlock];  ///< in the order of the record
};

/// A `HeadTransform` of `Fragments`.
class Transform {
 public:
  /// Lane l gives the source of the warp's row l % 16.
  __device__ __forceinline__ Transform(const HeadTransformView& view, int source) : view_(view) {
    if (view.pairs == 0) return;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int64_t row = shuffle_from(source, lane() / 4 + 8 * h);
#pragma unroll
      for (int piece = 0; piece < kTurned; ++piece)
        turns_[h][piece] =
            __ldg(reinterpret_cast<const float4*>(view.rotation + row * 2 * kFusedPairs) + 4 * piece + lane() % 4);
    }
  }

  /// Leaves the result in `staged` too.
  __device__ __forceinline__ Fragments apply(Staged& staged, const float* gain) const {
    Fragments x = staged.rows();
    if (gain == nullptr) return x;
    // The sums of squares are the diagonal of x x^T.
    float products[2][4] = {}, inverse_rms[2];
#pragma unroll
    for (int i = 0; i < kPieces; ++i)
      mma_bf16(products[i % 2], x.steps[i / 2], x.steps[i / 2][i % 2], x.steps[i / 2][i % 2 + 2]);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int g = lane() / 4;
      const float squares = shuffle_from(g % 2 == 0 ? products[h][2 * h] : products[h][2 * h + 1], 4 * g + g / 2);
      inverse_rms[h] = rsqrtf(squares / kHeadDim + view_.eps);
    }
    const auto normed = [&](int h, int piece) {
      const float2 gains = __ldg(reinterpret_cast<const float2*>(gain) + 4 * piece + lane() % 4);
      return make_float2(normalize(low_bf16(x.pair(h, piece)), inverse_rms[h], gains.x, KeepF32{}),
                         normalize(high_bf16(x.pair(h, piece)), inverse_rms[h], gains.y, KeepF32{}));
    };
#pragma unroll
    for (int i = 0; i < 2 * kTurned; ++i) {
      const int h = i % 2, piece = i / 2;
      const float2 a = normed(h, piece), b = normed(h, piece + kTurned);
      const float4 turn = turns_[h][piece];
      x.pair(h, piece) = pack_bf16(fmaf(b.x, -turn.y, a.x * turn.x), fmaf(b.y, -turn.w, a.y * turn.z));
      x.pair(h, piece + kTurned) = pack_bf16(fmaf(a.x, turn.y, b.x * turn.x), fmaf(a.y, turn.w, b.y * turn.z));
    }
#pragma unroll
    for (int i = 4 * kTurned; i < 2 * kPieces; ++i) {
      const float2 a = normed(i % 2, i / 2);
      x.pair(i % 2, i / 2) = pack_bf16(a.x, a.y);
    }
    staged.store(x);
    return x;
  }

 private:
  static constexpr int kTurned = kFusedPairs / 8;

  const HeadTransformView& view_;
  float4 turns_[2][kTurned];
};

using Balanced = Sums<float, kHeadDim>;

/// `rotate_scores` of (x - means) * factors. q has no means.
template <bool kHasMeans>
__device__ __forceinline__ Balanced balance(const Fragments& x, const float* factors, const float* means) {
  const auto pair = [](const float* vector, int piece) {
    const float2 two = __ldg(reinterpret_cast<const float2*>(vector) + 4 * piece + lane() % 4);
    return pack_bf16(two.x, two.y);
  };
  // `hadamard4` is negative on its antidiagonal.
  const auto signs = [](int half, int col) {
    const auto sign = [col](int row) { return uint32_t{(row % 4 + col % 4 == 3) != (row / 4 + col / 4 == 3)}; };
    const int row = 8 * half + lane() % 4 * 2;
    return sign(row) << 15 | sign(row + 1) << 31;
  };
  Balanced out{};
#pragma unroll
  for (int eight = 0; eight < kPieces; ++eight) {
    const int first = eight / 2 * 2, col = eight % 2 * 8 + lane() / 4;
    const uint32_t b0 = pair(factors, first) ^ signs(0, col), b1 = pair(factors, first + 1) ^ signs(1, col);
    if constexpr (kHasMeans) {
      const uint32_t low = pair(means, first) ^ 0x80008000U, high = pair(means, first + 1) ^ 0x80008000U;
      mma_bf16(out.eight(eight), {low, low, high, high}, b0, b1);
    }
    mma_bf16(out.eight(eight), x.steps[eight / 2], b0, b1);
  }
  return out;
}

__device__ __forceinline__ float amax_of_row(const Balanced& x, int h) {
  float amax = 0;
#pragma unroll
  for (int i = 0; i < kHeadDim / 4; ++i) amax = device_grow_amax(amax, x[place(h, i)]);
  return amax;
}

/// Dot products do not depend on the order of the channels, so each thread's stay together.
__device__ __forceinline__ void store_row(BlockTile& tile, const Balanced& x, int h, const Int8Scale& scale) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) chunk[i] = x[place(h, kChunk * half + i)];
    *tile.at(own_slot(h), 4 * half + lane() % 4) = encode_int8_chunk(chunk, scale);
  }
}

template <class Format>
__device__ __forceinline__ void store_values(const PackArgs<Format>& args, SharedStorage& shared, int key_head,
                                             typename Format::KeyRecord& record) {
  if constexpr (Format::kFp8Values) {
    const Chunk weights = load_f32_chunk(shared.weights + lane() % 4 * kChunk);
#pragma unroll
    for (int i = 0; i < kPieces / 4; ++i) {
      const int piece = 4 * warp() + i, channel = 8 * piece + lane() / 4;
      const float mean = __ldg(args.records.v_means + key_head * kHeadDim + channel);
      const float scale = __ldg(args.records.v_scales + key_head * kHeadDim + channel);
      uint32_t pairs[2][4];
      shared.v.columns(piece, pairs);
      Chunk values;
#pragma unroll
      for (int j = 0; j < kChunk; ++j) {
        const uint32_t pair = pairs[j / 8][j % 8 / 2];
        values[j] = ((j % 2 == 0 ? low_bf16(pair) : high_bf16(pair)) - mean) * weights[j];
      }
      // `value_channel` is its own inverse.
      *record.v.at(value_channel(channel), lane() % 4) = encode_e4m3_chunk(values, 1 / scale);
    }
    if (threadIdx.x < 4) record.weights[lane()] = encode_e4m3_chunk(weights, 1);
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = warp() * 16 + 2 * i + lane() / kPieces, piece = lane() % kPieces;
      const uint32_t weight = pack_bf16(shared.weights[row], shared.weights[row]);
      const auto pair = [&](int t) {
        return multiply_bf16_pairs(shared.v.pair(row, value_channel(8 * piece + 2 * t)), weight);
      };
      *record.v[piece / 8].at(row, piece % 8) = make_uint4(pair(0), pair(1), pair(2), pair(3));
    }
    if (threadIdx.x < kSparseBlock / 8) record.weights[lane()] = pack_bf16x8(shared.weights + 8 * lane());
  }
}

/// `shared` holds k and this thread's part of v. Lane l gives the weight of the warp's row l % 16.
template <class Format>
__device__ __forceinline__ void store_keys(const PackArgs<Format>& args, SharedStorage& shared, int key_head, int index,
                                           const Fragments& k, float weight) {
  auto& record = *args.records.key(key_head, index);
  if (lane() < 16) shared.weights[warp() * 16 + (Format::kFp8Values ? key_slot(lane()) : lane())] = weight;
  if constexpr (Format::kInt8Scores) {
    const Balanced x = balance<true>(k, args.balance.at(key_head, ScoreBalance::kKeyFactors, 0),
                                     args.balance.at(key_head, ScoreBalance::kKeyMeans, 0));
    const Int8Scale scale(reduce_block<Amax>(device_grow_amax(amax_of_row(x, 0), amax_of_row(x, 1))));
    store_row(record.k[0], x, 0, scale), store_row(record.k[0], x, 1, scale);
    if (threadIdx.x == 0) record.scale = scale.scale;
  } else {
    __syncthreads();
    shared.k.copy_to(record.k);
  }
  store_values(args, shared, key_head, record);
}

template <class Format>
__device__ __forceinline__ void store_queries(const PackArgs<Format>& args, SharedStorage& shared, int key_head,
                                              const Fragments& q, typename Format::QueryRecord& record) {
  if constexpr (Format::kInt8Scores) {
    const Balanced x = balance<false>(q, args.balance.at(key_head, ScoreBalance::kQueryFactors, 0), nullptr);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const Int8Scale scale(reduce_lanes<Amax>(amax_of_row(x, h), 4));
      store_row(record.q[0], x, h, scale);
      if (lane() % 4 == 0) record.scales[own_slot(h)] = scale.scale;
    }
  } else {
    shared.q.copy_to(record.q);
  }
}

template <class Format>
__global__ void __launch_bounds__(kThreads, 4) pack_blocks(const __grid_constant__ PackArgs<Format> args) {
  auto& shared = shared_storage<SharedStorage>();
  await_earlier_kernels();
  const int head = blockIdx.x, key_head = head / args.inputs.heads_per_key, block = blockIdx.y;
  const int slot = warp() * 16 + lane() % 16, k_row = args.keys.row(block, slot);
  const auto source = [&](const BlockRows& rows) {
    const int row = rows.row(block, slot);
    return row >= 0 ? row : max(0, rows.row(block, 0));
  };
  const bool has_keys = block < args.keys.blocks && head % args.inputs.heads_per_key == 0;
  const int k_source = source(args.keys);
  shared.q.start_copy(args.inputs.q, head, source(args.queries));
  shared.k.start_copy(args.inputs.k, key_head, k_source);
  shared.v.start_copy(args.v, key_head, k_row);
  const Transform transform(args.inputs.transform, k_source);
  await_copies<2>();
  __syncwarp();
  if (block < args.queries.blocks) {
    store_queries(args, shared, key_head, transform.apply(shared.q, args.inputs.transform.q_gain),
                  *args.records.query(head, block));
  }
  await_copies<0>();
  __syncwarp();
  if (has_keys)
    store_keys(args, shared, key_head, block, transform.apply(shared.k, args.inputs.transform.k_gain),
               k_row >= 0 ? 1 : 0);
  if (args.q_means == nullptr) return;
  const int length = __syncthreads_count(k_row >= 0) / 2;
  const auto of = [&](float* means, int64_t index) { return means + (index * args.keys.blocks + block) * kHeadDim; };
  shared.q.average(of(args.q_means, head), length);
  if (!has_keys) return;
  shared.k.average(of(args.k_means, key_head), length);
  shared.v.average(of(args.v_means, key_head), length);
}

template <class Format>
__global__ void __launch_bounds__(kThreads) pack_means(const __grid_constant__ PackArgs<Format> args) {
  auto& shared = shared_storage<SharedStorage>();
  await_earlier_kernels();
  const int key_head = blockIdx.x, first = blockIdx.y * kSparseBlock;
  const int slot = warp() * 16 + lane() % 16;
  const bool is_live = first + slot < args.keys.blocks;
  const int block = is_live ? first + slot : first;
#pragma unroll
  for (int i = 0; i < kPieces / 2; ++i) {
    const int piece = 2 * i + lane() / 16;
    const int64_t at = (int64_t{key_head} * args.keys.blocks + block) * kHeadDim + 8 * piece;
    *shared.k.at(slot, piece) = pack_bf16x8(args.k_means + at);
    *shared.v.at(slot, piece) = pack_bf16x8(args.v_means + at);
  }
  __syncwarp();
  float weight = is_live ? static_cast<float>(args.keys.length(block)) / kSparseBlock : 0;
  if (Format::kFp8Values) weight = decode_e4m3(encode_e4m3(weight));
  store_keys(args, shared, key_head, args.keys.blocks + blockIdx.y, shared.k.rows(), weight);
}

}  // namespace

BlockOperands prepare_blocks(Context& ctx, const Heads& given, const AttentionOptions& options) {
  const BlockSparsity& sparsity = options.sparsity;
  require(is_aligned(sparsity.gate), "attention: the gate's rows must start on multiples of 16 bytes");
  HeadTransform transform = options.transform;
  const Heads heads =
      fuse_transform(ctx, given, transform, transform.q_gain && transform.rotation.cols() == 2 * kFusedPairs);
  const BlockRows queries(sparsity, heads.q.rows()), keys(sparsity, heads.k.rows());
  const int records_of_means = mean_records(sparsity, keys.blocks);
  BlockOperands out;
  const generic::BlockMeans means = generic::allocate_block_means(ctx, heads, sparsity);
  with_block_format(options.mode, [&]<class Format>(Format) {
    out.queries = ctx.empty({heads.query_heads(), queries.blocks, sizeof(typename Format::QueryRecord)}, DType::u8);
    out.keys =
        ctx.empty({heads.key_heads(), keys.blocks + records_of_means, sizeof(typename Format::KeyRecord)}, DType::u8);
    if (Format::kFp8Values) out.v_range = measure_values(ctx, heads.v);
    const Tensor balance = Format::kInt8Scores ? sample_score_balance(ctx, heads, transform) : Tensor();
    const PackArgs<Format> args{{heads, transform},
                                {balance.data<float>()},
                                heads.v,
                                queries,
                                keys,
                                BlockRecords<Format>(out),
                                means.q.data<float>(),
                                means.k.data<float>(),
                                means.v.data<float>()};
    const auto grid = [](int64_t x, int64_t y) {
      return Grid{.blocks_x = x, .blocks_y = y, .threads = kThreads, .shared_bytes = sizeof(SharedStorage)};
    };
    launch(ctx, pack_blocks<Format>, grid(heads.query_heads(), std::max(queries.blocks, keys.blocks)), args);
    if (records_of_means > 0) launch(ctx, pack_means<Format>, grid(heads.key_heads(), records_of_means), args);
  });
  out.lists = generic::route_blocks(ctx, heads, sparsity, means, multiply_means);
  return out;
}

}  // namespace halfbyte::kernels::sm80
