#include "nn/lora_set.h"

#include <cmath>

#include "core/error.h"
#include "io/lora.h"

namespace halfbyte::nn {
namespace {

std::string_view without_wrappers(std::string_view name) {
  for (const std::string_view wrapper : {"base_model.", "language_model.", "model."}) {
    if (name.starts_with(wrapper)) return without_wrappers(name.substr(wrapper.size()));
  }
  return name;
}

}  // namespace

void LoraSet::add(const std::string& path, double strength) {
  require(std::isfinite(strength), path, ": a LoRA's strength must be finite, not ", strength);
  const io::LoraFile lora = io::read_lora(path);
  const auto refuse = [&](const std::string& key) {
    fail(lora.path, ": ", key, " is no LoRA factor of a linear layer. Running without it would not be this adapter");
  };
  if (!lora.unknown_keys.empty()) refuse(lora.unknown_keys[0]);
  const size_t before = modules_.size();
  for (const io::LoraModule& module : lora.modules) {
    // Text never passes through the vision tower.
    if (without_wrappers(module.name).starts_with("visual.")) continue;
    if (module.up_bias) refuse(module.name + ".lora_B.bias (lora_bias)");
    if (module.diff || module.diff_b) refuse(module.name + (module.diff ? ".diff" : ".diff_b"));
    if (module.set_weight || module.set_bias) refuse(module.name + (module.set_weight ? ".set_weight" : ".set_bias"));
    if (module.weights || module.biases) refuse(module.name + (module.weights ? ".weight" : ".bias"));
    if (!module.reshape.empty()) refuse(module.name + ".reshape_weight");
    modules_.push_back({lora.path, module.name, update_of(module, strength)});
  }
  require(modules_.size() > before, lora.path, " adapts only the vision tower, which text does not use");
}

std::vector<LowRank> LoraSet::take(std::string_view name, const Shape& shape) {
  std::vector<LowRank> updates;
  for (Module& module : modules_) {
    if (without_wrappers(module.name) != without_wrappers(name)) continue;
    const Shape updated{module.update.outputs(), module.update.inputs()};
    require(updated == shape, module.path, ": ", module.name, " updates a weight of ", updated, ", but the model's is ",
            shape);
    module.is_taken = true;
    updates.push_back(module.update);
  }
  return updates;
}

void LoraSet::require_all_taken(const std::string& model_path) const {
  for (const Module& module : modules_)
    require(module.is_taken, module.path, ": ", module.name, " is no linear layer of ", model_path);
}

}  // namespace halfbyte::nn
