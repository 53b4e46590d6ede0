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
  const int64_t count = stored.offsets ? stored.offsets.size() : 1;
  const int64_t scale_bytes =
      stored.swizzled ? element_count(io::swizzled_shape(target.rows, blocks)) : target.rows * blocks;
  check.vector("codes", stored.codes, DType::u8, count * target.rows * target.cols / 2);
  check.vector("scales", stored.scales, DType::u8, count * scale_bytes);
  if (stored.offsets) {
    check.vector("offsets", stored.offsets, DType::i64, count);
    check.vector("global scales", stored.global_scales, DType::f32, count * target.rows);
  }
  check.on_device("the matrix", target.codes);
  kernels::backend(ctx).repack(
      ctx, {stored.codes.data<uint32_t>(), stored.scales.data<uint8_t>(), stored.high_nibble_first, stored.swizzled,
            target.view(), target.codes.data<uint32_t>(), target.block_scales.data<uint8_t>(),
            target.e4m3_units.data<float>(), count, stored.offsets.data<int64_t>(), scale_bytes,
            stored.global_scales.data<float>(), target.global_scales.data<float>()});
}

}  // namespace halfbyte::ops
