#include "models/h3/adapter.h"

#include <algorithm>
#include <array>
#include <deque>
#include <tuple>
#include <utility>

#include "core/error.h"
#include "io/lora.h"
#include "models/h3/latents.h"
#include "models/h3/time_grid.h"

namespace halfbyte::models::h3 {
namespace {

constexpr std::array kOutputLayers{"final_layer.video_out", "final_layer.audio_out"};

bool is_gate(const Module& module) { return module.name.ends_with(kGate); }

bool is_output(const Module& module) { return std::ranges::find(kOutputLayers, module.name) != kOutputLayers.end(); }

/// ComfyUI keeps the biases of a bank as a module of their own.
bool is_widened_bias(const io::LoraModule& entry) { return !entry.reshape.empty() && entry.name.ends_with(".bias"); }

std::string underscored(std::string name) {
  std::ranges::replace(name, '.', '_');
  return name;
}

/// The module that a name in a LoRA file means.
struct Target {
  const Module* module;
  bool has_diffusers_name;
  int64_t part = 0;  ///< which of diffusers' q, k and v

  int64_t rows() const { return module->rows / (has_diffusers_name ? std::ssize(module->diffusers_names) : 1); }
};

/// Every name of every module that the model has, and of the gates that an adapter may add. kohya joins the words with
/// underscores, which the names also contain, and converters put dots back in the wrong places. So names are
/// looked up with underscores alone.
class Targets {
 public:
  explicit Targets(const Reader& model) {
    for (const auto& [name, module] : model.modules()) {
      if (model.has(module)) add(module);
    }
    const Config& config = model.config();
    for (int64_t index = 0; index < config.blocks; ++index) {
      const std::string name = cat(block_prefix(index), kGate);
      if (by_name_.contains(underscored(name))) continue;
      add(absent_gates_.emplace_back(
          Module{name, {"transformer_" + name}, Module::Kind::projection, config.inner(), config.hidden}));
    }
  }

  bool lacks_gates() const { return !absent_gates_.empty(); }

  const Target* find(const io::LoraModule& entry) const {
    return find(underscored(is_widened_bias(entry) ? entry.name.substr(0, entry.name.rfind('.')) : entry.name));
  }

 private:
  /// Tools put their prefixes in any order, and some twice.
  const Target* find(std::string_view name) const {
    if (const auto found = by_name_.find(name); found != by_name_.end()) return &found->second;
    for (const std::string_view prefix : {"base_model_", "model_", "pipe_", "dit_", "pdd_", "diffusion_model_",
                                          "transformer_ref_", "transformer_", "lora_", "unet_", "lycoris_"}) {
      if (name.starts_with(prefix)) return find(name.substr(prefix.size()));
    }
    return nullptr;
  }

  void add(const Module& module) {
    add(module.name, {&module, false});
    for (int64_t part = 0; part < std::ssize(module.diffusers_names); ++part)
      add(module.diffusers_names[part], {&module, true, part});
  }

  void add(const std::string& name, const Target& target) { by_name_.emplace(underscored(name), target); }

  std::map<std::string, Target, std::less<>> by_name_;
  std::deque<Module> absent_gates_;
};

std::string_view dialect_of(const io::LoraModule& entry, const Target& target) {
  if (entry.name.starts_with("lora_") || entry.name.starts_with("lycoris_")) return "kohya";
  if (target.has_diffusers_name)
    return entry.name.starts_with("transformer.") || entry.name.starts_with("transformer_ref.") ? "diffusers" : "peft";
  if (entry.has_adapter_name) return "diffsynth";
  return entry.name.find("diffusion_model.") != std::string::npos ? "comfy" : "bare";
}

void refuse_unbound(const io::LoraFile& file, const Targets& targets, const Reader& model) {
  std::vector<std::string> unbound = file.unknown_keys;
  for (const io::LoraModule& entry : file.modules) {
    if (targets.find(entry) == nullptr) unbound.insert(unbound.end(), entry.keys.begin(), entry.keys.end());
  }
  if (unbound.empty()) return;
  constexpr size_t kNamed = 6;
  std::string names;
  for (size_t i = 0; i < std::min(unbound.size(), kNamed); ++i) names += cat(i == 0 ? "" : ", ", unbound[i]);
  fail(file.path, ": ", unbound.size(), " of ", file.tensors, " tensors bind to nothing in ", model.checkpoint().path(),
       " (", model.config().blocks, " blocks", model.config().is_pruned() ? ", pruned" : "", "): ", names,
       unbound.size() > kNamed ? ", ..." : "");
}

/// The grid that was named, or else one that is looked for when a pair first needs it.
struct TimeGrid {
  const AdapterOptions& options;
  const Reader& model;
  std::string path = options.time_grid;
  Tensor values = path.empty() ? Tensor() : read_time_grid(path);

