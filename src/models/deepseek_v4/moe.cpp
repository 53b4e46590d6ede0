// The mixture of experts' weights, and how many of them stay on the device.
#include <algorithm>

#include "core/error.h"
#include "io/tensor_files.h"
#include "models/deepseek_v4/family.h"
#include "models/naming.h"

namespace halfbyte::models::deepseek_v4 {
namespace {

using Parts = std::initializer_list<const char*>;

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
    if (is_unused_by_text(name)) continue;
    const io::TensorEntry& entry = checkpoint.entry(name);
    const bool becomes_f32 = (entry.dtype == DType::bf16 || entry.dtype == DType::f16) &&
                             !checkpoint.has_layer(name.substr(0, name.rfind('.')));
    bytes += becomes_f32 ? 2 * entry.bytes : entry.bytes;
  }
  for (const std::string& name : checkpoint.layers())
    bytes += is_unused_by_text(name) ? 0 : checkpoint.info(name).resident_bytes - checkpoint.info(name).stored_bytes;
  return bytes;
}

std::vector<std::string> stored_names(const nn::Loader& loader, const Config& config, Parts parts) {
  std::vector<std::string> names;
  for (int64_t expert = 0; expert < config.experts; ++expert) {
    for (const char* part : parts) names.push_back(loader.spec(cat("experts.", expert, ".", part)).stored_name());
  }
  return names;
}

nn::ExpertLinear load_experts(const nn::Loader& loader, const Config& config, Parts parts,
                              const std::shared_ptr<nn::ExpertCache>& cache) {
  Context& ctx = loader.context();
  const Shape& shape = loader.spec(cat("experts.0.", *parts.begin())).shape;
  const std::vector<std::string> names = stored_names(loader, config, parts);
  nn::ExpertLinear layer(
      ctx, nn::describe_experts(ctx, loader.checkpoint(), names, std::ssize(parts), shape[0], shape[1]), cache);
  loader.count({layer.bytes(), {layer.recipe()}});
  return layer;
}

Tensor read_hash_table(const nn::Loader& loader, const Config& config) {
  const io::Checkpoint& checkpoint = loader.checkpoint();
  const nn::TensorSpec& spec = loader.spec("gate.tid2eid");
  const std::string& name = spec.stored_name();
  const Tensor stored = checkpoint.tensor(name, spec.shape);
  if (stored.dtype() != DType::i64 && stored.dtype() != DType::i32)
    checkpoint.files().refuse(name, " is ", name_of(stored.dtype()), ", but experts' numbers are i64 or i32");
  std::vector<int32_t> table;
  for (const float expert : stored.floats()) {
    if (expert < 0 || expert >= static_cast<float>(config.experts))
      checkpoint.files().refuse(name, " names the expert ", expert, ", but the model has ", config.experts);
    table.push_back(static_cast<int32_t>(expert));
  }
  return Tensor::from(table, stored.shape());
}

}  // namespace

std::shared_ptr<nn::ExpertCache> make_expert_cache(const nn::Loader& loader, const Config& config,
                                                   const ModelPart& part) {
  const Context& ctx = loader.context();
  const io::Checkpoint& checkpoint = loader.checkpoint();
  std::vector<std::string> routed;
  for (const int64_t index : part.layers) {
    std::ranges::move(stored_names(loader.under(cat("layers.", index, ".ffn.")), config, {"w1", "w3", "w2"}),
                      std::back_inserter(routed));
  }
  const int64_t slot = slot_bytes(checkpoint, routed);
  constexpr int64_t kSlotsOfPart = 48;  // a part runs only a few times
  if (!part.is_whole) return std::make_shared<nn::ExpertCache>(ctx, std::min(kSlotsOfPart, std::ssize(routed)), slot);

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
  const int64_t least = other_bytes + kFewestSlots * slot;
  const std::string need = cat(checkpoint.path(), " needs ", format_bytes(least), " for its weights, even with the ",
                               "routed experts streamed, but ");
  require(fitting >= kFewestSlots * slot, need, name_of(ctx.device()), " has ", format_bytes(available), " in all");
  require(room >= kFewestSlots * slot, need, "the limit is ", format_bytes(limit), ". It fits with --max-memory ",
          ceil_div(least, kMegabyte), "M");
  return std::make_shared<nn::ExpertCache>(ctx, room / slot, slot);
}

nn::Moe load_moe(const nn::Loader& loader, const Config& config, const LayerConfig& layer,
                 const std::shared_ptr<nn::ExpertCache>& cache) {
  LinearWeights gate = loader.read_layer("gate");
  gate.bias = {};  // the selection bias, if any
  Router router{config.experts_per_token, config.routed_scale};
  if (layer.hashed) {
    router.table = loader.place(read_hash_table(loader, config));
  } else {
    router.bias = loader.floats("gate.bias");
  }
  return {.gate = loader.place(nn::Linear(loader.context(), {gate})),
          .router = router,
          .gate_up = load_experts(loader, config, {"w1", "w3"}, cache),
          .down = load_experts(loader, config, {"w2"}, cache),
          .shared_gate_up = loader.linear("shared_experts.gate_up"),
          .shared_down = loader.linear("shared_experts.w2"),
          .swiglu_limit = config.swiglu_limit};
}

}  // namespace halfbyte::models::deepseek_v4
