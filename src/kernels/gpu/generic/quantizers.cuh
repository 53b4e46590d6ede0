// One kernel computes a row and stores it in a recipe's form. A block takes a row and a thread two chunks of it, so
// the row crosses memory once. A source makes the chunks and a sink stores them; since every pairing runs this same
// code, fused and unfused passes give the same bits.
#pragma once

#include <algorithm>

#include "formats/hadamard.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/reduce.cuh"
#include "kernels/gpu/rows.cuh"

namespace halfbyte::kernels {

/// The tensors of a `Prepared`.
struct SinkArgs {
  Rows values, block_scales;
  float* row_scales;
  int cols;            ///< with the recipe's padding
  float global_scale;  ///< nvfp4: the stored scale, or 0 to use `tensor_amax`
  float* tensor_amax;
  bool interleaved;
  float* coarseness;  ///< int8-hadamard: null if it is not wanted
};

__device__ __forceinline__ float inverse_rms(float squares, int count, float eps) {
  return 1 / sqrtf(squares / count + eps);
}

/// A head's sum of squares is a balanced tree over these, whether a thread holds 4 of its columns or 16.
__device__ __forceinline__ float squares_of_four(const float* x) {
  return fmaf(x[3], x[3], fmaf(x[2], x[2], fmaf(x[1], x[1], x[0] * x[0])));
}

__device__ __forceinline__ Chunk add(Chunk a, const Chunk& b) {
#pragma unroll
  for (int i = 0; i < kChunk; ++i) a[i] += b[i];
  return a;
}

/// What a sink need not define. The whole block calls `transform` and `store`, also for chunks past the row's end.
struct SinkDefaults {
  static constexpr bool kNeedsRowAmax = false;
  __device__ static void transform(Chunk& /*chunk*/) {}
  /// `rate` ends a row, and gets each thread's sum of `size_of` its chunks before their transform.
  __device__ static float size_of(const SinkArgs& /*args*/, const Chunk& /*chunk*/) { return 0; }
  __device__ static void rate(const SinkArgs& /*args*/, int64_t /*row*/, float /*sizes*/, float /*amax*/) {}
};

struct WideSink : SinkDefaults {
  __device__ static void store(const SinkArgs& args, int64_t row, int col, const Chunk& chunk, float /*amax*/) {
    if (col < args.cols) args.values.store_chunk(row, col, chunk);
  }
};

struct Int8BlockSink : SinkDefaults {
  __device__ static void store(const SinkArgs& args, int64_t row, int col, const Chunk& chunk, float /*amax*/) {
    const Int8Scale scale(reduce_lanes<Amax>(amax_of(chunk), kInt8Block / kChunk));
    if (col >= args.cols) return;
    *reinterpret_cast<uint4*>(args.values.at<int8_t>(row, col)) = encode_int8_chunk(chunk, scale);
    if (col % kInt8Block == 0) *args.block_scales.at<float>(row, col / kInt8Block) = scale.scale;
  }
};

/// `rotate_groups` of 256 with the same additions: two steps inside each thread, then two across 16 lanes.
struct Int8HadamardSink {
  static_assert(kHadamardGroup == kChunk * kChunk);
  static constexpr bool kNeedsRowAmax = true;
  static constexpr float kNorm = 1.0F / kChunk;

  __device__ static void transform(Chunk& chunk) {
#pragma unroll
    for (int i = 0; i < 4; ++i) hadamard4(chunk[4 * i], chunk[4 * i + 1], chunk[4 * i + 2], chunk[4 * i + 3]);
#pragma unroll
    for (int i = 0; i < 4; ++i) hadamard4(chunk[i], chunk[i + 4], chunk[i + 8], chunk[i + 12]);
#pragma unroll
    for (int step = 1; step <= 4; step *= 4) {
#pragma unroll
      for (float& value : chunk.values) {
        const float pair = value + shuffle_xor(value, step);
        value = fmaf(-2, value, pair + shuffle_xor(pair, 2 * step));
      }
    }
  }

