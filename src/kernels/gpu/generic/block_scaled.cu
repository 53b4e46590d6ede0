// One block for each tile of swizzled scales. A thread takes 64 columns of one row, which are a whole 32-byte sector.
#include "kernels/block_scaled.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/platform.cuh"

namespace halfbyte::kernels {
namespace {

constexpr int kThreads = io::kSwizzleRows;

__global__ void __launch_bounds__(kThreads) arrange_tiles(const Arrangement work) {
  await_earlier_kernels();
  work.move(int64_t{blockIdx.y} * kThreads + threadIdx.x, blockIdx.x);
}

class GenericBlockScaled final : public BlockScaledKernels {
  void arrange(Context& ctx, const Arrangement& work) const override {
    launch(ctx, arrange_tiles, {.blocks_x = work.groups(), .blocks_y = work.row_tiles(), .threads = kThreads}, work);
  }
};

}  // namespace

const BlockScaledKernels& BlockScaledKernels::on_gpu(Tier /*tier*/) {
  static const GenericBlockScaled kKernels;
  return kKernels;
}

}  // namespace halfbyte::kernels
