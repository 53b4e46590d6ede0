// A linear layer for a few rows in one launch: the norm or gate that gives its input, the GEMM and the whole epilogue.
// Every block computes the input for itself, in the same order as `generic/quantizers.cuh`.
#include "kernels/gpu/alignment.h"
#include "kernels/gpu/epilogue.cuh"
#include "kernels/gpu/generic/quantizers.cuh"
#include "kernels/gpu/sm80/strip_block.cuh"

namespace halfbyte::kernels::sm80 {
namespace {

using Kind = RowSource::Kind;

constexpr int kMostNormWarps = quantizer_threads(kMostStripCols) / kWarpSize;

struct StripGemmArgs {
  StripPlan plan;
  Kind kind;
  Rows x, other, kept;
  const float* gain;
  int gain_cols;
  float eps;
  MatrixView w;
  int strips;
  bool has_stored_weights;
  EpilogueView epilogue;
};

/// Computes a block's rows of a source that is not plain, eight columns to a thread.
template <class Codec>
class Producer {
 public:
  __device__ Producer(const StripGemmArgs& args, const StripBlock<Codec>& block, int first_row, int rows)
      : args_(args), block_(block), first_row_(first_row), rows_(rows) {}

  __device__ __forceinline__ void stage_all() const {
    __shared__ float squares[kMostStagedRows][kMostNormWarps];
    const int row = first_row_ + block_.staged_row();
    const bool has_row = block_.staged_row() < rows_;
    Operands next = has_row ? load(row, block_.first_piece()) : Operands{};
    if (args_.kind == Kind::norm) sum_squares(squares);
    if (!has_row) return;
    const float factor = args_.kind == Kind::norm ? norm_factor(squares[block_.staged_row()]) : 0;
#pragma unroll 1
    for (int piece = block_.first_piece(); piece / kWarpSize * kWarpSize < block_.pieces();
         piece += block_.piece_step()) {
      const Operands own = next;
      next = load(row, piece + block_.piece_step());
      const uint4 x = produce(own, factor);
      const bool exists = 8 * piece < args_.plan.cols;
      if (piece < block_.pieces()) block_.stage(piece, exists ? x : uint4{});
      if (exists && args_.kept && blockIdx.x == 0) *args_.kept.at<uint4>(row, piece) = x;
    }
  }

 private:
  struct Operands {
    PackedHalves<8> x, other;
    float4 gains[2];
  };

  __device__ int norm_warps() const { return quantizer_threads(args_.plan.cols) / kWarpSize; }

  __device__ __forceinline__ Operands load(int row, int piece) const {
    Operands operands{};
    const int col = 8 * piece;
    if (col >= args_.plan.cols) return operands;
    operands.x = *args_.x.at<PackedHalves<8>>(row, piece);
    if (args_.other) operands.other = *args_.other.at<PackedHalves<8>>(row, piece);
    if (args_.gain == nullptr) return operands;
    const auto* gains = reinterpret_cast<const float4*>(args_.gain + (args_.other ? col & (args_.gain_cols - 1) : col));
    operands.gains[0] = gains[0], operands.gains[1] = gains[1];
    return operands;
  }

  __device__ __forceinline__ float norm_factor(const float* squares) const {
    static_assert(kMostNormWarps == 5, "this is the tree of `reduce_block`");
    const auto share = [&](int warp) { return warp < norm_warps() ? squares[warp] : 0; };
    return inverse_rms((share(0) + share(1)) + (share(2) + share(3)) + share(4), args_.plan.cols, args_.eps);
  }

  __device__ __forceinline__ void sum_squares(float (&squares)[kMostStagedRows][kMostNormWarps]) const {
    const int lane = threadIdx.x % kWarpSize, warps = norm_warps();
    const int row = block_.staged_row();
#pragma unroll 1
    for (int warp = block_.first_piece() / kWarpSize; warp < warps && row < rows_;
         warp += block_.piece_step() / kWarpSize) {
      const auto chunk = [&](int i) {
        const int col = ((i * warps + warp) * kWarpSize + lane) * kChunk;
        return col < args_.plan.cols ? load_bf16_chunk(args_.x.at<uint16_t>(first_row_ + row, col)) : Chunk{};
      };
      const Chunk first = chunk(0), second = chunk(1);
      const float sum = reduce_lanes<Sum>(sum_of_squares(first) + sum_of_squares(second));
      if (lane == 0) squares[row][warp] = sum;
    }
    __syncthreads();
  }

