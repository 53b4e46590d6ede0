#include "models/qwen/reader.h"

#include <algorithm>
#include <array>

#include "core/error.h"

namespace halfbyte::models::qwen {
namespace {

Tensor to_bf16(const Tensor& matrix, ThreadPool& threads) {
  Tensor rounded = Tensor::empty(matrix.shape(), DType::bf16);
  threads.run(matrix.rows(), [&](int64_t row, int /*worker*/) {
    copy(matrix.slice_rows(row, row + 1).to(DType::bf16), rounded.slice_rows(row, row + 1));
  });
  return rounded;
}

}  // namespace

Tensor Reader::floats(std::string_view name, const Shape& shape) const {
  return checkpoint_.floats(cat(prefix_, name), shape);
}

Tensor Reader::gain(std::string_view name, int64_t size) const {
  Tensor gain = floats(cat(name, ".weight"), {size});
  for (int64_t i = 0; i < size; ++i) gain.data<float>()[i] += config_.gain_offset;
  return gain;
}

LinearWeights Reader::weights(std::string_view name, int64_t rows, int64_t cols, bool bias) const {
  LinearWeights layer = checkpoint_.linear(cat(prefix_, name), ctx_.threads(), {rows, cols});
  require(static_cast<bool>(layer.bias) == bias, checkpoint_.path(), ": ", prefix_, name, ".bias ",
          bias ? "is missing, but config.json asks for it" : "is present, but config.json gives this layer none");
  if (layer.matrix.codes.dtype() == DType::f16 && ctx_.dtype() == DType::bf16)
    layer.matrix.codes = to_bf16(layer.matrix.codes, ctx_.threads());
  return layer;
}

nn::Linear Reader::linear(std::initializer_list<Part> parts, int64_t cols, bool bias) const {
  std::vector<LinearWeights> layers;
  std::vector<nn::LowRank> all;
  int64_t first_row = 0;
  for (const Part& part : parts) {
    layers.push_back(weights(part.name, part.rows, cols, bias));
    std::ranges::copy(updates(part.name, part.rows, cols, first_row), std::back_inserter(all));
    first_row += part.rows;
  }
  return adapted({ctx_, layers}, all);
}

std::vector<nn::LowRank> Reader::updates(std::string_view name, int64_t rows, int64_t cols, int64_t first_row) const {
  if (adapters_ == nullptr) return {};
  std::vector<nn::LowRank> found = adapters_->take(cat(prefix_, name), rows, cols);
  for (nn::LowRank& update : found) update.first_row = first_row;
  return found;
}

nn::Linear Reader::adapted(nn::Linear layer, const std::vector<nn::LowRank>& updates) const {
  if (updates.empty()) return layer;
  nn::Branch branch = nn::join_branch(updates, layer.outputs(), ctx_.dtype());
  for (Tensor* tensor : nn::tensors_of(branch)) *tensor = tensor->to(ctx_.device());
  layer.set_branch(branch);
  return layer;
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

// RoPE's frequencies follow from the config, and the other scales serve attention in 8 bits. Text needs
// neither the vision tower nor the draft head for speculative decoding.
bool is_needless(std::string_view name) {
  constexpr std::array kEndings{".rotary_emb.inv_freq", ".k_scale", ".v_scale", ".q_scale", ".prob_scale", ".kv_scale"};
  constexpr std::array kBeginnings{"model.visual.", "visual.", "mtp."};
  return std::ranges::any_of(kEndings, [&](const char* ending) { return name.ends_with(ending); }) ||
         std::ranges::any_of(kBeginnings, [&](const char* beginning) { return name.starts_with(beginning); });
}

}  // namespace halfbyte::models::qwen
