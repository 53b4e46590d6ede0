#include "support/block_scaled.h"

#include <gtest/gtest.h>

#include "ops/linear.h"

namespace halfbyte::test {
namespace {

void expect_aligned(const Tensor& matrix) {
  EXPECT_EQ(reinterpret_cast<uintptr_t>(matrix.data()) % 16, 0U);
  EXPECT_EQ(matrix.cols() * element_bytes(matrix.dtype()) % 16, 0);
  EXPECT_TRUE(matrix.is_contiguous());
}

/// The manual goes from an offset to its indices here, the other way from our kernels.
std::vector<float> read_scales(const Tensor& scales, int64_t rows, int64_t blocks) {
  const int64_t tiles_across = (blocks + 3) / 4;
  EXPECT_EQ(scales.bytes(), (rows + 127) / 128 * tiles_across * 512);
  std::vector<float> values(rows * blocks);
  const auto* bytes = scales.data<uint8_t>();
  int64_t stray_bytes = 0;
  for (int64_t offset = 0, size = scales.bytes(); offset < size; ++offset) {
    const int64_t tile = offset / 512;
    const int64_t outer = tile / tiles_across * 128 + offset % 16 / 4 * 32 + offset % 512 / 16;
    const int64_t inner = tile % tiles_across * 4 + offset % 4;
    if (outer < rows && inner < blocks) {
      values[outer * blocks + inner] = decode_e4m3(bytes[offset] & 0x7F);
    } else if (bytes[offset] != 0) {
      ++stray_bytes;
    }
  }
  EXPECT_EQ(stray_bytes, 0) << "a tile must be filled up with zeros";
  return values;
}

Tensor dequantize(Context& ctx, const kernels::BlockScaled& operand) {
  expect_aligned(operand.codes);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(operand.block_scales.data()) % 16, 0U);
  const Tensor codes = ctx.download(operand.codes);
  const int64_t cols = 2 * codes.cols();
  const std::vector<float> scales = read_scales(ctx.download(operand.block_scales), codes.rows(), cols / 16);
  const Tensor values = Tensor::empty({codes.rows(), cols}, DType::f32);
  const auto* bytes = codes.data<uint8_t>();
  auto* target = values.data<float>();
  for (int64_t i = 0, size = values.size(); i < size; ++i)
    target[i] = decode_e2m1(bytes[i / 2] >> (i % 2 * 4)) * scales[i / 16];
  return values;
}

}  // namespace

Tensor documented_product(Context& ctx, const kernels::BlockScaled& x, const kernels::BlockScaled& w) {
  const Tensor rows = dequantize(ctx, x);
  QuantMatrix weights = QuantMatrix::dense(dequantize(ctx, w));
  weights.global_scales = Tensor::from(std::vector(weights.rows, ctx.download(x.alpha).floats().at(0)));
  Context host;
  return ops::linear(host, {Recipe::wide, DType::f32, rows.rows(), rows.cols(), rows}, weights);
}

void pose_as_blackwell(Context& ctx, const std::function<void(const Tensor& sums)>& change) {
  kernels::substitute(ctx, kernels::gpu_backend(kernels::Tier::sm100));
  ctx.backend_state<kernels::BlockScaledGemm>() = [change](Context& caller, const auto& x, const auto& w,
                                                           const Tensor& sums) {
    expect_aligned(sums);
    const Tensor product = documented_product(caller, x, w);
    ASSERT_EQ(product.shape(), sums.shape());
    if (change) change(product);
    caller.copy(product, sums);
    caller.synchronize();
    caller.note_use("stand-in");
  };
}

}  // namespace halfbyte::test