  /// The whole warp calls it.
  __device__ __forceinline__ uint4 produce(const Operands& operands, float factor) const {
    float x[8], other[8];
    load_halves<DType::bf16, 8>(&operands.x, x);
    load_halves<DType::bf16, 8>(&operands.other, other);
    const auto& [low, high] = operands.gains;
    const float gains[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    if (args_.kind == Kind::norm) {
#pragma unroll
      for (int i = 0; i < 8; ++i) x[i] = normalize(x[i], factor, gains[i], KeepF32{});
    } else if (args_.kind == Kind::gate) {
#pragma unroll
      for (int i = 0; i < 8; ++i) x[i] = sigmoid_gate(x[i], other[i], DeviceRoundToBf16{});
    } else {
      const float sum = reduce_lanes<Sum>(squares_of_four(x) + squares_of_four(x + 4), args_.gain_cols / 8);
      factor = inverse_rms(sum, args_.gain_cols, args_.eps);
#pragma unroll
      for (int i = 0; i < 8; ++i) x[i] = normalize_gated(x[i], factor, gains[i], other[i], KeepF32{});
    }
    return pack_bf16x8(x);
  }

  const StripGemmArgs& args_;
  const StripBlock<Codec>& block_;
  int first_row_, rows_;
};

// With SwiGLU, strips of gates and of values alternate, so that the two halves of a warp hold an output's pair.
template <class Codec>
__global__ void __launch_bounds__(kStripThreads, kResidentStripBlocks)
    multiply_strips(const __grid_constant__ StripGemmArgs args) {
  const StripPlan& plan = args.plan;
  const EpilogueView& epilogue = args.epilogue;
  const int first_strip = blockIdx.x * plan.strips, strips = min(plan.strips, args.strips - first_strip);
  const int first_row = blockIdx.y * plan.rows, rows = min(plan.rows, static_cast<int>(epilogue.out_rows) - first_row);
  // Threads beyond the block's outputs take later rows.
  const int output = threadIdx.x % (strips * kStripRows), row_step = kMostStrips / strips;
  const int strip = first_strip + output / kStripRows, outputs = static_cast<int>(args.w.rows);
  const int weight_row = epilogue.swiglu ? strip % 2 * outputs / 2 + strip / 2 * kStripRows : strip * kStripRows;
  const int n = min(weight_row + output % kStripRows, outputs - 1);
  const bool is_stored = epilogue.swiglu ? strip % 2 == 0 : weight_row + output % kStripRows < outputs;
  int row = threadIdx.x / (strips * kStripRows);
  if (row >= row_step) row = rows;

  if (!args.has_stored_weights) await_earlier_kernels();
  StripBlock<Codec> block(plan, strips);
  block.place(output / kStripRows, args.w, weight_row, outputs, 0);
  block.start();
  const float scale = epilogue.w_scales[n], bias = epilogue.bias != nullptr ? epilogue.bias[n] : 0;
  if (const int col = threadIdx.x * kWarpSize; col < args.gain_cols && blockIdx.x == 0) prefetch_to_l2(args.gain + col);
  await_earlier_kernels_then_start_next();
  const auto base_of = [&](int row) {
    return epilogue.base && row < rows ? epilogue.base.load(first_row + row, n) : 0;
  };
  float base = base_of(row);
  if (args.kind == Kind::plain) {
    if (block.staged_row() < rows) block.stage_row(args.x.at<uint4>(first_row + block.staged_row(), 0));
  } else {
    Producer(args, block, first_row, rows).stage_all();
  }
  block.multiply(rows);
#pragma unroll 1
  for (; row < rows; row += row_step, base = base_of(row)) {
    const int m = first_row + row;
    float y = epilogue.out(block.product(output, row, scale) + epilogue.lora(m, n) + bias);
    if (epilogue.swiglu) y = swiglu(y, shuffle_xor(y, kStripRows), epilogue.out);
    if (epilogue.base)
      y = add_gated(base, epilogue.gate ? epilogue.gate.load(epilogue.table_rows[m], n) : 1, y, epilogue.out);
    if (is_stored) epilogue.out.store(m, n, y);
  }
}

}  // namespace

std::optional<StripFormat> strip_format(const QuantMatrix& w) {
  if (w.cols > kMostStripCols || w.cols % kChunk != 0) return {};
  if (is_fp4(w.format)) return w.format == Format::nvfp4 ? StripFormat::nvfp4 : StripFormat::mxfp4;
  if (w.block_cols != 0 || !is_aligned(w.codes)) return {};
  if (w.codes.dtype() == DType::e4m3) return StripFormat::e4m3;
  if (w.codes.dtype() == DType::bf16) return StripFormat::bf16;
  return {};
}

bool can_stage(const RowSource& source) {
  const auto head = static_cast<uint64_t>(source.gain.size());
  const bool has_kind = source.kind == Kind::plain || source.kind == Kind::gate ||
                        (source.kind == Kind::norm && !source.modulation.scale) ||
                        (source.kind == Kind::gated_norm && std::has_single_bit(head) && head >= kChunk && head <= 256);
  // Every block computes all rows, which beyond this takes longer than a launch of its own.
  constexpr int64_t kMostValues = 8192;
  return has_kind && (source.kind == Kind::plain || source.x.size() <= kMostValues) && is_aligned(source.x) &&
         is_aligned(source.other) && is_aligned(source.gain);
}

void strip_gemm(Context& ctx, const SourceGemm& gemm, bool are_stored) {
  const auto& [x, w, epilogue, out, kept] = gemm;
  ctx.note_use("sm80.strip_gemm");
  with_codec(*strip_format(w), [&]<class Codec>(Codec codec) {
    const int64_t strips = ceil_div(w.rows, kStripRows);
    StripPlan plan(codec, w.cols, x.rows(), x.rows());
    plan.share_out(ctx, strips, epilogue.swiglu ? 2 : 1);
    launch_overlapping(ctx, multiply_strips<Codec>,
                       plan.grid(ceil_div(strips, plan.strips), ceil_div(x.rows(), plan.rows)),
                       StripGemmArgs{plan,
                                     x.kind,
                                     x.x,
                                     x.other,
                                     kept,
                                     x.gain.data<float>(),
                                     static_cast<int>(x.gain ? x.gain.size() : 0),
                                     x.eps,
                                     w.view(),
                                     static_cast<int>(strips),
                                     are_stored,
                                     {{}, w.global_scales, epilogue, out}});
  });
}

}  // namespace halfbyte::kernels::sm80
