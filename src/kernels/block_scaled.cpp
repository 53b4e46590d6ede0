#include "kernels/block_scaled.h"

#include "core/error.h"
#include "kernels/backend.h"

namespace halfbyte::kernels {
namespace {

/// `work` has its sources and their sizes.
BlockScaled arrange(Context& ctx, Arrangement work) {
  work.padded_rows = round_up(work.rows, BlockScaled::kRowMultiple);
  const int64_t padded_cols = round_up(work.blocks * kNvfp4Block, BlockScaled::kColMultiple);
  BlockScaled out{ctx.empty({work.padded_rows, padded_cols / 2}, DType::u8),
                  ctx.empty(io::swizzled_shape(work.rows, work.blocks), DType::u8), ctx.empty({1}, DType::f32),
                  ctx.empty({work.rows}, DType::f32)};
  work.codes = out.codes.data<Arrangement::Piece>();
  work.scales = out.block_scales.data<uint32_t>();
  work.alpha = out.alpha.data<float>();
  work.row_factors = out.row_factors.data<float>();
  backend(ctx).arrange(ctx, work);
  return out;
}

template <class Element>
Arrangement::Source<Element> in_tiles(const Tensor& tiles, int64_t per_row) {
  return {tiles.data<Element>(), per_row * kTileRows, 1, kTileRows};
}

template <class Element>
Arrangement::Source<Element> in_rows(const Tensor& bytes) {
  const int64_t stride = bytes.row_stride() / static_cast<int64_t>(sizeof(Element));
  return {bytes.data<Element>(), stride * kTileRows, stride, 1};
}

}  // namespace

BlockScaled arrange_block_scaled(Context& ctx, const QuantMatrix& w) {
  HB_ASSERT(w.format == Format::nvfp4);
  const MatrixView view = w.view();
  Arrangement work{};
  work.stored_codes = in_tiles<uint32_t>(w.codes, view.padded_cols / kCodesPerWord);
  work.stored_scales = in_tiles<uint8_t>(w.block_scales, view.blocks_per_row);
  work.row_scales = view.global_scales;
  work.rows = w.rows;
  work.blocks = w.cols / kNvfp4Block;
  return arrange(ctx, work);
}

BlockScaled arrange_block_scaled(Context& ctx, const Prepared& x, const BlockScaled& w) {
  HB_ASSERT(x.recipe == Recipe::nvfp4 && x.partitions.count == 1);
  Arrangement work{};
  work.stored_codes = in_rows<uint32_t>(x.values);
  work.stored_scales = in_rows<uint8_t>(x.block_scales);
  work.row_scales = x.row_scales.data<float>();
  work.other_alpha = w.alpha.data<float>();
  work.rows = x.rows;
  work.blocks = x.cols / kNvfp4Block;
  return arrange(ctx, work);
}

}  // namespace halfbyte::kernels
