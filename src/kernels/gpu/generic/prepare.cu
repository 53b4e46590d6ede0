// Norm, modulation and SwiGLU as sources of the row quantiser.
#include "kernels/gpu/alignment.h"
#include "kernels/gpu/generic/generic.h"
#include "kernels/gpu/generic/quantizers.cuh"

namespace halfbyte::kernels {
namespace {

// A block asks L2 for the row that starts about one wave of blocks later. Measured on an H100 at H3's widths.
constexpr int kPrefetchRows = 512;

struct ProducerArgs {
  RowSource::Kind kind;
  Rows x, scale, shift, kept;
  const float* gain;
  const int32_t* table_rows;
  const float* channel_scales;
  float eps;
  int cols;
};

template <class Round>
class ProducedRow {
 public:
  using Args = ProducerArgs;

  __device__ ProducedRow(const Args& args, int64_t row)
      : args_(args), row_(row), entry_(args.scale ? args.table_rows[row] : 0) {
    const int width = args.kind == RowSource::Kind::swiglu ? 2 * args.cols : args.cols;
    if (row + kPrefetchRows >= gridDim.x) return;
#pragma unroll 1
    for (int col = threadIdx.x * kPrefetchCols; col < width; col += blockDim.x * kPrefetchCols)
      prefetch_to_l2(args.x.at<Element>(row + kPrefetchRows, col));
  }

  __device__ Chunk load(int col) const { return col < args_.cols ? typed(args_.x).load_chunk(row_, col) : Chunk{}; }
  __device__ bool needs_squares() const { return args_.kind == RowSource::Kind::norm; }
  __device__ void measure(float squares) {
    inverse_rms_ = inverse_rms(reduce_block<Sum>(squares), args_.cols, args_.eps);
  }
  __device__ void finish(const SinkArgs& /*sink*/) const {}

  __device__ void produce(Chunk& x, int col) const {
    if (col >= args_.cols) return;
    if (args_.kind == RowSource::Kind::swiglu) {
      const Chunk value = typed(args_.x).load_chunk(row_, args_.cols + col);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) x[i] = swiglu(x[i], value[i], Round{});
    }
    if (args_.kind == RowSource::Kind::norm) {
#pragma unroll
      for (int i = 0; i < kChunk; i += 8) normalize_eight(&x[i], col + i);
    }
    if (args_.kept) typed(args_.kept).store_chunk(row_, col, x);
    if (args_.channel_scales != nullptr) {
      const Chunk scales = load_f32_chunk(args_.channel_scales + col);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) x[i] = Round{}(x[i] * scales[i]);
    }
  }

 private:
  static constexpr bool kIsBf16 = !std::is_same_v<Round, KeepF32>;
  using Element = std::conditional_t<kIsBf16, uint16_t, float>;
  static constexpr int kPrefetchCols = 64 / sizeof(Element);

  __device__ static Rows typed(Rows rows) {
    rows.is_bf16 = kIsBf16;
    return rows;
  }

