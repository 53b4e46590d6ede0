#include "kernels/gpu/launch.h"

#include <algorithm>
#include <array>
#include <map>
#include <unordered_map>
#include <utility>

#include "core/gpu_api.h"
#include "kernels/backend.h"
#include "kernels/borrowed_stream.h"
#include "kernels/gpu/sm80/overlap.h"

namespace halfbyte::kernels {
namespace {

// All that a block gets on sm_86, sm_89 and sm_120. Holding every GPU to it lets an H100 find a kernel that would not
// fit.
constexpr int kPortableSharedBytes = 99 * 1024;

struct KernelFacts {
  int capability = 0;
  int shared_limit_bytes = 0;
  int static_shared_bytes = 0;
  bool shares_multiprocessors = false;
  std::map<std::array<int, 3>, int> resident_clusters{};  ///< by threads, shared bytes and cluster size
};

struct KnownKernels {
  std::unordered_map<const void*, KernelFacts> facts;
};

struct NextLaunch {
  bool must_start_late = false;
};

KernelFacts& facts_of(Context& ctx, const void* kernel) {
  gpu::select(ctx.device().gpu_index);
  auto& known = ctx.backend_state<KnownKernels>().facts;
  if (const auto found = known.find(kernel); found != known.end()) return found->second;
  cudaFuncAttributes attributes{};
  gpu::check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  // The GPU's age does not tell: a new GPU may be running PTX that was compiled for sm_80.
  return known[kernel] = {attributes.ptxVersion, attributes.maxDynamicSharedSizeBytes,
                          static_cast<int>(attributes.sharedSizeBytes)};
}

/// Calls `use` with CUDA's description of the launch.
template <class Use>
void configure(Context& ctx, const void* kernel, const Grid& grid, const Use& use) {
  constexpr int64_t kMostBlocksYZ = 65535;
  require(grid.blocks_x <= INT32_MAX && grid.blocks_y <= kMostBlocksYZ && grid.blocks_z <= kMostBlocksYZ,
          "the operands are too large for one GPU launch: ", Shape{grid.blocks_x, grid.blocks_y, grid.blocks_z},
          " blocks");
  KernelFacts& facts = facts_of(ctx, kernel);
  HB_ASSERT(facts.static_shared_bytes + grid.shared_bytes <= kPortableSharedBytes ||
            tier_of(ctx.options().kernels, ctx.gpu()) == Tier::sm90);
  if (grid.shared_bytes > facts.shared_limit_bytes) {
    // The limit is the whole process's: asking for just enough could lower it under another context.
    int most = 0;
    gpu::check(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, ctx.device().gpu_index),
               "reading the GPU's properties");
    most = std::max(most - facts.static_shared_bytes, grid.shared_bytes);
    gpu::check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most),
               "reserving shared memory");
    facts.shared_limit_bytes = most;
  }
  HB_ASSERT(grid.cluster_x == 1 || facts.capability >= 90);
  std::array<cudaLaunchAttribute, 2> attributes{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster_x), 1, 1};

  cudaLaunchConfig_t config{};
  config.gridDim = dim3(grid.blocks_x, grid.blocks_y, grid.blocks_z);
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = gpu::native(ctx.stream());
  config.attrs = attributes.data();
  config.numAttrs = facts.capability < 90 ? 0 : grid.cluster_x > 1 ? 2 : 1;
  use(config);
}

}  // namespace

int compiled_capability(Context& ctx, const void* kernel) { return facts_of(ctx, kernel).capability; }

int resident_clusters(Context& ctx, const void* kernel, const Grid& grid) {
  int& count = facts_of(ctx, kernel).resident_clusters[{grid.threads, grid.shared_bytes, grid.cluster_x}];
  if (count > 0) return count;
  configure(ctx, kernel, grid, [&](cudaLaunchConfig_t config) {
    ++config.attrs;
    config.numAttrs = 1;
    gpu::check(cudaOccupancyMaxActiveClusters(&count, kernel, &config), "sizing a launch");
  });
  return count;
}

void share_multiprocessors(Context& ctx, const void* kernel) {
  // 132 KB. Copies in flight take room in L1, so on an H100 both 196 and 228 KB were slower.
  constexpr int kSharedPercent = 57;
  if (ctx.gpu().capability != 90 || std::exchange(facts_of(ctx, kernel).shares_multiprocessors, true)) return;
  gpu::check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, kSharedPercent),
             "dividing shared memory");
}

void launch_erased(Context& ctx, const void* kernel, const Grid& grid, const void* args) {
  configure(ctx, kernel, grid, [&](const cudaLaunchConfig_t& config) {
    if (std::exchange(ctx.backend_state<NextLaunch>().must_start_late, false))
      config.attrs[0].val.programmaticStreamSerializationAllowed = 0;
    void* pointer = const_cast<void*>(args);
    gpu::check(cudaLaunchKernelExC(&config, kernel, &pointer), "launching a kernel");
  });
}

gpu::Stream borrow_stream(uintptr_t handle) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the other library gives its handle as a number
  return {handle == 0 ? cudaStreamLegacy : reinterpret_cast<cudaStream_t>(handle), [](void* /*stream*/) {}};
}

bool is_recording(const gpu::Stream& stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  gpu::check(cudaStreamIsCapturing(gpu::native(stream), &status), "asking about a stream");
  return status != cudaStreamCaptureStatusNone;
}

BorrowedCall::BorrowedCall(Context& ctx) {
  if (!ctx.device().is_gpu()) return;
  ctx.backend_state<NextLaunch>().must_start_late = true;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  gpu::check(cudaThreadExchangeStreamCaptureMode(&mode), "joining a stream");
  capture_mode_ = mode;
}

BorrowedCall::~BorrowedCall() {
  if (capture_mode_ < 0) return;
  auto mode = static_cast<cudaStreamCaptureMode>(capture_mode_);
  cudaThreadExchangeStreamCaptureMode(&mode);
}

}  // namespace halfbyte::kernels
