#include "kernels/repack.h"

#include <algorithm>
#include <array>

#include "kernels/block_scaled.h"
#include "kernels/reference/reference.h"

namespace halfbyte::kernels {

void Reference::repack(Context& ctx, const Repacking& work) const {
  const int64_t tiles = work.layout.rows / kTileRows;
  ctx.threads().run(work.count * tiles, [&](int64_t task, int /*worker*/) {
    const Repacking one = work.of(task / tiles);
    const int64_t first = task % tiles * kTileRows;
    // A tile's rows lie side by side, so this order fills each cache line at once.
    std::array<uint32_t, kTileRows> largest{};
    for (int64_t col = 0; col < one.layout.cols; col += kTileCols) {
      for (int row = 0; row < kTileRows; ++row) largest[row] = std::max(largest[row], one.move(first + row, col));
    }
    for (int row = 0; row < kTileRows; ++row) one.finish(first + row, largest[row]);
  });
}

void Reference::arrange(Context& /*ctx*/, const Arrangement& work) const {
  for (int64_t row = 0; row < work.row_tiles() * io::kSwizzleRows; ++row) {
    for (int64_t group = 0; group < work.groups(); ++group) work.move(row, group);
  }
}

}  // namespace halfbyte::kernels