  const Tensor& of_width(int64_t width) {
    if (path.empty()) path = find_time_grid(options.grid_folders, model, width);
    if (!values && !path.empty()) values = read_time_grid(path);
    return values;
  }
};

/// Binds the tensors under one name.
struct Binding {
  const std::string& path;
  const io::LoraModule& entry;
  const Target& target;
  const Config& config;
  std::vector<RowRun> runs;  ///< that put the file's rows in our order

  void add_pair(nn::LowRank pair, std::string_view what, TimeGrid& time_grid, Updates& updates) const {
    const Module& module = *target.module;
    const int64_t inputs = pair.inputs();
    const bool is_other_adaln = module.kind == Module::Kind::adaln && inputs != module.cols;
    require(pair.outputs() == target.rows() && (inputs == module.cols || is_other_adaln), path, ": ", entry.name,
            " has ", what, " for a weight of ", Shape{pair.outputs(), inputs}, ", but the model's is ",
            Shape{target.rows(), module.cols});
    pair.reorder(runs);
    pair.first_row = target.part * target.rows();
    if (!is_other_adaln) {
      updates.pairs.push_back(pair);
      return;
    }
    require(config.is_pruned(), path, ": ", entry.name, " reads ", inputs,
            " time coordinates, but this full model has ", module.cols,
            ". It was probably made for a pruned file, and suits only that one");
    require(!pair.outer, path, ": ", entry.name, " is a LoKr that reads the full model's ", inputs,
            " time features, so it needs the full model");
    const Tensor& grid = time_grid.of_width(inputs);
    require(static_cast<bool>(grid), path, ": ", entry.name, " reads the full model's ", inputs,
            " time features, but this model is pruned to ", module.cols,
            ". Put a full denoiser beside this one, or h3_silu_temb_grid.safetensors (with silu_t_emb_grid) from "
            "larryvrh's ComfyUI-MiniMax-H3-Turbo, or name either with --time-grid");
    require(grid.cols() == inputs, path, ": ", entry.name, " reads ", inputs, " time features, but the time grid has ",
            grid.cols());
    updates.grid_pairs.push_back({pair, grid});
  }

  void add_offset(const Tensor& values, double scale, std::string_view suffix, Updates& updates) const {
    require(values.shape() == Shape{target.rows()}, path, ": ", entry.name, suffix, " is ", values.shape(), ", but ",
            Shape{target.rows()}, " is needed");
    updates.offsets.push_back({values.to(DType::f32), static_cast<float>(scale)});
  }

  void add_to_bias(const Tensor& values, double scale, std::string_view suffix, Updates& updates) const {
    if (!values) return;
    require(target.module->has_bias(), path, ": ", entry.name, suffix, " binds to nothing, as ", target.module->name,
            " has no bias");
    add_offset(values, scale, suffix, updates);
  }

  void set_weight(Updates& updates) const {
    const Module& module = *target.module;
    const std::string_view suffix = entry.set_weight ? ".set_weight" : ".set_bias";
    // Converters have written both encodings under these keys.
    require(!is_output(module), path, ": ", entry.name, suffix,
            " does not say whether it holds whole heads or differences from the first. Use the original PDD file, "
            "or ComfyUI's with reshape_weight");
    require(is_gate(module) && !entry.set_bias, path, ": ", entry.name, entry.set_bias ? ".set_bias" : suffix,
            " would replace a part of the model, but only a gate's weight can be replaced");
    require(entry.set_weight.shape() == Shape{module.rows, module.cols}, path, ": ", entry.name, suffix, " is ",
            entry.set_weight.shape(), ", but a gate is ", Shape{module.rows, module.cols});
    require(!updates.weight, path, " has two weights for ", module.name);
    updates.weight = {entry.set_weight};
  }

