#include "models/qwen/reader.h"

#include <algorithm>

#include "core/error.h"

namespace halfbyte::models::qwen {

Tensor Reader::floats(std::string_view name, const Shape& shape) const {
  return checkpoint_.floats(cat(prefix_, name), shape);
}

Tensor Reader::gain(std::string_view name, int64_t size) const { return floats(cat(name, ".weight"), {size}); }

LinearWeights Reader::weights(std::string_view name, int64_t rows, int64_t cols, bool bias) const {
  LinearWeights layer = checkpoint_.linear(cat(prefix_, name), ctx_.threads(), {rows, cols});
  require(static_cast<bool>(layer.bias) == bias, checkpoint_.path(), ": ", prefix_, name, ".bias ",
          bias ? "is missing, but config.json asks for it" : "is present, but config.json gives this layer none");
  return layer;
}

nn::Linear Reader::linear(std::initializer_list<Part> parts, int64_t cols, bool bias) const {
  std::vector<LinearWeights> layers;
  for (const Part& part : parts) layers.push_back(weights(part.name, part.rows, cols, bias));
  return {ctx_, layers};
}

std::string key_root(const io::Checkpoint& checkpoint) {
  for (const char* root : {"model.language_model.", "language_model.model.", "language_model.", "model.", ""}) {
    const std::string layers = cat(root, "layers.");
    const auto is_layer = [&](const std::string& name) { return name.starts_with(layers); };
    if (checkpoint.has_layer(cat(root, "embed_tokens")) || std::ranges::any_of(checkpoint.names(), is_layer))
      return root;
  }
  return "model.";
}

}  // namespace halfbyte::models::qwen
