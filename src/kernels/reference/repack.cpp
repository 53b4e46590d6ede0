#include "kernels/repack.h"

#include <algorithm>

#include "kernels/block_scaled.h"
#include "kernels/reference/reference.h"

namespace halfbyte::kernels {

void Reference::repack(Context& ctx, const Repacking& work) const {
  const int64_t tiles = work.layout.rows / kTileRows;
  ctx.threads().run(work.count * tiles, [&](int64_t task, int /*worker*/) {
    const Repacking one = work.of(task / tiles);
    const int64_t first = task % tiles * kTileRows;
    for (int64_t row = first; row < first + kTileRows; ++row) {
      uint32_t largest = 0;
      for (int64_t col = 0; col < work.layout.cols; col += kTileCols) largest = std::max(largest, one.move(row, col));
      one.finish(row, largest);
    }
  });
}

void Reference::arrange(Context& /*ctx*/, const Arrangement& work) const {
  for (int64_t row = 0; row < work.row_tiles() * io::kSwizzleRows; ++row) {
    for (int64_t group = 0; group < work.groups(); ++group) work.move(row, group);
  }
}

}  // namespace halfbyte::kernels
