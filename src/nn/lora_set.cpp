#include "nn/lora_set.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "io/lora.h"

namespace halfbyte::nn {
namespace {

/// Without wrappers, and with underscores for dots, as LyCORIS writes names.
std::string plain_name(std::string_view name) {
  std::string plain(name);
  std::ranges::replace(plain, '.', '_');
  for (const std::string_view wrapper : {"lycoris_", "base_model_", "language_model_", "model_"}) {
    if (plain.starts_with(wrapper)) return plain_name(plain.substr(wrapper.size()));
  }
  return plain;
}

/// Whether each row is within `tolerance` of its own length from the stored one.
bool is_same_matrix(const Tensor& saved, const QuantMatrix& stored, double tolerance) {
  if (saved.shape() != Shape{stored.rows, stored.cols}) return false;
  std::vector<float> row(static_cast<size_t>(stored.cols));
  for (int64_t index = 0; index < stored.rows; ++index) {
    stored.dequantize_row(index, row.data());
    const std::vector<float> other = saved.slice_rows(index, index + 1).floats();
    double distance = 0;
    double length = 0;
    for (size_t i = 0; i < row.size(); ++i) {
      distance += std::pow(other[i] - row[i], 2);
      length += std::pow(other[i], 2);
    }
    // Quantising may round the tiny row of an unused token to zeros.
    if (!(std::sqrt(distance) <= tolerance * std::max(std::sqrt(length), 1e-3))) return false;
  }
  return true;
}

}  // namespace

void LoraSet::add(const std::string& path, double strength, ThreadPool& threads) {
  require(std::isfinite(strength), path, ": a LoRA's strength must be finite, not ", strength);
  const io::LoraFile lora = io::read_lora(path, threads);
  const auto refuse = [&](const std::string& key) {
    fail(lora.path, ": ", key, " is no LoRA factor of a linear layer. Running without it would not be this adapter");
  };
  for (const std::string& key : lora.unknown_keys) {
    const std::string name = plain_name(key);
    if (name != "lm_head_base_layer_weight" && name != "lm_head_weight" && name != "embed_tokens_weight") refuse(key);
    copies_.push_back({lora.path, key});
  }
  const size_t before = modules_.size();
  for (const io::LoraModule& module : lora.modules) {
    // Text never passes through the vision tower.
    if (plain_name(module.name).starts_with("visual_")) continue;
    if (module.up_bias) refuse(module.name + ".lora_B.bias (lora_bias)");
    if (module.diff || module.diff_b) refuse(module.name + (module.diff ? ".diff" : ".diff_b"));
    if (module.set_weight || module.set_bias) refuse(module.name + (module.set_weight ? ".set_weight" : ".set_bias"));
    if (module.weights || module.biases) refuse(module.name + (module.weights ? ".weight" : ".bias"));
    if (!module.reshape.empty()) refuse(module.name + ".reshape_weight");
    modules_.push_back({lora.path, module.name, plain_name(module.name), update_of(module, strength)});
  }
  require(modules_.size() > before, lora.path, " adapts only the vision tower, which text does not use");
  // An adapter of routed experts has tens of thousands of modules to look up.
  std::ranges::stable_sort(modules_, {}, &Module::plain_name);
}

std::vector<LowRank> LoraSet::take(std::string_view name, const Shape& shape) {
  std::vector<LowRank> updates;
  for (Module& module : std::ranges::equal_range(modules_, plain_name(name), {}, &Module::plain_name)) {
    const Shape updated{module.update.outputs(), module.update.inputs()};
    require(updated == shape, module.path, ": ", module.name, " updates a weight of ", updated, ", but the model's is ",
            shape);
    module.is_taken = true;
    updates.push_back(module.update);
  }
  return updates;
}

void LoraSet::require_all_taken(const io::Checkpoint& model, ThreadPool& threads) const {
  for (const Module& module : modules_)
    require(module.is_taken, module.path, ": ", module.name, " is no linear layer of ", model.path());
  const auto find = [&](std::string_view plain) { return std::ranges::find(model.layers(), plain, plain_name); };
  for (const auto& [path, key] : copies_) {
    const bool is_untied_head = key.find("lm_head") != std::string::npos && find("lm_head") != model.layers().end();
    const auto layer = find(is_untied_head ? "lm_head" : "embed_tokens");
    require(layer != model.layers().end(), path, ": ", key, " is no weight of ", model.path());
    const QuantMatrix stored = model.linear(*layer, threads).matrix;
    // PEFT freezes a base layer, so FP4's error may pass there. Any other copy may have been trained a little.
    const bool is_rounded = stored.format != Format::dense && key.ends_with(".base_layer.weight");
    require(is_same_matrix(io::SafetensorsFile(path).tensor(key), stored, is_rounded ? 0.25 : 1.0 / 256), path, ": ",
            key, " differs from ", *layer, " in ", model.path(),
            ", and a side branch cannot replace it. Merge the adapter into its base model, and convert that");
  }
}

}  // namespace halfbyte::nn
