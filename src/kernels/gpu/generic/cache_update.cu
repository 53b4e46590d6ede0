// Everything that a step adds to a layer's cache, in one launch. Bound by latency: a block makes one row.
#include <algorithm>

#include "kernels/gpu/generic/generic.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/reduce.cuh"
#include "kernels/gpu/rows.cuh"
#include "kernels/indexed_formulas.h"

namespace halfbyte::kernels {
namespace {

constexpr int kMostThreads = 512;
constexpr int kTokensInFlight = 8;

struct CompressorView {
  Rows values;
  Rows gates;
  const float* bias;
  const float* gain;
  float* open;
  PagesView rows;
  int ratio;
  int lanes;
  int rows_per_sequence;
  int blocks;
};

struct UpdateArgs {
  const int32_t* sequences;
  const int32_t* positions;
  const float* frequencies;
  int pairs;
  float eps;
  int rows;
  bool is_run;  ///< of several rows; otherwise each row is a run of its own
  Rows x;
  const float* gain;
  int length;
  PagesView ring;
  PagesView window;
  CompressorView compressors[2];
  float2* rotation;
  int2* window_spans;
  int2* compressed_spans;
  Rows low_rank;
  const float* low_rank_gain;
  PagesView normed_low_rank;  ///< has no rows if that is left for later
};

extern __shared__ float row_values[];

__device__ void prefetch_floats(const float* values, int count) {
#pragma unroll 1
  for (int i = threadIdx.x * 8; i < count; i += blockDim.x * 8) prefetch_to_l2(values + i);
}

__device__ __forceinline__ float widen(float value) { return value; }
__device__ __forceinline__ float widen(uint16_t bits) { return decode_bf16(bits); }

template <class Element>
__device__ __forceinline__ void load_row_values(const Rows& x, int row, int width) {
#pragma unroll 4
  for (int col = threadIdx.x; col < width; col += blockDim.x) row_values[col] = widen(*x.at<Element>(row, col));
}

/// Norms, turns and stores `row_values`, whose columns are each written by the thread that reads them first here.
/// Loops stay rolled, because in decoding the code takes longer to fetch than to run.
__device__ void store_normed(const UpdateArgs& args, const float* gain, int pairs, int position, const PagesView& pages,
                             int row, float2* rotation) {
  float squares = 0;
#pragma unroll 2
  for (int col = threadIdx.x; col < pages.width; col += blockDim.x) {
    squares = fmaf(row_values[col], row_values[col], squares);
    row_values[col] *= gain[col];
  }
  // The norm's factor commutes with the turn.
  const float scale = 1 / sqrtf(reduce_block<Sum>(squares) / pages.width + args.eps);
  const int plain = pages.width - 2 * pairs;
#pragma unroll 1
  for (int i = threadIdx.x; i < pairs; i += blockDim.x) {
    float sine, cosine;
    sincosf(static_cast<float>(position) * args.frequencies[i], &sine, &cosine);
    if (rotation != nullptr) rotation[i] = make_float2(cosine, sine);
    float* pair = row_values + plain + 2 * i;
    const float even = pair[0] * scale, odd = pair[1] * scale;
    pair[0] = turn_value(even, odd, false, cosine, sine);
    pair[1] = turn_value(odd, even, true, cosine, sine);
  }
#pragma unroll 1
  for (int col = threadIdx.x; col < plain; col += blockDim.x) row_values[col] *= scale;
  __syncthreads();
#pragma unroll 1
  for (int col = threadIdx.x; col < pages.width; col += blockDim.x) pages.store(row, col, row_values);
  __syncthreads();
}

__device__ void copy_row(const PagesView& source, int source_row, const PagesView& target, int target_row) {
#pragma unroll 2
  for (int i = threadIdx.x; i < source.value_bytes + source.scale_bytes; i += blockDim.x)
    target.byte(target_row, i) = source.byte(source_row, i);
}

/// In a run, the last `length` blocks each own a slot of the ring: they copy it out, and then put their row in.
template <class Element>
__device__ void update_window(const UpdateArgs& args, int row) {
  prefetch_floats(args.gain, args.ring.width);
  prefetch_floats(args.frequencies, args.pairs);
  await_earlier_kernels();
  const int sequence = args.sequences[args.is_run ? 0 : row];
  const int position = args.is_run ? args.positions[0] + row : args.positions[row];
  load_row_values<Element>(args.x, min(row, args.rows - 1), args.ring.width);
  const int slot = sequence * args.length + position % args.length;
  const bool owns_slot = args.is_run && row >= args.rows - args.length;
  if (owns_slot) copy_row(args.ring, slot, args.window, row % args.length);
  if (row >= args.rows) return;

  const int place = args.is_run ? args.length + row : slot;
  if (threadIdx.x == 0) {
    const int count = min(position + 1, args.length);
    args.window_spans[row] = make_int2(args.is_run ? place + 1 - count : sequence * args.length, count);
    const CompressorView& compressor = args.compressors[0];
    if (compressor.blocks > 0)
      args.compressed_spans[row] =
          make_int2(sequence * compressor.rows_per_sequence, (position + 1) / compressor.ratio);
  }
  store_normed(args, args.gain, args.pairs, position, args.window, place, args.rotation + int64_t{row} * args.pairs);
  if (owns_slot) copy_row(args.window, place, args.ring, slot);
}

template <class Element>
__device__ void norm_low_rank(const UpdateArgs& args, int row) {
  prefetch_floats(args.low_rank_gain, args.normed_low_rank.width);
  await_earlier_kernels();
  load_row_values<Element>(args.low_rank, row, args.normed_low_rank.width);
  store_normed(args, args.low_rank_gain, 0, 0, args.normed_low_rank, row, nullptr);
}

/// One sequence's run through one compressor.
template <class Element>
struct Compression {
  const CompressorView& view;
  CompressedRun run;
  int sequence;
  int first_input;