  /// The norm and its modulation. In bf16 the modulation runs on pairs, which round as `modulate` does.
  __device__ __forceinline__ void normalize_eight(float* x, int col) const {
    const float4 low = *reinterpret_cast<const float4*>(args_.gain + col),
                 high = *reinterpret_cast<const float4*>(args_.gain + col + 4);
    const float gains[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = normalize(x[i], inverse_rms_, gains[i], KeepF32{});
    if (kIsBf16 && args_.scale) {
      constexpr uint32_t kOnes = 0x3F803F80;
      const uint4 scale = *reinterpret_cast<const uint4*>(args_.scale.at<Element>(entry_, col));
      const uint4 shift = *reinterpret_cast<const uint4*>(args_.shift.at<Element>(entry_, col));
      const uint32_t scales[] = {scale.x, scale.y, scale.z, scale.w}, shifts[] = {shift.x, shift.y, shift.z, shift.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t pair = add_bf16_pairs(
            multiply_bf16_pairs(pack_bf16(x[2 * i], x[2 * i + 1]), add_bf16_pairs(kOnes, scales[i])), shifts[i]);
        x[2 * i] = low_bf16(pair), x[2 * i + 1] = high_bf16(pair);
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      x[i] = Round{}(x[i]);
      if (args_.scale)
        x[i] =
            modulate(x[i], *args_.scale.at<float>(entry_, col + i), *args_.shift.at<float>(entry_, col + i), Round{});
    }
  }

  const Args& args_;
  int64_t row_;
  int entry_;
  float inverse_rms_ = 0;
};

struct RaggedArgs {
  ProducerArgs source;
  Rows out;
};

// Unquantised rows of any width and alignment, one value at a time.
__global__ void produce_ragged_rows(const RaggedArgs args) {
  await_earlier_kernels();
  const ProducerArgs& source = args.source;
  const Rows& x = source.x;
  const int64_t row = blockIdx.x;
  float squares = 0;
  for (int col = threadIdx.x; col < source.cols; col += blockDim.x)
    squares = fmaf(x.load(row, col), x.load(row, col), squares);
  const float factor = inverse_rms(reduce_block<Sum>(squares), source.cols, source.eps);
  for (int col = threadIdx.x; col < source.cols; col += blockDim.x) {
    float value = x.load(row, col);
    if (source.kind == RowSource::Kind::swiglu) value = swiglu(value, x.load(row, source.cols + col), x);
    if (source.kind == RowSource::Kind::norm) value = normalize(value, factor, source.gain[col], x);
    if (source.scale)
      value = modulate(value, source.scale.load(source.table_rows[row], col),
                       source.shift.load(source.table_rows[row], col), x);
    if (source.kept) source.kept.store(row, col, value);
    args.out.store(row, col, source.channel_scales != nullptr ? value * source.channel_scales[col] : value);
  }
}

template <class Source>
void quantize(Context& ctx, const ProducerArgs& source, const InputForm& form, const Prepared& out) {
  SinkArgs sink{out.values,
                out.block_scales,
                out.row_scales.data<float>(),
                static_cast<int>(padded_cols(out.recipe, out.cols)),
                form.global_scale,
                nullptr,
                out.interleaved,
                out.coarseness.data<float>()};
  Tensor tensor_amax;
  if (out.recipe == Recipe::nvfp4 && form.global_scale == 0) {
    tensor_amax = ctx.empty({1}, DType::f32);
    ctx.fill_zero(tensor_amax);
    sink.tensor_amax = tensor_amax.data<float>();
    ProducerArgs measured = source;
    measured.kept = {};
    launch_quantizer<Source, TensorAmaxSink>(ctx, out.rows, measured, sink);
  }
  switch (out.recipe) {
    case Recipe::wide:
      return launch_quantizer<Source, WideSink>(ctx, out.rows, source, sink);
    case Recipe::int8_block:
      return launch_quantizer<Source, Int8BlockSink>(ctx, out.rows, source, sink);
    case Recipe::int8_hadamard:
      return launch_quantizer<Source, Int8HadamardSink>(ctx, out.rows, source, sink);
    case Recipe::e4m3_token:
      return launch_quantizer<Source, E4m3Sink>(ctx, out.rows, source, sink);
    case Recipe::nvfp4:
    case Recipe::mxfp4:
      return launch_quantizer<Source, Fp4Sink>(ctx, out.rows, source, sink);
  }
}

}  // namespace

void generic::produce_rows(Context& ctx, const RowSource& source, const InputForm& form, const Prepared& out) {
  const bool is_ragged = out.cols % kChunk != 0 || (out.recipe == Recipe::wide && !is_aligned(out.values));
  const auto readable = [&](const Tensor& tensor) { return is_ragged ? tensor : aligned(ctx, tensor); };
  const Tensor x = readable(source.x);
  const Tensor scale = readable(source.modulation.scale);
  const Tensor shift = readable(source.modulation.shift);
  const Tensor gain = readable(source.gain);
  const Tensor channel_scales = readable(form.channel_scales);
  const ProducerArgs args{source.kind,
                          x,
                          scale,
                          shift,
                          out.source,
                          gain.data<float>(),
                          source.modulation.table_rows.data<int32_t>(),
                          channel_scales.data<float>(),
                          source.eps,
                          static_cast<int>(out.cols)};
  if (is_ragged) {
    launch(ctx, produce_ragged_rows, {.blocks_x = out.rows}, RaggedArgs{args, out.values});
  } else if (out.dtype == DType::bf16) {
    quantize<ProducedRow<DeviceRoundToBf16>>(ctx, args, form, out);
  } else {
    quantize<ProducedRow<KeepF32>>(ctx, args, form, out);
  }
}

}  // namespace halfbyte::kernels
