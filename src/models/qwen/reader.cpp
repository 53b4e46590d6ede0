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

bool is_mlx_filter(const io::Checkpoint& checkpoint, std::string_view name) {
  if (!name.ends_with("linear_attn.conv1d.weight") || !checkpoint.has(name)) return false;
  const Shape& shape = checkpoint.shape(name);
  return shape.size() == 3 && shape[1] > 1 && shape[2] == 1;
}

/// The start of `name` that consists of "model." and "language_model." alone.
std::string_view wrappers_of(std::string_view name) {
  size_t end = 0;
  while (name.substr(end).starts_with("model.") || name.substr(end).starts_with("language_model."))
    end = name.find('.', end) + 1;
  return name.substr(0, end);
}

}  // namespace

Tensor Reader::floats(std::string_view name, const Shape& shape) const {
  const std::string stored = cat(prefix_, name);
  return checkpoint_.floats(stored, stored_shape(checkpoint_, stored, shape)).reshape(shape);
}

Tensor Reader::gain(std::string_view name, int64_t size) const {
  const float offset = has_mlx_norms(checkpoint_) ? 0 : config_.gain_offset;
  Tensor gain = floats(cat(name, ".weight"), {size});
  for (int64_t i = 0; i < size; ++i) gain.data<float>()[i] += offset;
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
  nn::Lora branch = nn::join_branch(updates, layer.outputs(), ctx_.dtype());
  for (Tensor* tensor : nn::tensors_of(branch)) *tensor = tensor->to(ctx_.device());
  layer.set_lora(branch);
  return layer;
}

// Some releases of transformers saved "language_model." several times over.
std::string key_root(const io::Checkpoint& checkpoint) {
  for (const std::string_view name : checkpoint.names()) {
    const std::string_view root = wrappers_of(name);
    const std::string_view rest = name.substr(root.size());
    if (rest.starts_with("embed_tokens.") || rest.starts_with("layers.")) return std::string(root);
  }
  return "model.";
}

std::string head_name(const io::Checkpoint& checkpoint) {
  for (const std::string& layer : checkpoint.layers()) {
    if (layer == cat(wrappers_of(layer), "lm_head")) return layer;
  }
  return "lm_head";
}

bool has_mlx_norms(const io::Checkpoint& checkpoint) {
  return std::ranges::any_of(checkpoint.names(),
                             [&](const std::string& name) { return is_mlx_filter(checkpoint, name); });
}

Shape stored_shape(const io::Checkpoint& checkpoint, std::string_view name, Shape shape) {
  if (shape.size() == 3 && is_mlx_filter(checkpoint, name)) std::swap(shape[1], shape[2]);
  return shape;
}

// RoPE's tables follow from the config. Text needs no vision tower, no draft head for speculative decoding and no value
// head from reinforcement learning.
bool is_needless(std::string_view name) {
  constexpr std::array kBeginnings{"visual.", "vision_tower.", "vision_model.", "multi_modal_projector.",
                                   "mtp.",    "v_head."};
  const std::string_view rest = name.substr(wrappers_of(name).size());
  return name.find("rotary_emb.") != std::string_view::npos ||
         std::ranges::any_of(kBeginnings, [&](const char* beginning) { return rest.starts_with(beginning); });
}

}  // namespace halfbyte::models::qwen
