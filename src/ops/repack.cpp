#include "ops/repack.h"

#include "core/error.h"
#include "kernels/backend.h"
#include "kernels/repack.h"
#include "ops/checks.h"

namespace halfbyte::ops {

void repack(Context& ctx, const StoredFp4& stored, const QuantMatrix& target) {
  HB_ASSERT(is_fp4(target.format) && target.rows % kTileRows == 0 && target.cols % kTileCols == 0);
  const Checks check(ctx, "repack");
  const int64_t blocks = target.cols / target.block_cols;
  check.vector("codes", stored.codes, DType::u8, target.rows * target.cols / 2);
  check.vector("scales", stored.scales, DType::u8,
               stored.swizzled ? element_count(io::swizzled_shape(target.rows, blocks)) : target.rows * blocks);
  check.on_device("the matrix", target.codes);
  kernels::backend(ctx).repack(
      ctx, {stored.codes.data<uint32_t>(), stored.scales.data<uint8_t>(), stored.high_nibble_first, stored.swizzled,
            target.view(), target.codes.data<uint32_t>(), target.block_scales.data<uint8_t>(),
            target.e4m3_units.data<float>()});
}

}  // namespace halfbyte::ops
