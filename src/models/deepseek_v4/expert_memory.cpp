#include "models/deepseek_v4/expert_memory.h"

#include <algorithm>

#include "core/error.h"
#include "models/deepseek_v4/reader.h"

namespace halfbyte::models::deepseek_v4 {
namespace {

/// Kept back for activations and caches: a chunk of Pro's prompt and a few hundred thousand tokens. On a small device,
/// half of what the other weights leave.
constexpr int64_t kWorkBytes = 8'000'000'000;
/// An expert's gate and up matrices are used together.
constexpr int64_t kFewestSlots = 2;

int64_t slot_bytes(const io::Checkpoint& checkpoint, const std::vector<std::string>& routed) {
  int64_t largest = 0;
  for (const std::string& name : routed) largest = std::max(largest, checkpoint.info(name).resident_bytes);
  return nn::ExpertCache::slot_bytes_for(largest);
}

int64_t all_weight_bytes(const io::Checkpoint& checkpoint) {
  int64_t bytes = 0;
  for (const std::string& name : checkpoint.names()) {
    if (is_draft(name)) continue;
    const io::TensorEntry& entry = checkpoint.entry(name);
    const bool becomes_f32 = (entry.dtype == DType::bf16 || entry.dtype == DType::f16) &&
                             !checkpoint.has_layer(name.substr(0, name.rfind('.')));
    bytes += becomes_f32 ? 2 * entry.bytes : entry.bytes;
  }
  for (const std::string& name : checkpoint.layers())
    bytes += is_draft(name) ? 0 : checkpoint.info(name).resident_bytes - checkpoint.info(name).stored_bytes;
  return bytes;
}

}  // namespace

std::shared_ptr<nn::ExpertCache> plan_expert_cache(const Context& ctx, const io::Checkpoint& checkpoint,
                                                   const std::vector<std::string>& routed) {
  int64_t routed_bytes = 0;
  for (const std::string& name : routed) routed_bytes += checkpoint.info(name).resident_bytes;
  const int64_t other_bytes = all_weight_bytes(checkpoint) - routed_bytes;
  const int64_t available = available_bytes(ctx.device());
  const int64_t spare = available - other_bytes;
  const int64_t fitting = spare - std::min(spare / 2, kWorkBytes);
  const int64_t limit = ctx.options().max_memory_bytes;
  const int64_t room = limit > 0 ? std::min(fitting, limit - other_bytes) : fitting;
  if (routed_bytes <= room) return nullptr;

  constexpr int64_t kMegabyte = 1'000'000;
  const int64_t slot = slot_bytes(checkpoint, routed);
  const int64_t least = other_bytes + kFewestSlots * slot;
  const std::string need = cat(checkpoint.path(), " needs ", format_bytes(least), " for its weights, even with the ",
                               "routed experts streamed, but ");
  require(fitting >= kFewestSlots * slot, need, name_of(ctx.device()), " has ", format_bytes(available), " in all");
  require(room >= kFewestSlots * slot, need, "the limit is ", format_bytes(limit), ". It fits with --max-memory ",
          ceil_div(least, kMegabyte), "M");
  return std::make_shared<nn::ExpertCache>(ctx, room / slot, slot);
}

std::shared_ptr<nn::ExpertCache> small_expert_cache(const Context& ctx, const io::Checkpoint& checkpoint,
                                                    const std::vector<std::string>& routed) {
  constexpr int64_t kSlots = 48;
  return std::make_shared<nn::ExpertCache>(ctx, std::min(kSlots, std::ssize(routed)), slot_bytes(checkpoint, routed));
}

}  // namespace halfbyte::models::deepseek_v4
