// Quantisers. They search for each block's scale, which changes only the writer: any reader loads the result.
#pragma once

#include <cstdint>

#include "formats/quant_matrix.h"

namespace halfbyte {

struct Quantized {
  Fp4Rows rows;
  double squared_error = 0;  ///< summed over all weights
};

/// Host rows whose codes and block scales are not yet set.
Fp4Rows empty_fp4_rows(Format format, int64_t rows, int64_t cols, float global_scale);
/// A view.
Fp4Rows slice_rows(const Fp4Rows& rows, int64_t begin, int64_t end);
Fp4Rows join_rows(const std::vector<Fp4Rows>& parts);

/// The largest magnitude in a host f32 matrix.
float largest_magnitude(const Tensor& weights, ThreadPool& threads);

/// NVFP4's global scale for weights up to `amax`: the least power of two under which `amax` can map to code 4.
/// A power of two makes every weight exact in bf16, and the same whether a reader multiplies or divides.
float nvfp4_weight_scale(float amax);

/// Quantises a host f32 matrix of finite weights whose rows are whole blocks. Each block takes the scale of least
/// squared error: for NVFP4 among the E4M3 bytes from 2 below absmax's to 6 above, for MXFP4 among three exponents.
/// `global_scale` is NVFP4's, and 1 for MXFP4. The result does not depend on the thread count.
Quantized quantize_rows(const Tensor& weights, Format format, float global_scale, ThreadPool& threads);

/// Replaces `count` finite values, which are whole blocks, by those that `quantize_rows` gives them in MXFP4.
void round_to_mxfp4(float* values, int64_t count);

/// A whole host matrix of any wide float type, under its own global scale.
QuantMatrix quantize(const Tensor& weights, Format format, ThreadPool& threads);

/// The global scale under which `mxfp4_to_nvfp4` maps the largest scale of a block that is not all zero to 256.
float nvfp4_weight_scale(const Fp4Rows& mxfp4);

/// Keeps the codes and writes each scale twice, which is exact for 18 exponents. Blocks below those are rounded to
/// the smallest scale, and added to `rounded_blocks`. `global_scale` is a power of two, no less than the one above.
Quantized mxfp4_to_nvfp4(const Fp4Rows& mxfp4, float global_scale, int64_t& rounded_blocks);

}  // namespace halfbyte
