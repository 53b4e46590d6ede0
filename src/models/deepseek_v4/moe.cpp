#include "models/deepseek_v4/moe.h"

#include "core/error.h"
#include "io/tensor_files.h"

namespace halfbyte::models::deepseek_v4 {
namespace {

using Parts = std::initializer_list<const char*>;

std::vector<std::string> stored_names(const Reader& reader, const Config& config, Parts parts) {
  std::vector<std::string> names;
  for (int64_t expert = 0; expert < config.experts; ++expert) {
    for (const char* part : parts) names.push_back(reader.stored_name(cat("experts.", expert, ".", part)));
  }
  return names;
}

nn::ExpertLinear load_experts(const Reader& reader, const Config& config, Parts parts, int64_t rows, int64_t cols,
                              const std::shared_ptr<nn::ExpertCache>& cache) {
  Context& ctx = reader.context();
  const std::vector<std::string> names = stored_names(reader, config, parts);
  nn::ExpertLinear layer(ctx, nn::describe_experts(ctx, reader.checkpoint(), names, std::ssize(parts), rows, cols),
                         cache);
  reader.count(layer.bytes(), layer.recipe());
  return layer;
}

/// A choice turns on small differences between scores, so the router's input is never quantised.
nn::Linear load_gate(const Reader& reader, const Config& config, const LayerConfig& layer) {
  LinearWeights weights = reader.weights("gate", config.experts, config.hidden);
  require(!weights.bias || !layer.hashed, reader.checkpoint().path(), ": ", reader.stored_name("gate.bias"),
          " belongs to a learned router, but config.json gives this layer a hash table");
  weights.bias = {};  // in DeepSeek's names, the bias of the choice looks like the layer's own
  weights.full_precision = true;
  return reader.place({weights});
}

Tensor read_hash_table(const Reader& reader, const Config& config) {
  const io::Checkpoint& checkpoint = reader.checkpoint();
  const std::string name = reader.stored_name("gate.tid2eid");
  const Tensor stored = checkpoint.tensor(name, {config.vocabulary, config.experts_per_token});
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

Router load_router(const Reader& reader, const Config& config, const LayerConfig& layer) {
  Router router{config.experts_per_token, config.routed_scale};
  if (layer.hashed) {
    router.table = reader.place(read_hash_table(reader, config));
  } else {
    router.bias = reader.floats("gate.bias", {config.experts});
  }
  return router;
}

}  // namespace

std::vector<std::string> routed_layers(const Reader& reader, const Config& config) {
  return stored_names(reader, config, {"w1", "w3", "w2"});
}

nn::Moe load_moe(const Reader& reader, const Config& config, const LayerConfig& layer,
                 const std::shared_ptr<nn::ExpertCache>& cache) {
  const Reader shared = reader.under("shared_experts.");
  return {.gate = load_gate(reader, config, layer),
          .router = load_router(reader, config, layer),
          .gate_up = load_experts(reader, config, {"w1", "w3"}, config.intermediate, config.hidden, cache),
          .down = load_experts(reader, config, {"w2"}, config.hidden, config.intermediate, cache),
          .shared_gate_up = shared.linear({{"w1", config.intermediate}, {"w3", config.intermediate}}, config.hidden),
          .shared_down = shared.linear({{"w2", config.hidden}}, config.intermediate),
          .swiglu_limit = config.swiglu_limit};
}

}  // namespace halfbyte::models::deepseek_v4
