// The mixture of experts' weights.
#include <algorithm>

#include "core/error.h"
#include "io/tensor_files.h"
#include "models/deepseek_v4/family.h"
#include "models/routed_experts.h"

namespace halfbyte::models::deepseek_v4 {
namespace {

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
  ExpertSpecs routed;
  for (const int64_t index : part.layers) {
    std::ranges::copy(expert_specs(loader.under(cat("layers.", index, ".ffn.")), config.experts, {"w1", "w3", "w2"}),
                      std::back_inserter(routed));
  }
  return plan_expert_cache(loader, routed, part);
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
          .gate_up = load_experts(loader, expert_specs(loader, config.experts, {"w1", "w3"}), 2, cache),
          .down = load_experts(loader, expert_specs(loader, config.experts, {"w2"}), 1, cache),
          .shared_gate_up = loader.linear("shared_experts.gate_up"),
          .shared_down = loader.linear("shared_experts.w2"),
          .swiglu = {config.swiglu_limit}};
}

}  // namespace halfbyte::models::deepseek_v4
