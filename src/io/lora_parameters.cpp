#include "io/lora_parameters.h"

#include <algorithm>
#include <array>

#include "core/error.h"

namespace halfbyte::io {
namespace {

constexpr std::string_view kWeight = ".weight";
constexpr std::string_view kWrapped = ".base_layer";
/// PEFT wraps a module once for each of its parameters, in this order.
constexpr std::array<std::string_view, 4> kParameters{"experts.gate_up_proj", "experts.down_proj", "gate.weight",
                                                      "router.weight"};

bool ends_with_words(std::string_view name, std::string_view words) {
  return name == words || name.ends_with(cat(".", words));
}

/// Empty if the module is not one that wraps a parameter among `targets`.
std::string parameter_of(std::string_view module, const Json& targets) {
  size_t depth = 0;
  for (; module.ends_with(kWrapped); ++depth) module.remove_suffix(kWrapped.size());
  std::vector<std::string> wrapped;
  for (const std::string_view parameter : kParameters) {
    const size_t dot = parameter.find('.');
    const std::string name = cat(module, parameter.substr(dot));
    const auto names_it = [&](const Json& target) { return ends_with_words(name, target.string()); };
    if (ends_with_words(module, parameter.substr(0, dot)) && std::ranges::any_of(targets.array(), names_it))
      wrapped.push_back(name);
  }
  return depth < wrapped.size() ? wrapped[wrapped.size() - 1 - depth] : "";
}

/// A has the experts one after another, but B's columns take them in turn.
LoraModule expert_of(LoraModule stack, int64_t expert, int64_t rank) {
  const Tensor up = Tensor::empty({stack.up.rows(), rank}, DType::f32);
  const int64_t experts = stack.rank() / rank;
  const float* all = stack.up.data<float>();
  auto* own = up.data<float>();
  for (int64_t i = 0, count = up.size(); i < count; ++i) own[i] = all[i * experts + expert];
  stack.down = stack.down.slice_rows(expert * rank, (expert + 1) * rank);
  stack.up = up;
  return stack;
}

}  // namespace

void check_target_parameters(const LoraSetting& targets) {
  const auto is_known = [](const Json& target) {
    return target.is_string() && std::ranges::any_of(kParameters, [&](std::string_view parameter) {
             return ends_with_words(target.string(), parameter) ||
                    (ends_with_words(parameter, target.string()) && target.string() != "weight");
           });
  };
  if (!targets.value.is_array() || !std::ranges::all_of(targets.value.array(), is_known))
    targets.refuse("but of bare parameters only routers and stacks of experts can be adapted");
}

std::vector<LoraModule> take_parameter_modules(LoraFile& lora) {
  const std::optional<LoraSetting> targets = lora.settings.find({"target_parameters"});
  if (!targets || !targets->is_set()) return {};
  std::vector<LoraModule> taken, others;
  for (LoraModule& module : lora.modules) {
    const std::string parameter = module.down && !module.is_lokr() ? parameter_of(module.name, targets->value) : "";
    if (!parameter.empty()) module.name = parameter;
    (parameter.empty() ? others : taken).push_back(std::move(module));
  }
  lora.modules = std::move(others);
  return taken;
}

std::vector<LoraModule> as_linear_modules(LoraModule module, LoraScales& scales, const LoraSettings& settings) {
  if (module.name.ends_with(kWeight)) {
    scales.apply(module);
    module.name.resize(module.name.size() - kWeight.size());
    return {module};
  }
  // No shape would tell in gpt-oss's down_proj, which is square.
  if (const std::optional<LoraSetting> version = settings.find({"peft_version"});
      version && version->text() == "0.19.0")
    version->refuse("which exchanges the inputs and outputs of stacked experts. Merge the adapter with that version");
  const std::optional<LoraSetting> declared = scales.rank_of(module);
  const int64_t rank = declared ? declared->count() : 0;
  require(rank > 0 && module.rank() % rank == 0, settings.path(), ": ", module.name, " has ", module.rank(),
          " rows in A, so the config needs an r that divides them among the experts");
  module.up = module.up.to(DType::f32);
  const size_t dot = module.name.rfind('.');
  LoraModule first = expert_of(module, 0, rank);
  scales.apply(first);
  module.scale = first.scale;
  module.scale_source = first.scale_source;
  std::vector<LoraModule> experts;
  for (int64_t expert = 0; expert < module.rank() / rank; ++expert) {
    experts.push_back(expert_of(module, expert, rank));
    experts.back().name.insert(dot, cat(".", expert));
  }
  return experts;
}

}  // namespace halfbyte::io
