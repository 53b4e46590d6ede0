#include "models/h3/adapter.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "core/error.h"
#include "io/lora.h"
#include "models/h3/latents.h"

namespace halfbyte::models::h3 {
namespace {

constexpr std::string_view kGridTensor = "silu_t_emb_grid";

/// The module that a name in a LoRA file means.
struct Target {
  const Module* module;
  bool has_diffusers_name;
  int64_t part = 0;  ///< which of diffusers' q, k and v

  int64_t rows() const { return module->rows / (has_diffusers_name ? std::ssize(module->diffusers_names) : 1); }
};

/// Every name of every module that the model has. kohya joins the words with underscores, which the names also
/// contain, so its names are looked up and not parsed.
class Targets {
 public:
  explicit Targets(const Reader& model) {
    for (const auto& [name, module] : model.modules()) {
      if (!model.has(module)) continue;
      add(name, {&module, false});
      for (int64_t part = 0; part < std::ssize(module.diffusers_names); ++part)
        add(module.diffusers_names[part], {&module, true, part});
    }
  }

  const Target* find(std::string_view name) const {
    for (const std::string_view prefix : {"base_model.model.", "model.", "pipe.dit.", "diffusion_model.",
                                          "transformer.", "transformer_ref.", "lora_unet_"}) {
      if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
    }
    const auto found = by_name_.find(name);
    return found == by_name_.end() ? nullptr : &found->second;
  }

 private:
  void add(std::string name, const Target& target) {
    by_name_.emplace(name, target);
    std::replace(name.begin(), name.end(), '.', '_');
    by_name_.emplace(name, target);
  }

  std::map<std::string, Target, std::less<>> by_name_;
};

std::string_view dialect_of(const io::LoraModule& entry, const Target& target) {
  if (entry.name.starts_with("lora_unet_")) return "kohya";
  if (target.has_diffusers_name)
    return entry.name.starts_with("transformer.") || entry.name.starts_with("transformer_ref.") ? "diffusers" : "peft";
  if (entry.has_adapter_name) return "diffsynth";
  return entry.name.find("diffusion_model.") != std::string::npos ? "comfy" : "bare";
}

void refuse_unbound(const io::LoraFile& file, const Targets& targets, const Reader& model) {
  std::vector<std::string> unbound = file.unknown_keys;
  for (const io::LoraModule& entry : file.modules) {
    if (targets.find(entry.name) == nullptr) unbound.insert(unbound.end(), entry.keys.begin(), entry.keys.end());
  }
  if (unbound.empty()) return;
  constexpr size_t kNamed = 6;
  std::string names;
  for (size_t i = 0; i < std::min(unbound.size(), kNamed); ++i) names += cat(i == 0 ? "" : ", ", unbound[i]);
  fail(file.path, ": ", unbound.size(), " of ", file.tensors, " tensors bind to nothing in ", model.checkpoint().path(),
       " (", model.config().blocks, " blocks", model.config().is_pruned() ? ", pruned" : "", "): ", names,
       unbound.size() > kNamed ? ", ..." : "");
}

Tensor read_grid(const std::string& path) {
  if (path.empty()) return {};
  const io::SafetensorsFile file(path);
  const io::TensorEntry* entry = file.find(kGridTensor);
  require(entry != nullptr, path, " has no tensor named ", kGridTensor);
  const bool is_float = entry->dtype == DType::f32 || entry->dtype == DType::bf16 || entry->dtype == DType::f16;
  require(is_float && entry->shape.size() == 2 && entry->shape[0] >= 2 && entry->shape[1] > 0, path, ": ", kGridTensor,
          " is ", entry->type, " ", entry->shape, ", but must be a floating-point matrix of two rows or more");
  Tensor grid = file.tensor(kGridTensor).to(DType::f32).clone();
  require(is_finite(grid), path, ": ", kGridTensor, " holds NaN or infinity");
  return grid;
}

/// Binds the tensors under one name.
struct Binding {
  const std::string& path;
  const io::LoraModule& entry;
  const Target& target;
  const Config& config;
  QkvOrder qkv_order;

  void add_pair(nn::LowRank pair, std::string_view what, const Tensor& grid, Updates& updates) const {
    const Module& module = *target.module;
    const int64_t inputs = pair.down.cols();
    const bool is_other_adaln = module.kind == Module::Kind::adaln && inputs != module.cols;
    require(pair.up.rows() == target.rows() && (inputs == module.cols || is_other_adaln), path, ": ", entry.name,
            " has ", what, " for a weight of ", Shape{pair.up.rows(), inputs}, ", but the model's is ",
            Shape{target.rows(), module.cols});
    pair.up = reorder_rows(pair.up, reordering(module, config, target.has_diffusers_name, qkv_order));
    pair.first_row = target.part * target.rows();
    if (!is_other_adaln) {
      updates.pairs.push_back(pair);
      return;
    }
    require(config.is_pruned(), path, ": ", entry.name, " reads ", inputs,
            " time coordinates, but this full model has ", module.cols,
            ". It was probably made for a pruned file, and suits only that one");
    require(static_cast<bool>(grid), path, ": ", entry.name, " reads the full model's ", inputs,
            " time features, but this model is pruned to ", module.cols, ". Pass the file that holds ", kGridTensor,
            " with --time-grid");
    require(grid.cols() == inputs, path, ": ", entry.name, " reads ", inputs, " time features, but the time grid has ",
            grid.cols());
    updates.grid_pairs.push_back({pair, grid});
  }

