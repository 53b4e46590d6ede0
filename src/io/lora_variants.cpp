#include "io/lora_variants.h"

#include <algorithm>
#include <array>

#include "core/error.h"
#include "io/lora_parameters.h"

namespace halfbyte::io {
namespace {

struct Variant {
  std::string_view key;
  std::string_view reason;
};

constexpr std::string_view kDora = "so it is a DoRA, which rescales the frozen weights and cannot run as a side branch";
constexpr std::string_view kFlowMap =
    "so it is a flow map, which needs a second timestep that this model does not take";

constexpr auto kVariants = std::to_array<Variant>({
    {"use_dora", kDora},
    {"dora_wd", kDora},
    {"weight_decompose", kDora},
    {"alora_invocation_tokens", "so it is an activated LoRA (aLoRA), which acts only from those tokens on"},
    {"invocation_string", "so it is an activated LoRA (aLoRA), which acts only from that text on"},
    {"layer_replication", "so it was trained on another stack of layers than the model's"},
    {"modules_to_save", "so it replaces whole modules, which a side branch cannot"},
    {"trainable_token_indices", "so it changes rows of the embedding, which a side branch cannot"},
    {"use_qalora", "so it is a QA-LoRA, which pools its input in groups"},
    {"use_bdlora", "so its factors are block-diagonal (BD-LoRA)"},
    {"arrow_config", "so it routes among other adapters (Arrow)"},
    {"kasa_config", "so it is a KaSA, which belongs on truncated base weights"},
    {"flowmap_deltatime_type", kFlowMap},
    {"flowmap_gate_value", kFlowMap},
});

/// Switches of PEFT that are applied, or that act in training or through `init_lora_weights` alone.
constexpr std::array kKnownSwitches{
    "use_rslora",        "use_effective_conv2d", "runtime_config", "megatron_config", "eva_config",
    "loftq_config",      "corda_config",         "astra_config",   "lora_ga_config",  "velora_config",
    "monteclora_config", "quantization_config",  "training_config"};
/// Initialisations that leave the base weights alone.
constexpr std::array kPlainInits{"true", "1", "gaussian", "eva", "orthogonal", "mica", "nora"};
constexpr std::array kResidualInits{"pissa", "olora", "corda", "astra", "lora_ga"};

template <class List>
bool is_among(const List& list, std::string_view text) {
  return std::ranges::find(list, text) != list.end();
}

void check_init(const LoraSetting& init) {
  const std::string name = init.text();
  if (is_among(kPlainInits, name)) return;
  if (name == "loftq") init.refuse("so its factors belong on the base weights that LoftQ quantised, not on these");
  if (std::ranges::none_of(kResidualInits, [&](const char* known) { return name.starts_with(known); }))
    init.refuse("which is unknown here and may have changed the base weights");
  init.refuse(
      "so its factors belong on base weights from which their first values were subtracted. PEFT converts it to a "
      "plain LoRA: save_pretrained(..., path_initial_model_for_weight_conversion=...)");
}

/// PEFT's rule for a name in a list.
bool is_named(const Json& name, std::string_view module) {
  return module == name.string() || module.ends_with(cat(".", name.string()));
}

bool is_listed(const Json& names, std::string_view module) {
  return std::ranges::any_of(names.array(), [&](const Json& name) { return is_named(name, module); });
}

bool is_in_layers(const Json& layers, const std::string& module) {
  const Json::Array list = layers.is_array() ? layers.array() : Json::Array{layers};
  return std::ranges::any_of(
      list, [&](const Json& layer) { return module.find(cat(".", layer.integer(), ".")) != std::string::npos; });
}

}  // namespace

void refuse_variants(const LoraSettings& settings) {
  const std::optional<LoraSetting> peft = settings.find({"peft_type"});
  for (const LoraSetting& setting : settings.all()) {
    if (!setting.is_set()) continue;
    const std::string& key = setting.key;
    for (const Variant& variant : kVariants) {
      if (key == variant.key) setting.refuse(variant.reason);
    }
    if (key == "init_lora_weights") check_init(setting);
    if (key == "target_parameters") check_target_parameters(setting);
    // Python prints the member of an enum as "PeftType.LORA".
    const std::string kind = setting.text().substr(setting.text().find('.') + 1);
    if ((key == "peft_type" || key == "fine_tune_type") && kind != "lora" && kind != "lokr")
      setting.refuse("but only LoRA and LoKr run as side branches");
    const bool is_switch = key.starts_with("use_") || key.ends_with("_config");
    const bool is_pefts = peft && setting.source == peft->source && setting.source != kHeaderSource;
    if (is_switch && is_pefts && !is_among(kKnownSwitches, key))
      setting.refuse("which is unknown here and may change what the adapter computes");
  }
}

void refuse_excluded_modules(const LoraFile& lora) {
  constexpr std::string_view kPeftPrefix = "base_model.model.";
  const std::optional<LoraSetting> targets = lora.settings.find({"target_modules"});
  const std::optional<LoraSetting> excluded = lora.settings.find({"exclude_modules"});
  const std::optional<LoraSetting> layers = lora.settings.find({"layers_to_transform"});
  if (!targets || !targets->value.is_array() || !targets->is_set()) return;
  // A converted file may keep a config with the names that it had before.
  const bool has_same_names = std::ranges::all_of(targets->value.array(), [&](const Json& target) {
    return std::ranges::any_of(lora.modules, [&](const LoraModule& module) { return is_named(target, module.name); });
  });
  for (const LoraModule& module : lora.modules) {
    if (!has_same_names || !module.name.starts_with(kPeftPrefix)) continue;
    const std::string name = module.name.substr(kPeftPrefix.size());
    const std::string reason = cat("which leaves out ", name, ", although the file has tensors for it");
    if (excluded && excluded->value.is_array() && is_listed(excluded->value, name)) excluded->refuse(reason);
    if (!is_listed(targets->value, name)) targets->refuse(reason);
    const bool is_named_whole =
        std::ranges::any_of(targets->value.array(), [&](const Json& target) { return target.string() == name; });
    if (layers && layers->value.dump() != "[]" && !is_named_whole && !is_in_layers(layers->value, name))
      layers->refuse(reason);
  }
}

}  // namespace halfbyte::io
