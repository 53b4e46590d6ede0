#pragma once

#include "core/context.h"

namespace halfbyte::kernels {

struct Grid {
  int64_t blocks_x = 1;
  int64_t blocks_y = 1;
  int64_t blocks_z = 1;
  int threads = 256;
  int shared_bytes = 0;
  int cluster_x = 1;
};

/// CUDA only: what `kernel` was compiled for, such as 80 or 89, which may be less than the GPU's own capability.
int compiled_capability(Context& ctx, const void* kernel);

/// True if `kernel` has clusters and can start early.
inline bool has_hopper_code(Context& ctx, const void* kernel) { return compiled_capability(ctx, kernel) >= 90; }

/// CUDA only: how many of this grid's clusters the GPU holds at once.
int resident_clusters(Context& ctx, const void* kernel, const Grid& grid);

void launch_erased(Context& ctx, const void* kernel, const Grid& grid, const void* args);

/// Queues `kernel` on the context's stream. It must call `await_earlier_kernels`.
template <class Args>
void launch(Context& ctx, void (*kernel)(Args), const Grid& grid, const Args& args) {
  launch_erased(ctx, reinterpret_cast<const void*>(kernel), grid, &args);
}

}  // namespace halfbyte::kernels