  __device__ static void store(const SinkArgs& args, int64_t row, int col, const Chunk& chunk, float amax) {
    if (col >= args.cols) return;
    Int8Scale scale(amax * kNorm);
    scale.inverse *= kNorm;
    // Each step across lanes left its four results in reverse order.
    *reinterpret_cast<uint4*>(args.values.at<int8_t>(row, col ^ (kHadamardGroup - kChunk))) =
        encode_int8_chunk(chunk, scale);
    if (col == 0) args.row_scales[row] = scale.scale;
  }

  __device__ static float size_of(const SinkArgs& args, const Chunk& chunk) {
    if (args.coarseness == nullptr) return 0;
    float sizes = 0;
#pragma unroll
    for (const float value : chunk.values) sizes += fabsf(value);
    return sizes;
  }

  __device__ static void rate(const SinkArgs& args, int64_t row, float sizes, float amax) {
    if (args.coarseness == nullptr) return;
    sizes = reduce_block<Sum>(sizes);
    if (threadIdx.x == 0) args.coarseness[row] = coarseness_of(Int8Scale(amax * kNorm).scale, sizes, args.cols);
  }
};

struct E4m3Sink : SinkDefaults {
  static constexpr bool kNeedsRowAmax = true;

  __device__ static void store(const SinkArgs& args, int64_t row, int col, const Chunk& chunk, float amax) {
    const E4m3Scale scale(amax);
    store_codes(args, row, col, encode_e4m3_chunk(chunk, scale.inverse), scale);
  }

  __device__ __forceinline__ static void store_codes(const SinkArgs& args, int64_t row, int col, uint4 codes,
                                                     const E4m3Scale& scale) {
    if (args.interleaved) {
      // Four lanes transpose their words.
      exchange(codes.x, codes.y, 1), exchange(codes.z, codes.w, 1);
      exchange(codes.x, codes.z, 2), exchange(codes.y, codes.w, 2);
    }
    if (col < args.cols) *reinterpret_cast<uint4*>(args.values.at<uint8_t>(row, col)) = codes;
    if (col == 0) args.row_scales[row] = scale.scale;
  }

  /// The lower of two lanes swaps its `second` for the upper's `first`.
  __device__ __forceinline__ static void exchange(uint32_t& first, uint32_t& second, int lane_mask) {
    const bool is_upper = (threadIdx.x & lane_mask) != 0;
    const uint32_t received = shuffle_xor(is_upper ? first : second, lane_mask);
    first = is_upper ? received : first;
    second = is_upper ? second : received;
  }
};

/// NVFP4 if there are row scales, and otherwise MXFP4.
struct Fp4Sink : SinkDefaults {
  __device__ static void store(const SinkArgs& args, int64_t row, int col, const Chunk& chunk, float /*amax*/) {
    const bool is_nvfp4 = args.row_scales != nullptr;
    const int block = is_nvfp4 ? kNvfp4Block : kMxBlock;
    const float amax = reduce_lanes<Amax>(amax_of(chunk), block / kChunk);
    if (col >= args.cols) return;
    const float global_scale = args.tensor_amax != nullptr ? nvfp4_global_scale(*args.tensor_amax) : args.global_scale;
    const uint8_t scale = is_nvfp4 ? nvfp4_block_scale(amax, global_scale) : mxfp4_block_scale(amax);
    const float step = is_nvfp4 ? global_scale * decode_e4m3(scale) : decode_e8m0(scale);
    uint32_t words[2] = {};
#pragma unroll
    for (int i = 0; i < kChunk; ++i) words[i / 8] |= static_cast<uint32_t>(fp4_code(chunk[i], step)) << (i % 8 * 4);
    *reinterpret_cast<uint2*>(args.values.at<uint8_t>(row, col / 2)) = make_uint2(words[0], words[1]);
    if (col % block == 0) *args.block_scales.at<uint8_t>(row, col / block) = scale;
    if (col == 0 && is_nvfp4) args.row_scales[row] = global_scale;
  }
};

/// Stores nothing but the largest size. Sizes order as their bits do, and an integer maximum is the same in any order.
struct TensorAmaxSink : SinkDefaults {
  static constexpr bool kNeedsRowAmax = true;

