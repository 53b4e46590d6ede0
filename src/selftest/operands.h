// Random operands for holding one set of kernels against another. The same arguments give the same values.
#pragma once

#include "kernels/operands.h"

namespace halfbyte::selftest {

/// Standard normal values plus `mean`, on the host.
Tensor random_normal(const Shape& shape, DType dtype = DType::f32, uint64_t seed = 0, float mean = 0);
/// Random codes and scales in any format, with weights of about unit size and global scales that differ by row.
QuantMatrix random_matrix(Format format, int64_t rows, int64_t cols, uint64_t seed = 0);
/// The same codes, taken as rotated in groups of 256.
QuantMatrix as_convrot(QuantMatrix matrix);
QuantMatrix without_block_scales(const QuantMatrix& fp8);
/// The formats that a decode step's fused kernels read: FP8 without block scales, and dense in bf16.
constexpr Format kDecodeFormats[] = {Format::nvfp4, Format::mxfp4, Format::fp8, Format::dense};
QuantMatrix decode_matrix(Format format, int64_t rows, int64_t cols, uint64_t seed = 0);
/// i32 [count] below `limit`.
Tensor random_indices(int64_t count, int64_t limit, uint64_t seed = 0);
HeadTransform random_transform(int64_t rows, int64_t head_dim, int64_t pairs, bool has_norm, Device device);

/// Views of [q | k | v].
Heads split_heads(const Tensor& qkv, int64_t query_heads, int64_t key_heads);
Prepared move_to(Prepared x, Device device);

/// |actual - expected| / |expected| in L2; NaN if the sizes differ.
double relative_error(const Tensor& actual, const Tensor& expected);

}  // namespace halfbyte::selftest