  /// All but a bank.
  void bind(TimeGrid& grid, Updates& updates) const {
    require((!entry.weights && !entry.biases && entry.reshape.empty()) || is_output(*target.module), path, ": ",
            entry.name, " has a bank of weights or a reshape_weight, which only the output heads can take");
    if (entry.set_weight || entry.set_bias) set_weight(updates);
    add_to_bias(entry.diff_b, 1, ".diff_b", updates);
    add_to_bias(entry.up_bias, entry.scale, ".lora_B.bias (lora_bias)", updates);
    if (target.module->kind == Module::Kind::gain) {
      require(!entry.up, path, ": ", entry.name, " has A and B, but ", target.module->name, " is a norm");
      add_offset(entry.diff, 1, ".diff", updates);
      return;
    }
    if (entry.up && entry.reshape.empty())
      add_pair(nn::update_of(entry), entry.is_lokr() ? "a LoKr" : "A and B", grid, updates);
    if (entry.diff) {
      require(entry.diff.rank() == 2, path, ": ", entry.name, ".diff is ", entry.diff.shape(), ", not a matrix");
      add_pair(nn::as_low_rank(entry.diff), "a .diff", grid, updates);
    }
  }
};

HeadBank read_bank(const io::LoraFile& file, const Targets& targets, const Reader& model, std::string_view layer) {
  std::vector<const io::LoraModule*> whole, weights, biases;
  for (const io::LoraModule& entry : file.modules) {
    if (targets.find(entry)->module->name != layer) continue;
    if (entry.weights || entry.biases) whole.push_back(&entry);
    if (!entry.reshape.empty()) (is_widened_bias(entry) ? biases : weights).push_back(&entry);
  }
  if (whole.empty() && weights.empty() && biases.empty()) return {};
  require(whole.size() + weights.size() <= 1, file.path, " has two banks of heads for ", layer);
  require(weights.size() == biases.size(), file.path, ": ", layer,
          " needs a reshape_weight for its weight and one for its bias");
  const Module& module = model.module(layer);
  return whole.empty() ? read_head_differences(file.path, *weights[0], *biases[0], module, model)
                       : read_whole_heads(file.path, *whole[0], module);
}

/// Of the update itself, for a LoKr too.
int64_t rank_of(const io::LoraModule& entry) {
  if (!entry.is_lokr()) return entry.rank();
  return std::min(entry.outer_up.rows(), entry.outer_up.cols()) * std::min(entry.up.rows(), entry.up.cols());
}

Json groups_of(const io::LoraFile& file) {
  std::map<std::tuple<int64_t, double, std::string>, int64_t> counts;
  for (const io::LoraModule& entry : file.modules) {
    if (entry.up && entry.reshape.empty()) ++counts[{rank_of(entry), entry.scale, entry.scale_source}];
  }
  Json::Array groups;
  for (const auto& [key, count] : counts) {
    const auto& [rank, scale, source] = key;
    groups.emplace_back(Json::Object{{"modules", count}, {"rank", rank}, {"scale", scale}, {"scale_source", source}});
  }
  return groups;
}

/// Of the rows of a fused B.
std::optional<QkvOrder> declared_qkv_order(const io::LoraSettings& settings) {
  const auto layout = settings.find_given({"qkv_layout", "qkv_order"});
  if (!layout) return {};
  const std::string name = layout->text();
  if (name == "grouped" || name == "interleaved") return QkvOrder::interleaved;
  if (name != "banded" && name != "contiguous" && name != "stacked" && name != "global-qkv-slabs")
    layout->refuse("which is unknown here. Say banded or interleaved with --lora-qkv-order");
  return QkvOrder::banded;
}

/// SimpleTuner may train fc1's rows as [gate; value] although they have diffusers' name.
bool declares_gate_first(const io::LoraSettings& settings) {
  const auto gate_first = settings.find({"swiglu_gate_first"});
  return gate_first && gate_first->boolean();
}

QkvOrder fused_order_of(const io::LoraFile& file, const io::LoraModule& entry, const AdapterOptions& options) {
  if (options.qkv_order) return *options.qkv_order;
  // Only DiffSynth leaves PEFT's ".default" on the original names, and it trains on the interleaved shards.
  return declared_qkv_order(file.settings).value_or(entry.has_adapter_name ? QkvOrder::interleaved : QkvOrder::banded);
}

}  // namespace

Adapter::Adapter(const io::LoraFile& file, const Reader& model, const AdapterOptions& options) : path_(file.path) {
  const Targets targets(model);
  refuse_unbound(file, targets, model);
  TimeGrid grid{options, model};
  const bool is_gate_first = declares_gate_first(file.settings);

  std::map<std::pair<const Module*, int64_t>, const io::LoraModule*> pair_owners;
  std::string_view dialect;
  Json fused_order;
  int64_t bound = 0;
  int64_t gates = 0;
  for (const io::LoraModule& entry : file.modules) {
    const Target& target = *targets.find(entry);
    const Module& module = *target.module;
    if (entry.up && entry.reshape.empty()) {
      const auto [owner, is_first] = pair_owners.emplace(std::pair(&module, target.part), &entry);
      require(is_first, path_, ": ", owner->second->name, " and ", entry.name, " both adapt ", module.name);
      bytes_ += entry.down.bytes() + entry.up.bytes() + entry.outer_up.bytes();
    }
    const bool is_fused = module.kind == Module::Kind::qkv && !target.has_diffusers_name;
    const QkvOrder order = is_fused ? fused_order_of(file, entry, options) : QkvOrder::banded;
    const bool has_diffusers_rows = target.has_diffusers_name && !(is_gate_first && module.kind == Module::Kind::fc1);
    Binding{path_, entry, target, model.config(), reordering(module, model.config(), has_diffusers_rows, order)}.bind(
        grid, updates_[module.name]);
    if (is_fused) fused_order = name_of(order);
    if (entry.up || dialect.empty()) dialect = dialect_of(entry, target);
    gates += entry.set_weight ? 1 : 0;
    needs_gates_ |= is_gate(module) && targets.lacks_gates();
    bytes_ += entry.diff.bytes() + entry.set_weight.bytes();
    bound += std::ssize(entry.keys);
  }
  require(gates == 0 || gates == model.config().blocks, path_, " has gates for ", gates, " blocks, but the model has ",
          model.config().blocks);
  has_gates_ = gates > 0;
  needs_gates_ &= !has_gates_;

  const HeadBank& video = updates_[kOutputLayers[0]].bank = read_bank(file, targets, model, kOutputLayers[0]);
  const HeadBank& audio = updates_[kOutputLayers[1]].bank = read_bank(file, targets, model, kOutputLayers[1]);
  require(video.heads() == audio.heads(), path_, " has ", video.heads(), " heads for video but ", audio.heads(),
          " for audio");
  heads_ = video.heads();
  bytes_ += video.weights.bytes() + audio.weights.bytes();
  sampling_ = declared_sampling(file.settings, heads_);
  receipt_ = Json::Object{{"file", file.path},      {"dialect", dialect},       {"tensors_found", file.tensors},
                          {"tensors_bound", bound}, {"qkv_order", fused_order}, {"groups", groups_of(file)}};
  if (!grid.path.empty()) receipt_.set("time_grid", grid.path);
}

void Adapter::add_to(Updates& updates, std::string_view module, float strength) const {
  const auto found = updates_.find(module);
  if (found == updates_.end() || strength == 0) return;
  for (const nn::LowRank& pair : found->second.pairs) updates.pairs.emplace_back(pair).scale *= strength;
  for (const GridPair& pair : found->second.grid_pairs) updates.grid_pairs.emplace_back(pair).pair.scale *= strength;
  for (const Offset& offset : found->second.offsets) updates.offsets.emplace_back(offset).scale *= strength;
  if (found->second.weight) updates.weight = {found->second.weight->values, strength};
  if (found->second.bank) updates.bank = found->second.bank;
}

void check_stack(const std::vector<ActiveAdapter>& adapters) {
  const Adapter* gated = nullptr;
  const Adapter* banked = nullptr;
  for (const auto& [adapter, strength] : adapters) {
    if (strength == 0) continue;
    const auto claim = [&path = adapter->path()](const Adapter* earlier, std::string_view what) {
      if (earlier != nullptr) fail(earlier->path(), " and ", path, " both bring ", what, "; use one of them");
    };
    if (adapter->has_gates()) claim(std::exchange(gated, adapter.get()), "whole gates");
    if (adapter->heads() == 0) continue;
    claim(std::exchange(banked, adapter.get()), "banks of output heads");
    require(strength == 1, adapter->path(), " brings banks of output heads, so its strength must be 1, not ", strength);
  }
  for (const auto& [adapter, strength] : adapters) {
    require(strength == 0 || !adapter->needs_gates() || gated != nullptr, adapter->path(), " adapts ", kGate,
            ", but the model has no such gates. Use it on FastH3, or after the adapter that brings them");
  }
}

}  // namespace halfbyte::models::h3