  __device__ static void store(const SinkArgs& args, int64_t /*row*/, int col, const Chunk& /*chunk*/, float amax) {
    if (col == 0) atomicMax(reinterpret_cast<uint32_t*>(args.tensor_amax), to_bits(amax));
  }
};

template <class Source>
struct QuantizeArgs {
  typename Source::Args source;
  SinkArgs sink;
};

constexpr int kMostQuantizerThreads = 1024;
constexpr int kChunksPerThread = 2;

HB_HD constexpr int quantizer_threads(int cols) {
  constexpr int kWarpCols = kChunksPerThread * kChunk * kWarpSize;
  return (cols + kWarpCols - 1) / kWarpCols * kWarpSize;
}

// A `Source` is made for one row. `load` gives a chunk as stored, or zeros past the row's end; the whole block hands
// `measure` each thread's sum of their squares if it `needs_squares`; and `produce` finishes a loaded chunk.

template <class Source, class Sink>
__global__ void __launch_bounds__(kMostQuantizerThreads)
    quantize_rows(const __grid_constant__ QuantizeArgs<Source> args) {
  await_earlier_kernels();
  Source source(args.source, blockIdx.x);
  const auto col = [](int i) { return static_cast<int>(i * blockDim.x + threadIdx.x) * kChunk; };
  Chunk chunks[kChunksPerThread];
#pragma unroll
  for (int i = 0; i < kChunksPerThread; ++i) chunks[i] = source.load(col(i));
  if (source.needs_squares()) source.measure(sum_of_squares(chunks[0]) + sum_of_squares(chunks[1]));
  float amax = 0, sizes = 0;
#pragma unroll
  for (int i = 0; i < kChunksPerThread; ++i) {
    source.produce(chunks[i], col(i));
    sizes += Sink::size_of(args.sink, chunks[i]);
    Sink::transform(chunks[i]);
    amax = device_grow_amax(amax, amax_of(chunks[i]));
  }
  if (Sink::kNeedsRowAmax) amax = reduce_block<Amax>(amax);
#pragma unroll
  for (int i = 0; i < kChunksPerThread; ++i) Sink::store(args.sink, blockIdx.x, col(i), chunks[i], amax);
  Sink::rate(args.sink, blockIdx.x, sizes, amax);
  source.finish(args.sink);
}

/// Rows too long for a block's registers are read again for each pass.
template <class Source, class Sink>
__global__ void __launch_bounds__(kMostQuantizerThreads)
    quantize_long_rows(const __grid_constant__ QuantizeArgs<Source> args) {
  await_earlier_kernels();
  Source source(args.source, blockIdx.x);
  const auto end = static_cast<int>(round_up(args.sink.cols, kMostQuantizerThreads * kChunk));
  if (source.needs_squares()) {
    float squares = 0;
#pragma unroll 1
    for (int col = threadIdx.x * kChunk; col < end; col += kMostQuantizerThreads * kChunk)
      squares += sum_of_squares(source.load(col));
    source.measure(squares);
  }
  float amax = 0, sizes = 0;
#pragma unroll 1
  for (int pass = Sink::kNeedsRowAmax ? 0 : 1; pass < 2; ++pass) {
#pragma unroll 1
    for (int col = threadIdx.x * kChunk; col < end; col += kMostQuantizerThreads * kChunk) {
      Chunk chunk = source.load(col);
      source.produce(chunk, col);
      if (pass == 0) sizes += Sink::size_of(args.sink, chunk);
      Sink::transform(chunk);
      if (pass == 0) amax = device_grow_amax(amax, amax_of(chunk));
      if (pass == 1) Sink::store(args.sink, blockIdx.x, col, chunk, amax);
    }
    if (pass == 0) amax = reduce_block<Amax>(amax);
  }
  Sink::rate(args.sink, blockIdx.x, sizes, amax);
  source.finish(args.sink);
}

template <class Source, class Sink>
void launch_quantizer(Context& ctx, int64_t rows, const typename Source::Args& source, const SinkArgs& sink) {
  const int threads = quantizer_threads(sink.cols);
  launch(ctx, threads <= kMostQuantizerThreads ? quantize_rows<Source, Sink> : quantize_long_rows<Source, Sink>,
         {.blocks_x = rows, .threads = std::min(threads, kMostQuantizerThreads)}, QuantizeArgs<Source>{source, sink});
}

}  // namespace halfbyte::kernels
