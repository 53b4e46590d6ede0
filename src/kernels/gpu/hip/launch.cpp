#include "kernels/gpu/launch.h"

#include "core/gpu_api.h"

namespace halfbyte::kernels {

void launch_erased(Context& ctx, const void* kernel, const Grid& grid, const void* args) {
  constexpr int64_t kMostBlocksYZ = 65535;
  // A dispatch counts threads, not blocks, in 32 bits.
  require(
      grid.blocks_x * grid.threads <= UINT32_MAX && grid.blocks_y <= kMostBlocksYZ && grid.blocks_z <= kMostBlocksYZ,
      "the operands are too large for one GPU launch: ", Shape{grid.blocks_x, grid.blocks_y, grid.blocks_z}, " blocks");
  HB_ASSERT(grid.cluster_x == 1);
  gpu::select(ctx.device().gpu_index);
  void* pointer = const_cast<void*>(args);
  gpu::check(hipLaunchKernel(kernel, dim3(grid.blocks_x, grid.blocks_y, grid.blocks_z), dim3(grid.threads), &pointer,
                             grid.shared_bytes, gpu::native(ctx.stream())),
             "launching a kernel");
}

}  // namespace halfbyte::kernels
