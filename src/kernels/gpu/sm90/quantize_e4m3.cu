// The E4M3 quantiser for plain bf16 rows, bound by memory. Values stay packed in pairs until their scale is known, so
// that twice as many rows are in flight as in `quantize_rows`, whose bits it gives.
#include "kernels/gpu/alignment.h"
#include "kernels/gpu/generic/quantizers.cuh"
#include "kernels/gpu/sm90/sm90.h"

namespace halfbyte::kernels::sm90 {
namespace {

struct PlainArgs {
  Rows x;
  SinkArgs sink;
};

__device__ __forceinline__ uint32_t grow_amax_pairs(uint32_t amax, uint32_t values) {
  asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(amax) : "r"(values));
  return amax;
}

__global__ void __launch_bounds__(kMostQuantizerThreads, 2)
    quantize_plain_e4m3(const __grid_constant__ PlainArgs args) {
  await_earlier_kernels();
  const auto col = [](int i) { return static_cast<int>(i * blockDim.x + threadIdx.x) * kChunk; };
  uint4 eights[kChunksPerThread][2] = {};
#pragma unroll
  for (int i = 0; i < 2 * kChunksPerThread; ++i) {
    if (col(i / 2) < args.sink.cols)
      eights[i / 2][i % 2] = reinterpret_cast<const uint4*>(args.x.at<uint16_t>(blockIdx.x, col(i / 2)))[i % 2];
  }
  uint32_t pairs = 0;
#pragma unroll
  for (int i = 0; i < 2 * kChunksPerThread; ++i) {
    const uint4 eight = eights[i / 2][i % 2];
    pairs =
        grow_amax_pairs(pairs, grow_amax_pairs(grow_amax_pairs(eight.x, eight.y), grow_amax_pairs(eight.z, eight.w)));
  }
  const E4m3Scale scale(reduce_block<Amax>(device_grow_amax(fabsf(low_bf16(pairs)), high_bf16(pairs))));
  const auto four = [&](uint32_t a, uint32_t b) {
    return pack_e4m3(low_bf16(a) * scale.inverse, high_bf16(a) * scale.inverse, low_bf16(b) * scale.inverse,
                     high_bf16(b) * scale.inverse);
  };
#pragma unroll
  for (int i = 0; i < kChunksPerThread; ++i) {
    const auto& [first, second] = eights[i];
    E4m3Sink::store_codes(
        args.sink, blockIdx.x, col(i),
        make_uint4(four(first.x, first.y), four(first.z, first.w), four(second.x, second.y), four(second.z, second.w)),
        scale);
  }
}

}  // namespace

bool try_quantize_e4m3(Context& ctx, const RowSource& source, const InputForm& form, const Prepared& out) {
  const auto cols = static_cast<int>(out.cols);
  const bool is_plain = source.kind == RowSource::Kind::plain && !form.channel_scales && !form.rotations && !out.source;
  if (!is_plain || out.recipe != Recipe::e4m3_token || out.dtype != DType::bf16 || !is_aligned(source.x) ||
      quantizer_threads(cols) > kMostQuantizerThreads)
    return false;
  launch(ctx, quantize_plain_e4m3, {.blocks_x = out.rows, .threads = quantizer_threads(cols)},
         PlainArgs{source.x, {out.values, {}, out.row_scales.data<float>(), cols, 0, nullptr, out.interleaved}});
  return true;
}

}  // namespace halfbyte::kernels::sm90
