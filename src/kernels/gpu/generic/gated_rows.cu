// The producers with two operands as sources of the row quantiser: add and norm, the gate, and the gated norm.
#include <bit>

#include "kernels/gpu/alignment.h"
#include "kernels/gpu/generic/generic.h"
#include "kernels/gpu/generic/quantizers.cuh"

namespace halfbyte::kernels {
namespace {

using Kind = RowSource::Kind;

struct GatedArgs {
  Kind kind;
  Rows x, other, sum, kept;
  const float* gain;
  float eps;
  int cols;
  int gain_cols;  ///< the columns under one norm
};

class GatedRow {
 public:
  using Args = GatedArgs;

  __device__ GatedRow(const Args& args, int64_t row) : args_(args), row_(row) {}

  __device__ Chunk load(int col) const {
    if (col >= args_.cols) return {};
    return args_.kind == Kind::add_norm ? add(args_.x.load_chunk(row_, col), args_.other.load_chunk(row_, col))
                                        : args_.x.load_chunk(row_, col);
  }
  __device__ bool needs_squares() const { return args_.kind == Kind::add_norm; }
  __device__ void measure(float squares) {
    inverse_rms_ = inverse_rms(reduce_block<Sum>(squares), args_.cols, args_.eps);
  }
  __device__ void finish(const SinkArgs& /*sink*/) const {}

  __device__ void produce(Chunk& x, int col) const {
    float factor = inverse_rms_;
    if (args_.kind == Kind::gated_norm) {
      const float squares =
          (squares_of_four(&x[0]) + squares_of_four(&x[4])) + (squares_of_four(&x[8]) + squares_of_four(&x[12]));
      factor = inverse_rms(reduce_lanes<Sum>(squares, args_.gain_cols / kChunk), args_.gain_cols, args_.eps);
    }
    if (col >= args_.cols) return;
    if (args_.kind == Kind::add_norm) {
      args_.sum.store_chunk(row_, col, x);
      const Chunk gains = load_f32_chunk(args_.gain + col);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) x[i] = normalize(x[i], factor, gains[i], args_.x);
    } else if (const Chunk gates = args_.other.load_chunk(row_, col); args_.kind == Kind::gate) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) x[i] = sigmoid_gate(x[i], gates[i], args_.x);
    } else {
      const float* gains = args_.gain + (col & (args_.gain_cols - 1));
#pragma unroll
      for (int i = 0; i < kChunk; ++i) x[i] = normalize_gated(x[i], factor, gains[i], gates[i], args_.x);
    }
    if (args_.kept) args_.kept.store_chunk(row_, col, x);
  }

 private:
  const Args& args_;
  int64_t row_;
  float inverse_rms_ = 0;
};

// Any width, head size and alignment, one value at a time. A block takes the columns under one norm, and writes `kept`.
__global__ void produce_ragged_gated_rows(const GatedArgs args) {
  await_earlier_kernels();
  const int64_t row = blockIdx.x;
  const int first = blockIdx.y * args.gain_cols;
  const auto value = [&](int i) {
    const float x = args.x.load(row, first + i);
    return args.kind == Kind::add_norm ? x + args.other.load(row, first + i) : x;
  };
  float squares = 0;
  for (int i = threadIdx.x; i < args.gain_cols; i += blockDim.x) squares = fmaf(value(i), value(i), squares);
  const float factor = inverse_rms(reduce_block<Sum>(squares), args.gain_cols, args.eps);
  for (int i = threadIdx.x; i < args.gain_cols; i += blockDim.x) {
    const float x = value(i), other = args.other.load(row, first + i);
    if (args.kind == Kind::add_norm) args.sum.store(row, first + i, x);
    args.kept.store(row, first + i,
                    args.kind == Kind::add_norm ? normalize(x, factor, args.gain[i], args.x)
                    : args.kind == Kind::gate   ? sigmoid_gate(x, other, args.x)
                                                : normalize_gated(x, factor, args.gain[i], other, args.x));
  }
}

bool has_whole_chunks(const RowSource& source) {
  const auto head = static_cast<uint64_t>(source.gain.size());
  const bool heads_fit_lanes =
      source.kind != Kind::gated_norm || (std::has_single_bit(head) && head >= kChunk && head <= kChunk * kWarpSize);
  return source.cols() % kChunk == 0 && heads_fit_lanes && is_aligned(source.x) && is_aligned(source.other) &&
         is_aligned(source.sum) && is_aligned(source.gain);
}

}  // namespace

bool generic::try_gated_rows(Context& ctx, const RowSource& source, const InputForm& form, const Prepared& out) {
  const auto cols = static_cast<int>(out.cols);
  const int gain_cols = source.gain ? static_cast<int>(source.gain.size()) : cols;
  GatedArgs args{source.kind, source.x, source.other, source.sum, out.source, source.gain.data<float>(),
                 source.eps,  cols,     gain_cols};
  const bool is_wide = out.recipe == Recipe::wide;
  if (form.channel_scales || !(is_wide || (out.recipe == Recipe::e4m3_token && has_whole_chunks(source)))) return false;
  const SinkArgs sink{out.values, {}, out.row_scales.data<float>(), cols, 0, nullptr, out.interleaved, nullptr};
  if (!is_wide) {
    launch_quantizer<GatedRow, E4m3Sink>(ctx, out.rows, args, sink);
  } else if (has_whole_chunks(source) && is_aligned(out.values)) {
    launch_quantizer<GatedRow, WideSink>(ctx, out.rows, args, sink);
  } else {
    args.kept = out.values;
    launch(ctx, produce_ragged_gated_rows, {.blocks_x = out.rows, .blocks_y = cols / gain_cols}, args);
  }
  return true;
}

}  // namespace halfbyte::kernels
