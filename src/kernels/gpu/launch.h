#pragma once

#include <cuda_runtime_api.h>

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

/// True if `kernel` was compiled for sm_90 or later, and so has clusters and can start early.
bool has_hopper_code(Context& ctx, const void* kernel);

/// How many of this grid's clusters the card holds at once.
int resident_clusters(Context& ctx, const void* kernel, const Grid& grid);

void launch_erased(Context& ctx, const void* kernel, const Grid& grid, const void* args);

/// Queues `kernel` on the context's stream. It must call `await_earlier_kernels`.
template <class Args>
void launch(Context& ctx, void (*kernel)(Args), const Grid& grid, const Args& args) {
  launch_erased(ctx, reinterpret_cast<const void*>(kernel), grid, &args);
}

}  // namespace halfbyte::kernels
