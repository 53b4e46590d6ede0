#include "runtime/diffusion/memory_plan.h"

#include <algorithm>

#include "core/arena.h"
#include "core/error.h"
#include "core/scalar.h"

namespace halfbyte::runtime {
namespace {

/// A context, the kernels' code and cuBLAS, on an H100.
constexpr int64_t kCudaBytes = 600'000'000;

}  // namespace

int64_t runtime_bytes(Device device) { return device.is_gpu() ? kCudaBytes : 0; }

int64_t available_bytes(Device device, int64_t held_bytes) {
  // CUDA has taken about half of its share by now, and takes the rest as kernels are first used.
  return halfbyte::available_bytes(device) + (device.is_gpu() ? held_bytes + kCudaBytes / 2 : 0);
}

std::string as_limit(int64_t bytes) {
  if (bytes < 1'000'000'000) return cat(ceil_div(bytes, 1'000'000), "M");
  return cat(static_cast<double>(ceil_div(bytes, 100'000'000)) / 10, "G");
}

Json MemoryPlan::to_json() const {
  return Json::Object{{"rows", rows},
                      {"blocks", blocks},
                      {"resident_blocks", resident_blocks},
                      {"weight_bytes", weight_bytes},
                      {"adapter_bytes", adapter_bytes},
                      {"work_bytes", work_bytes},
                      {"runtime_bytes", runtime_bytes},
                      {"total_bytes", total_bytes()},
                      {"limit_bytes", limit_bytes},
                      {"pinned_bytes", pinned_bytes}};
}

MemoryPlan plan_memory(Device device, const nn::WeightStore& store, const MemoryNeeds& needs, int64_t max_bytes) {
  const int64_t available = available_bytes(device, needs.held_bytes);
  MemoryPlan plan{.rows = needs.rows,
                  .blocks = store.size(),
                  .adapter_bytes = needs.adapter_bytes,
                  .work_bytes = needs.work_bytes,
                  .runtime_bytes = device.is_gpu() ? kCudaBytes : needs.host_bytes,
                  .limit_bytes = max_bytes > 0 ? std::min(max_bytes, available) : available};
  int64_t least = INT64_MAX;
  for (plan.resident_blocks = plan.blocks; plan.resident_blocks >= 0; --plan.resident_blocks) {
    plan.weight_bytes = store.bytes_needed(plan.resident_blocks);
    plan.pinned_bytes = device.is_gpu() ? store.streamed_bytes(plan.resident_blocks) : 0;
    if (plan.total_bytes() <= plan.limit_bytes) return plan;
    least = std::min(least, plan.total_bytes());
  }
  const std::string need =
      cat(needs.rows, " rows need ", format_bytes(least), " on ", name_of(device), " even with the blocks streamed (",
          format_bytes(plan.work_bytes), " for activations), ");
  if (least > available) fail(need, "but it has ", format_bytes(available), ". Ask for a smaller or shorter clip");
  fail(need, "but the limit is ", format_bytes(max_bytes), ". It fits with --max-memory ", as_limit(least));
}

void apply_plan(Context& ctx, const MemoryPlan& plan, const std::function<void()>& place_blocks) {
  if (ctx.device().is_gpu()) gpu::select(ctx.device().gpu_index);
  ctx.synchronize();
  const auto fit_arena = [&] {
    if (ctx.arena().reserved_bytes() != plan.work_bytes) ctx.arena().trim();
  };
  fit_arena();
  place_blocks();
  fit_arena();
  ctx.arena().reserve(plan.work_bytes);
}

MemoryMeter::MemoryMeter(const Context& ctx)
    : ctx_(ctx), free_at_start_(ctx.device().is_gpu() ? gpu::free_bytes(ctx.device().gpu_index) : 0) {}

int64_t MemoryMeter::bytes_in_use(const MemoryPlan& plan, int64_t held_bytes) const {
  if (!ctx_.device().is_gpu()) return held_bytes + plan.runtime_bytes;
  // What was taken before the start is CUDA's, unless it is too much for that and so includes other programs'.
  const int64_t at_start = std::min(ctx_.gpu().memory_bytes - free_at_start_, kCudaBytes);
  return at_start + std::max(free_at_start_ - gpu::free_bytes(ctx_.device().gpu_index), int64_t{0});
}

}  // namespace halfbyte::runtime
