#include "models/merged_modules.h"

#include <algorithm>
#include <array>
#include <optional>

#include "core/error.h"
#include "io/tensor_files.h"
#include "models/naming.h"

namespace halfbyte::models {
namespace {

struct MergedModule {
  std::string_view name;
  std::array<std::string_view, 3> parts;  ///< the stored layers' last names in output order; unused ones are empty
  bool splits_inputs = false;             ///< among tensor-parallel ranks; otherwise the outputs are split
};

constexpr auto kModules = std::to_array<MergedModule>({
    {"qkv_proj", {"q_proj", "k_proj", "v_proj"}},
    {"o_proj", {"o_proj"}, true},
    {"in_proj_qkvz", {"in_proj_qkv", "in_proj_z"}},
    {"out_proj", {"out_proj"}, true},
    {"gate_up_proj", {"gate_proj", "up_proj"}},
    {"down_proj", {"down_proj"}, true},
});

std::string_view last_name(std::string_view layer) { return layer.substr(layer.rfind('.') + 1); }
/// With its dot.
std::string_view parent_of(std::string_view layer) { return layer.substr(0, layer.rfind('.') + 1); }

/// The module that a stored layer is a part of, or null.
const MergedModule* merged_module_of(std::string_view layer) {
  const auto* found = std::ranges::find_if(kModules, [name = last_name(layer)](const MergedModule& module) {
    return !name.empty() && std::ranges::count(module.parts, name) > 0;
  });
  return found == kModules.end() ? nullptr : found;
}

/// "model.layers.3.down_proj" for "model.layers.3.mlp.down_proj".
std::string without_parent(std::string_view layer) {
  const std::string_view parent = layer.substr(0, layer.rfind('.'));
  return block_of(parent_of(parent)) ? cat(parent_of(parent), last_name(layer)) : std::string(layer);
}

/// The stored layers that end in `name`, in the order of their blocks. Draft heads and vision towers come last.
std::vector<std::string> layers_named(const io::Checkpoint& checkpoint, const std::string& name) {
  if (checkpoint.has_layer(name)) return {name};
  // Runtimes rearrange what comes before the blocks, as in "language_model.model.layers.0".
  const size_t blocks = name.find(".layers.");
  const std::string end = blocks == std::string::npos ? "." + name : name.substr(blocks);
  std::vector<std::string> found = checkpoint.layers();
  std::erase_if(found, [&](const std::string& layer) {
    return !cat(".", layer).ends_with(end) && !cat(".", without_parent(layer)).ends_with(end);
  });
  std::ranges::stable_sort(found, {}, [](const std::string& layer) {
    return std::pair(role_by_name(layer) == nn::TensorRole::dense, block_of(layer));
  });
  return found;
}

/// Every module that `name` can mean.
std::vector<ModuleLayers> candidates(const io::Checkpoint& checkpoint, const std::string& name) {
  std::vector<ModuleLayers> found;
  for (const std::string& layer : layers_named(checkpoint, name)) found.push_back({layer, {layer}});
  const auto* merged = std::ranges::find(kModules, last_name(name), &MergedModule::name);
  if (!found.empty() || merged == kModules.end()) return found;
  for (const std::string& first : layers_named(checkpoint, cat(parent_of(name), merged->parts[0]))) {
    ModuleLayers& module = found.emplace_back(ModuleLayers{cat(parent_of(first), merged->name), {}});
    for (const std::string_view part : merged->parts) {
      if (!part.empty()) module.layers.push_back(cat(parent_of(first), part));
    }
  }
  return found;
}

/// The module that `name` means in `block`, or else in the first that has one.
std::optional<ModuleLayers> pick(const std::vector<ModuleLayers>& found, std::optional<int64_t> block) {
  const auto chosen = std::ranges::find_if(
      found, [&](const ModuleLayers& module) { return !block || block_of(module.layers[0]) == block; });
  return chosen == found.end() ? std::nullopt : std::optional(*chosen);
}

bool reads_same_input(const io::Checkpoint& checkpoint, const ModuleLayers& module, const ModuleLayers& next) {
  const std::string& first = module.layers[0];
  const std::string& layer = next.layers[0];
  return next.layers.size() == 1 && parent_of(first) == parent_of(layer) &&
         merged_module_of(first) == merged_module_of(layer) &&
         checkpoint.info(first).cols == checkpoint.info(layer).cols && std::ranges::count(module.layers, layer) == 0;
}

void append(const io::Checkpoint& checkpoint, const ModuleLayers& next, std::vector<ModuleLayers>& modules) {
  if (modules.empty() || !reads_same_input(checkpoint, modules.back(), next)) {
    modules.push_back(next);
    return;
  }
  modules.back().name += cat("+", last_name(next.name));
  modules.back().layers.push_back(next.layers[0]);
}

LinearWeights share_outputs(const Json& config, std::string_view name, const LinearWeights& whole, Rank rank,
                            ThreadPool& threads) {
  const int64_t key_heads = config["num_key_value_heads"].integer_or(0);
  if ((name == "k_proj" || name == "v_proj") && key_heads > 0 && rank.count % key_heads == 0)
    rank = {rank.index / (rank.count / key_heads), key_heads};
  if (name != "in_proj_qkv" || rank.count == 1) return split_outputs(whole, rank, threads);
  const auto extent = [&](const char* key) {
    return std::clamp<int64_t>(config.at(key).integer(), 0, whole.matrix.rows);
  };
  const int64_t keys = extent("linear_num_key_heads") * extent("linear_key_head_dim");
  return split_outputs(whole, rank, threads, {keys, keys, whole.matrix.rows - 2 * keys});
}

}  // namespace

bool ModuleLayers::splits_inputs() const {
  const MergedModule* module = merged_module_of(layers.at(0));
  return module != nullptr && module->splits_inputs;
}

std::vector<ModuleLayers> find_modules(const io::Checkpoint& checkpoint, const std::vector<std::string>& names,
                                       const std::vector<int64_t>& blocks) {
  std::vector<std::optional<int64_t>> places(blocks.begin(), blocks.end());
  if (places.empty()) places.emplace_back();
  std::vector<std::vector<ModuleLayers>> found;
  for (const std::string& name : names) {
    found.push_back(candidates(checkpoint, name));
    const auto has_it = [&](std::optional<int64_t> block) { return pick(found.back(), block).has_value(); };
    require(std::ranges::any_of(places, has_it), checkpoint.path(), " holds no module named '", name, "'",
            blocks.empty() ? "" : " in those layers",
            ". Give a stored layer's name, which `halfbyte inspect` lists, or qkv_proj, in_proj_qkvz or gate_up_proj; "
            "if the name is right, its shard is missing");
  }
  std::vector<ModuleLayers> modules;
  for (const std::optional<int64_t> block : places) {
    for (const std::vector<ModuleLayers>& meanings : found) {
      if (const std::optional<ModuleLayers> module = pick(meanings, block)) append(checkpoint, *module, modules);
    }
  }
  return modules;
}

LinearWeights read_share(const io::Checkpoint& checkpoint, const std::string& layer, Rank rank, ThreadPool& threads) {
  const LinearWeights whole = checkpoint.linear(layer, threads);
  const Json& text = checkpoint.config()["text_config"];
  try {
    if (ModuleLayers{layer, {layer}}.splits_inputs()) return split_inputs(whole, rank, threads);
    return share_outputs(text.is_null() ? checkpoint.config() : text, last_name(layer), whole, rank, threads);
  } catch (const Error& error) {
    checkpoint.files().refuse(layer + ".weight", " cannot be split: ", error.what());
  }
}

}  // namespace halfbyte::models
