// One block for each tile of each matrix. Neighbouring threads take neighbouring rows, so their writes are contiguous.
#include "kernels/block_scaled.h"
#include "kernels/gpu/generic/generic.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/platform.cuh"
#include "kernels/repack.h"

namespace halfbyte::kernels {
namespace {

constexpr int kTeams = 16;
constexpr int kThreads = kTeams * kTileRows;

__global__ void __launch_bounds__(kThreads) repack_tiles(const Repacking batch) {
  __shared__ uint32_t largest_of[kTeams][kTileRows];
  await_earlier_kernels();
  const Repacking work = batch.of(blockIdx.y);
  const int team = threadIdx.x / kTileRows;
  const int place = threadIdx.x % kTileRows;
  const int64_t row = int64_t{blockIdx.x} * kTileRows + place;
  uint32_t largest = 0;
  for (int64_t col = team * kTileCols; col < work.layout.cols; col += kTeams * kTileCols)
    largest = max(largest, work.move(row, col));
  largest_of[team][place] = largest;
  __syncthreads();
  if (team != 0) return;
  for (int other = 1; other < kTeams; ++other) largest = max(largest, largest_of[other][place]);
  work.finish(row, largest);
}

/// One block for each tile of swizzled scales. A thread takes 64 columns of one row, a whole 32-byte sector.
__global__ void __launch_bounds__(io::kSwizzleRows) arrange_tiles(const Arrangement work) {
  await_earlier_kernels();
  work.move(int64_t{blockIdx.y} * io::kSwizzleRows + threadIdx.x, blockIdx.x);
}

}  // namespace

void Generic::repack(Context& ctx, const Repacking& work) const {
  launch(ctx, repack_tiles, {.blocks_x = work.layout.rows / kTileRows, .blocks_y = work.count, .threads = kThreads},
         work);
}

void Generic::arrange(Context& ctx, const Arrangement& work) const {
  launch(ctx, arrange_tiles, {.blocks_x = work.groups(), .blocks_y = work.row_tiles(), .threads = io::kSwizzleRows},
         work);
}

}  // namespace halfbyte::kernels