  void add_offset(const Tensor& values, std::string_view suffix, Updates& updates) const {
    require(values.shape() == Shape{target.rows()}, path, ": ", entry.name, suffix, " is ", values.shape(), ", but ",
            Shape{target.rows()}, " is needed");
    updates.offsets.push_back({values.to(DType::f32)});
  }

  void bind(const Tensor& grid, Updates& updates) const {
    require(!entry.diff_b || target.module->has_bias(), path, ": ", entry.name, ".diff_b binds to nothing, as ",
            target.module->name, " has no bias");
    if (target.module->kind == Module::Kind::gain) {
      require(!entry.down, path, ": ", entry.name, " has A and B, but ", target.module->name, " is a norm");
      add_offset(entry.diff, ".diff", updates);
      return;
    }
    if (entry.down) add_pair({entry.down, entry.up, static_cast<float>(entry.scale)}, "A and B", grid, updates);
    if (entry.diff) {
      require(entry.diff.rank() == 2, path, ": ", entry.name, ".diff is ", entry.diff.shape(), ", not a matrix");
      add_pair(nn::as_low_rank(entry.diff), "a .diff", grid, updates);
    }
    if (entry.diff_b) add_offset(entry.diff_b, ".diff_b", updates);
  }
};

Json groups_of(const io::LoraFile& file) {
  std::map<std::tuple<int64_t, double, std::string>, int64_t> counts;
  for (const io::LoraModule& entry : file.modules) {
    if (entry.down) ++counts[{entry.down.rows(), entry.scale, entry.scale_source}];
  }
  Json::Array groups;
  for (const auto& [key, count] : counts) {
    const auto& [rank, scale, source] = key;
    groups.emplace_back(Json::Object{{"modules", count}, {"rank", rank}, {"scale", scale}, {"scale_source", source}});
  }
  return groups;
}

}  // namespace

Adapter::Adapter(const std::string& path, const Reader& model, const AdapterOptions& options) {
  const io::LoraFile file = io::read_lora(path, options.alpha);
  const Targets targets(model);
  refuse_unbound(file, targets, model);
  const Tensor grid = read_grid(options.time_grid);

  std::map<std::pair<const Module*, int64_t>, const io::LoraModule*> pair_owners;
  std::string_view dialect;
  Json fused_order;
  int64_t bound = 0;
  for (const io::LoraModule& entry : file.modules) {
    const Target& target = *targets.find(entry.name);
    if (entry.down) {
      const auto [owner, is_first] = pair_owners.emplace(std::pair(target.module, target.part), &entry);
      require(is_first, file.path, ": ", owner->second->name, " and ", entry.name, " both adapt ", target.module->name);
    }
    // Only DiffSynth leaves PEFT's ".default" on the original names, and it trains on the interleaved shards.
    const QkvOrder order =
        options.qkv_order.value_or(entry.has_adapter_name ? QkvOrder::interleaved : QkvOrder::banded);
    Binding{file.path, entry, target, model.config(), order}.bind(grid, updates_[target.module->name]);
    if (target.module->kind == Module::Kind::qkv && !target.has_diffusers_name) fused_order = name_of(order);
    if (entry.down || dialect.empty()) dialect = dialect_of(entry, target);
    bytes_ += entry.down.bytes() + entry.up.bytes() + entry.diff.bytes();
    bound += std::ssize(entry.keys);
  }
  receipt_ = Json::Object{{"file", file.path},      {"dialect", dialect},       {"tensors_found", file.tensors},
                          {"tensors_bound", bound}, {"qkv_order", fused_order}, {"groups", groups_of(file)}};
}

void Adapter::add_to(Updates& updates, std::string_view module, float strength) const {
  const auto found = updates_.find(module);
  if (found == updates_.end() || strength == 0) return;
  for (const nn::LowRank& pair : found->second.pairs) updates.pairs.emplace_back(pair).scale *= strength;
  for (const GridPair& pair : found->second.grid_pairs) updates.grid_pairs.emplace_back(pair).pair.scale *= strength;
  for (const Offset& offset : found->second.offsets) updates.offsets.emplace_back(offset).scale *= strength;
}

}  // namespace halfbyte::models::h3
