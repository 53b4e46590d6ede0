#include "models/qwen/moe.h"

#include <algorithm>
#include <array>

#include "core/error.h"

namespace halfbyte::models::qwen {
namespace {

using nn::Bias, nn::TensorTable;
using enum nn::TensorRole;

constexpr const char* kGateUpStack = "experts.gate_up_proj";
constexpr const char* kDownStack = "experts.down_proj";

TensorTable expert_tensors(int64_t hidden, int64_t intermediate) {
  return {{"gate_proj", {intermediate, hidden}, projection, "gate_up"},
          {"up_proj", {intermediate, hidden}, projection, "gate_up"},
          {"down_proj", {hidden, intermediate}}};
}

struct Routed {
  ExpertSpecs gate_up;
  ExpertSpecs down;
};

Routed routed_specs(const nn::Loader& loader, const Experts& experts) {
  if (loader.has(kDownStack)) return {{&loader.spec(kGateUpStack)}, {&loader.spec(kDownStack)}};
  return {expert_specs(loader, experts.count, {"gate_proj", "up_proj"}),
          expert_specs(loader, experts.count, {"down_proj"})};
}

/// The rows from `first_row` on that a LoRA's module of this name updates, in one expert's matrix.
struct Adapted {
  const char* name;
  int64_t first_row;
  int64_t rows;
};

/// `modules` begins with the whole matrix.
std::optional<nn::ExpertLora> load_lora(const nn::Loader& loader, int64_t experts, int64_t inputs,
                                        const std::vector<Adapted>& modules) {
  std::vector<std::vector<nn::LowRank>> updates(static_cast<size_t>(experts));
  for (int64_t expert = 0; expert < experts; ++expert) {
    for (const Adapted& module : modules) {
      const std::string name = cat("experts.", expert, ".", module.name);
      for (nn::LowRank& update : loader.take_loras(name, {module.rows, inputs})) {
        require(!update.outer, "the adapter has a LoKr for ", name, ", but routed experts take only LoRAs");
        update.first_row = module.first_row;
        updates[expert].push_back(std::move(update));
      }
    }
  }
  if (std::ranges::all_of(updates, std::ranges::empty)) return {};
  nn::ExpertLora lora(loader.context(), std::move(updates), modules[0].rows, inputs);
  loader.count({lora.bytes()});
  return lora;
}

/// Under the names that transformers 4 gives an expert's layers, or those that `halfbyte.torch` does.
void add_loras(const nn::Loader& loader, const Config& config, nn::Moe& moe) {
  const Experts& experts = config.experts;
  const int64_t half = experts.intermediate;
  std::vector<Adapted> gate_up{{"gate_up_proj", 0, 2 * half}};
  if (!experts.is_gpt_oss) gate_up.insert(gate_up.end(), {{"gate_proj", 0, half}, {"up_proj", half, half}});
  moe.gate_up_lora = load_lora(loader, experts.count, config.hidden, gate_up);
  moe.down_lora = load_lora(loader, experts.count, half, {{"down_proj", 0, config.hidden}});
}

}  // namespace

bool has_stacks(const io::Checkpoint& checkpoint, const std::string& prefix) {
  return std::ranges::any_of(std::array{prefix + kGateUpStack, prefix + kDownStack}, [&](const std::string& name) {
    return checkpoint.has(name) || checkpoint.has_layer(name);
  });
}

TensorTable moe_tensors(const Config& config, bool is_stacked) {
  const Experts& experts = config.experts;
  const Bias bias = experts.is_gpt_oss ? Bias::required : Bias::none;
  // Routing turns on small differences between logits, so the router's input is never quantised.
  TensorTable table{
      {experts.is_gpt_oss ? "router" : "gate", {experts.count, config.hidden}, dense, "logits", bias, true}};
  if (experts.shared_intermediate > 0)
    table.push_back({"shared_expert_gate", {1, config.hidden}, dense, "logits", bias, true});
  if (is_stacked || experts.is_gpt_oss) {
    table.push_back({kGateUpStack, {experts.count, 2 * experts.intermediate, config.hidden}, projection, "", bias});
    table.push_back({kDownStack, {experts.count, config.hidden, experts.intermediate}, projection, "", bias});
  } else {
    TensorTable routed = expert_tensors(config.hidden, experts.intermediate);
    for (nn::TensorSpec& spec : routed) spec.takes_rotation = false;
    for (int64_t index = 0; index < experts.count; ++index) nn::append(table, cat("experts.", index, "."), routed);
  }
  if (experts.shared_intermediate > 0)
    nn::append(table, "shared_expert.", expert_tensors(config.hidden, experts.shared_intermediate));
  return table;
}

std::shared_ptr<nn::ExpertCache> make_expert_cache(const nn::Loader& loader, const Config& config,
                                                   const ModelPart& part) {
  ExpertSpecs all;
  for (const int64_t index : part.layers) {
    if (!config.has_experts(index)) continue;
    const auto [gate_up, down] = routed_specs(loader.under(cat("layers.", index, ".mlp.")), config.experts);
    all.insert(all.end(), gate_up.begin(), gate_up.end());
    all.insert(all.end(), down.begin(), down.end());
  }
  return plan_expert_cache(loader, all, part);
}

nn::Moe load_moe(const nn::Loader& loader, const Config& config, const std::shared_ptr<nn::ExpertCache>& cache) {
  const Experts& experts = config.experts;
  const Routed routed = routed_specs(loader, experts);
  nn::Moe moe{.gate = loader.linear("logits"),
              .router = {.count = experts.per_token, .scoring = Scoring::softmax, .renormalizes = experts.renormalizes},
              .gate_up = load_experts(loader, routed.gate_up, 2, cache),
              .down = load_experts(loader, routed.down, 1, cache)};
  if (experts.is_gpt_oss)
    moe.swiglu = {.limit = experts.swiglu_limit, .alpha = experts.swiglu_alpha, .shift = 1, .interleaved = true};
  add_loras(loader, config, moe);
  if (experts.shared_intermediate == 0) return moe;
  moe.shared_gate_up = loader.linear("shared_expert.gate_up");
  moe.shared_down = loader.linear("shared_expert.down_proj");
  moe.gates_shared = true;
  return moe;
}

}  // namespace halfbyte::models::qwen
