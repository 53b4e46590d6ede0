// The memory that H3's runs need, for `runtime/diffusion/memory_plan.h`.
#pragma once

#include "models/h3/model.h"
#include "runtime/diffusion/memory_plan.h"

namespace halfbyte::jobs {

namespace h3 = models::h3;
using runtime::MemoryPlan;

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
  AttentionMode attention = AttentionMode::exact;
  int64_t sparse_blocks = 0;  ///< of 64 rows, in block-sparse attention; 0 if all attention is dense
  bool has_step_cache = false;
  bool takes_parts = true;  ///< see `Parts`; a trace does not
};

/// Follows the context's present options and the model's present adapters. `leaving_bytes` are held by another model
/// that will have left by then.
MemoryPlan plan_memory(const h3::Model& model, const Workload& workload, int64_t max_bytes, int64_t leaving_bytes = 0);

/// `MemoryPlan::work_bytes`, whether or not it fits.
int64_t work_bytes(const h3::Model& model, const Workload& workload);

/// The device memory of the model's blocks, its adapters and its arena.
int64_t bytes_held(const h3::Model& model);

void apply_plan(h3::Model& model, const MemoryPlan& plan, const models::Poll& poll = {});

}  // namespace halfbyte::jobs
