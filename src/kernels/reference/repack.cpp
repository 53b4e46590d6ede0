#include "kernels/repack.h"

#include <algorithm>

namespace halfbyte::kernels {
namespace {

class ReferenceRepack final : public RepackKernels {
  void repack(Context& ctx, const Repacking& work) const override {
    ctx.threads().run(work.layout.rows / kTileRows, [&](int64_t tile, int /*worker*/) {
      for (int64_t row = tile * kTileRows; row < (tile + 1) * kTileRows; ++row) {
        uint32_t largest = 0;
        for (int64_t col = 0; col < work.layout.cols; col += kTileCols)
          largest = std::max(largest, work.move(row, col));
        work.units[row] = e4m3_unit(work.layout.format, static_cast<uint8_t>(largest));
      }
    });
  }
};

}  // namespace

const RepackKernels& RepackKernels::on_cpu(Tier /*tier*/) {
  static const ReferenceRepack kKernels;
  return kKernels;
}

}  // namespace halfbyte::kernels
