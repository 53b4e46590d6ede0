// What a run will hold on its device, worked out from the checkpoint's headers before anything is loaded.
#pragma once

#include <string>

#include "core/json.h"
#include "nn/weight_store.h"

namespace halfbyte::runtime {

struct MemoryPlan {
  int64_t rows = 0;
  int64_t blocks = 0;
  int64_t resident_blocks = 0;
  int64_t weight_bytes = 0;   ///< resident blocks, and the slots that the others pass through
  int64_t adapter_bytes = 0;  ///< with the blocks' norms
  int64_t work_bytes = 0;     ///< the arena: activations, tables and kernel scratch
  int64_t runtime_bytes = 0;  ///< CUDA's own share of a GPU; on the CPU, all that a GPU run would keep on the host
  int64_t pinned_bytes = 0;   ///< streamed blocks in host memory, which are not part of the total
  int64_t limit_bytes = 0;

  int64_t total_bytes() const { return weight_bytes + adapter_bytes + work_bytes + runtime_bytes; }
  Json to_json() const;
};

/// What a family's run takes beside its blocks.
struct MemoryNeeds {
  int64_t rows = 0;
  int64_t adapter_bytes = 0;
  int64_t work_bytes = 0;
  int64_t host_bytes = 0;
  int64_t held_bytes = 0;  ///< device memory that is taken now, but that the run may count on
};

/// Keeps as many blocks of `store` resident as fit both `max_bytes` (0 for no limit) and the device. Throws, with the
/// size that would do, if the run cannot fit.
MemoryPlan plan_memory(Device device, const nn::WeightStore& store, const MemoryNeeds& needs, int64_t max_bytes);

/// CUDA's own share of a GPU; 0 on the CPU.
int64_t runtime_bytes(Device device);
/// The device's free memory, plus the `held_bytes` and the part of `runtime_bytes` that this run has taken already.
int64_t available_bytes(Device device, int64_t held_bytes);
/// The shortest `--max-memory` that is at least `bytes`.
std::string as_limit(int64_t bytes);

/// Calls `place_blocks` and reserves the arena, so that the run allocates no more.
void apply_plan(Context& ctx, const MemoryPlan& plan, const std::function<void()>& place_blocks);

/// Measures a model's share of its device from the moment it is made.
class MemoryMeter {
 public:
  explicit MemoryMeter(const Context& ctx);

  /// On a GPU, the driver's figure for what has been taken since, plus CUDA's own share. Nothing is given back within
  /// a run, so after one this is its peak. On the CPU, `held_bytes` and what the sampler holds.
  int64_t bytes_in_use(const MemoryPlan& plan, int64_t held_bytes) const;

 private:
  const Context& ctx_;
  int64_t free_at_start_ = 0;
};

}  // namespace halfbyte::runtime