  __device__ float* state(int row, int col) const {
    return view.open + (int64_t{sequence} * view.lanes + row % view.lanes) * 3 * view.rows.width + col;
  }

  __device__ Pool pool(int row, int col) const {
    const int width = view.rows.width;
    Pool pool = run.continues(row) ? Pool::load(state(row, col), width) : Pool{};
    const int end = run.tokens_end(row);
    for (int first = run.tokens_begin(row); first < end; first += kTokensInFlight) {
      float values[kTokensInFlight], gates[kTokensInFlight];
      int phase = first % view.ratio;
      // The last token is read again in place of those after it, since a branch would make each load wait.
#pragma unroll
      for (int i = 0; i < kTokensInFlight; ++i) {
        const int token = min(first + i, end - 1), source = run.lane(row, token) * width + col;
        values[i] = widen(*view.values.at<Element>(first_input + token - run.begin, source));
        gates[i] = widen(*view.gates.at<Element>(first_input + token - run.begin, source)) +
                   view.bias[phase * view.lanes * width + source];
        phase = phase + 1 == view.ratio ? 0 : phase + 1;
      }
#pragma unroll
      for (int i = 0; i < kTokensInFlight; ++i) {
        pool.add(values[i], first + i < end ? gates[i] : -INFINITY);
      }
    }
    return pool;
  }
};

/// A run's first block takes every row that reads or writes the state, in order; each other block closes one row.
template <class Element>
__device__ void compress(const UpdateArgs& args, const CompressorView& view, int block) {
  prefetch_floats(view.gain, view.rows.width);
  if (!args.is_run && view.ratio <= kTokensInFlight)
    prefetch_floats(view.bias, view.ratio * view.lanes * view.rows.width);
  await_earlier_kernels();
  const int input = args.is_run ? 0 : block;
  const int begin = args.positions[input];
  const CompressedRun run{begin, begin + (args.is_run ? args.rows : 1), view.ratio, view.lanes};
  const Compression<Element> compression{view, run, args.sequences[input], input};
  const bool keeps_state = !args.is_run || block == 0;
  const int first = run.first_row() + (keeps_state ? 0 : view.lanes + block - 1);
  const int closed = max(0, min(run.first_open_row() - first, keeps_state ? view.lanes : 1));
#pragma unroll 1
  for (int i = 0; i < closed + (keeps_state ? view.lanes : 0); ++i) {
    const int row = i < closed ? first + i : run.first_open_row() + i - closed;
#pragma unroll 1
    for (int col = threadIdx.x; col < view.rows.width; col += blockDim.x) {
      const Pool pool = compression.pool(row, col);
      if (i < closed) {
        row_values[col] = pool.mean();
      } else {
        pool.store(compression.state(row, col), view.rows.width);
      }
    }
    if (i < closed)
      store_normed(args, view.gain, args.pairs, row * view.ratio, view.rows,
                   compression.sequence * view.rows_per_sequence + row, nullptr);
  }
}

template <class Element>
__global__ void __launch_bounds__(kMostThreads, 2) update_rows(const __grid_constant__ UpdateArgs args) {
  const int block = blockIdx.x;

  const int first = args.compressors[0].blocks;
  const int both = first + args.compressors[1].blocks;
  if (block < both) {
    compress<Element>(args, args.compressors[block < first ? 0 : 1], block < first ? block : block - first);
  } else if (block < both + args.normed_low_rank.rows) {
    norm_low_rank<Element>(args, block - both);
  } else {
    update_window<Element>(args, block - both - args.normed_low_rank.rows);
  }
}

CompressorView view_of(const Compressor& compressor, int64_t rows, bool is_run) {
  if (!compressor) return {};
  return {compressor.values,
          compressor.gates,
          compressor.bias.data<float>(),
          compressor.gain.data<float>(),
          compressor.open.data<float>(),
          compressor.rows,
          static_cast<int>(compressor.ratio()),
          static_cast<int>(compressor.lanes()),
          static_cast<int>(compressor.rows.rows() / compressor.open.rows()),
          static_cast<int>(is_run ? ceil_div(rows, compressor.ratio()) : rows)};
}

}  // namespace

void Generic::update_cache(Context& ctx, const CacheUpdate& update, const VisibleRows& out) const {
  const SlidingWindow& window = update.window;
  const int64_t rows = window.x.rows();
  const bool is_run = out.window.rows.pages.data() != window.ring.pages.data();
  const UpdateArgs args{update.places.sequences.data<int32_t>(),
                        update.places.positions.data<int32_t>(),
                        update.frequencies.data<float>(),
                        static_cast<int>(update.frequencies.size()),
                        update.eps,
                        static_cast<int>(rows),
                        is_run,
                        window.x,
                        window.gain.data<float>(),
                        static_cast<int>(window.length),
                        window.ring,
                        out.window.rows,
                        {view_of(update.compressors[0], rows, is_run), view_of(update.compressors[1], rows, is_run)},
                        out.rotation.data<float2>(),
                        out.window.spans.data<int2>(),
                        out.compressed_spans.data<int2>(),
                        update.low_rank.x,
                        update.low_rank.gain.data<float>(),
                        computed_low_rank(update, out)};
  const int64_t window_blocks = is_run ? std::max(rows, window.length) : rows;
  // Many short rows want many blocks at once; a long chain of tokens wants few channels for each thread.
  const int threads = !is_run                                       ? kMostThreads
                      : args.compressors[0].ratio > kTokensInFlight ? kMostThreads / 2
                                                                    : kMostThreads / 4;
  const int widest = std::max(
      {args.ring.width, args.normed_low_rank.width, args.compressors[0].rows.width, args.compressors[1].rows.width});
  launch(
      ctx, args.x.is_bf16 ? update_rows<uint16_t> : update_rows<float>,
      {.blocks_x = args.compressors[0].blocks + args.compressors[1].blocks + args.normed_low_rank.rows + window_blocks,
       .threads = threads,
       .shared_bytes = widest * static_cast<int>(sizeof(float))},
      args);
}

}  // namespace halfbyte::kernels
