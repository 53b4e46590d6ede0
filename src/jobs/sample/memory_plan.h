// What a run will hold on its device, worked out from the checkpoint's headers before anything is loaded.
#pragma once

#include "core/json.h"
#include "models/h3/model.h"

namespace halfbyte::jobs {

namespace h3 = models::h3;

struct Workload {
  /// A backward pass, for a LoRA on every layer of every block.
  struct Training {
    int64_t rank;
    bool keeps_attention;
  };

  int64_t rows = 0;
  int64_t text_rows = 0;
  bool refines_text = false;
  int64_t steps = 1;
  std::optional<Training> training{};
};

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

/// Keeps as many blocks resident as fit both `max_bytes` (0 for no limit) and the device. It follows the context's
/// present options and the model's present adapters. Throws, with the size that would do, if the run cannot fit.
/// `leaving_bytes` are held by another model that will have left by then.
MemoryPlan plan_memory(const h3::Model& model, const Workload& workload, int64_t max_bytes, int64_t leaving_bytes = 0);

/// The device memory of the model's blocks, its adapters and its arena.
int64_t bytes_held(const h3::Model& model);
/// CUDA's own share of a GPU; 0 on the CPU.
int64_t runtime_bytes(Device device);
/// What a run that now holds `held_bytes` may have of its device in all, `runtime_bytes` included.
int64_t available_bytes(Device device, int64_t held_bytes);
/// The shortest `--max-memory` that is at least `bytes`.
std::string as_limit(int64_t bytes);

/// Loads or moves the blocks and reserves the arena, so that the run allocates no more.
void apply_plan(h3::Model& model, const MemoryPlan& plan, const h3::Poll& poll = {});

/// Measures a model's share of its device from the moment it is made.
class MemoryMeter {
 public:
  explicit MemoryMeter(const Context& ctx);

  /// On a GPU, the driver's figure for what has been taken since, plus CUDA's own share. Nothing is given back within
  /// a run, so after one this is its peak. On the CPU, what the weights, the arena and the sampler hold.
  int64_t bytes_in_use(const h3::Model& model, const MemoryPlan& plan) const;

 private:
  int64_t free_at_start_ = 0;
};

}  // namespace halfbyte::jobs
