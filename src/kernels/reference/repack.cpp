#include "kernels/repack.h"

#include <algorithm>

#include "kernels/block_scaled.h"
#include "kernels/reference/reference.h"

namespace halfbyte::kernels {

void Reference::repack(Context& ctx, const Repacking& work) const {
  ctx.threads().run(work.layout.rows / kTileRows, [&](int64_t tile, int /*worker*/) {
    for (int64_t row = tile * kTileRows; row < (tile + 1) * kTileRows; ++row) {
      uint32_t largest = 0;
      for (int64_t col = 0; col < work.layout.cols; col += kTileCols) largest = std::max(largest, work.move(row, col));
      work.units[row] = e4m3_unit(work.layout.format, static_cast<uint8_t>(largest));
    }
  });
}

void Reference::arrange(Context& /*ctx*/, const Arrangement& work) const {
  for (int64_t row = 0; row < work.row_tiles() * io::kSwizzleRows; ++row) {
    for (int64_t group = 0; group < work.groups(); ++group) work.move(row, group);
  }
}

}  // namespace halfbyte::kernels
