#include "models/routed_experts.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "io/stored_layer.h"
#include "io/tensor_files.h"
#include "models/naming.h"
#include "nn/stored_fp4.h"

namespace halfbyte::models {
namespace {

/// Kept back for activations and caches: a chunk of DeepSeek-V4-Pro's prompt and a few hundred thousand tokens. On a
/// small device, half of what the other weights leave.
constexpr int64_t kWorkBytes = 8'000'000'000;
/// An expert's gate and up matrices are used together.
constexpr int64_t kFewestSlots = 2;

struct RoutedSizes {
  int64_t bytes = 0;
  int64_t matrices = 0;
  int64_t largest_bytes = 0;
  int64_t bias_bytes = 0;         ///< which never stream
  std::set<std::string> names{};  ///< of their layers and tensors
};

RoutedSizes measure(const io::Checkpoint& checkpoint, const ExpertSpecs& routed) {
  RoutedSizes sizes;
  for (const nn::TensorSpec* spec : routed) {
    const io::StoredLayer layer =
        spec->is_stack() ? nn::stored_layer(checkpoint, *spec) : checkpoint.stored(spec->stored_name());
    sizes.bytes += layer.info.resident_bytes;
    sizes.matrices += layer.matrices();
    sizes.largest_bytes = std::max(sizes.largest_bytes, layer.info.resident_bytes / layer.matrices());
    if (layer.info.has_bias) sizes.bias_bytes += layer.matrices() * (layer.info.rows + 1) * int64_t{sizeof(float)};
    sizes.names.insert(layer.name);
    for (std::string& name : layer.tensors()) sizes.names.insert(std::move(name));
  }
  return sizes;
}

int64_t other_weight_bytes(const io::Checkpoint& checkpoint, const RoutedSizes& routed) {
  const auto counts = [&](const std::string& name) { return !is_unused_by_text(name) && !routed.names.contains(name); };
  int64_t bytes = routed.bias_bytes;
  for (const std::string& name : checkpoint.names()) {
    if (!counts(name)) continue;
    const io::TensorEntry& entry = checkpoint.entry(name);
    const bool becomes_f32 = (entry.dtype == DType::bf16 || entry.dtype == DType::f16) &&
                             !checkpoint.has_layer(name.substr(0, name.rfind('.')));
    bytes += becomes_f32 ? 2 * entry.bytes : entry.bytes;
  }
  for (const std::string& name : checkpoint.layers())
    bytes += counts(name) ? checkpoint.info(name).resident_bytes - checkpoint.info(name).stored_bytes : 0;
  return bytes;
}

nn::ExpertSource quantized(nn::ExpertSource source) {
  if (is_fp4(source.format) || !nn::has_whole_tiles(source.rows, source.cols)) return source;
  source.format = Format::nvfp4;
  source.matrix_bytes = source.rows * (source.cols / 2 + source.cols / kNvfp4Block + 2 * int64_t{sizeof(float)});
  source.read = [read = source.read](Context& ctx, int64_t expert, int64_t part) {
    return nn::quantize_on_device(ctx, read(ctx, expert, part));
  };
  return source;
}

}  // namespace

ExpertSpecs expert_specs(const nn::Loader& loader, int64_t experts, std::initializer_list<const char*> parts) {
  ExpertSpecs specs;
  for (int64_t expert = 0; expert < experts; ++expert) {
    for (const char* part : parts) specs.push_back(&loader.spec(cat("experts.", expert, ".", part)));
  }
  return specs;
}

std::shared_ptr<nn::ExpertCache> plan_expert_cache(const nn::Loader& loader, const ExpertSpecs& routed,
                                                   const ModelPart& part) {
  if (routed.empty()) return nullptr;
  const Context& ctx = loader.context();
  const io::Checkpoint& checkpoint = loader.checkpoint();
  const RoutedSizes sizes = measure(checkpoint, routed);
  const int64_t slot = nn::ExpertSlot::bytes_for(sizes.largest_bytes);
  if (!part.is_whole)
    return std::make_shared<nn::ExpertCache>(ctx, nn::ExpertCache::slots_for_few_runs(ctx, sizes.matrices, slot), slot);

  const int64_t other_bytes = other_weight_bytes(checkpoint, sizes);
  const int64_t available = available_bytes(ctx.device());
  const int64_t spare = available - other_bytes;
  const int64_t fitting = spare - std::min(spare / 2, kWorkBytes);
  const int64_t limit = ctx.options().max_memory_bytes;
  const int64_t room = limit > 0 ? std::min(fitting, limit - other_bytes) : fitting;
  if (sizes.bytes <= room) return nullptr;

  constexpr int64_t kMegabyte = 1'000'000;
  const int64_t least = other_bytes + kFewestSlots * slot;
  const std::string need = cat(checkpoint.path(), " needs ", format_bytes(least), " for its weights, even with the ",
                               "routed experts streamed, but ");
  require(fitting >= kFewestSlots * slot, need, name_of(ctx.device()), " has ", format_bytes(available), " in all");
  require(room >= kFewestSlots * slot, need, "the limit is ", format_bytes(limit), ". It fits with --max-memory ",
          ceil_div(least, kMegabyte), "M");
  return std::make_shared<nn::ExpertCache>(ctx, room / slot, slot);
}

nn::ExpertLinear load_experts(const nn::Loader& loader, const ExpertSpecs& specs, int64_t parts,
                              const std::shared_ptr<nn::ExpertCache>& cache) {
  Context& ctx = loader.context();
  const nn::ExpertSource source = nn::describe_experts(ctx, loader.checkpoint(), specs, parts);
  nn::ExpertLinear layer(ctx, loader.quantizes() ? quantized(source) : source, cache);
  loader.count({layer.bytes(), {layer.recipe()}});
  return layer;
}

}  // namespace halfbyte::models
