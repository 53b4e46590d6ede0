#include "models/naming.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <vector>

#include "core/error.h"

namespace halfbyte::models {
namespace {

using Words = std::initializer_list<std::string_view>;

std::vector<std::string_view> split_at_dots(std::string_view name) {
  std::vector<std::string_view> words;
  for (size_t begin = 0, end = 0; end != std::string_view::npos; begin = end + 1) {
    end = name.find('.', begin);
    words.push_back(name.substr(begin, end - begin));
  }
  return words;
}

bool is_one_of(std::string_view word, Words words) { return std::ranges::find(words, word) != words.end(); }

bool is_sensitive(std::string_view word) {
  const auto is_part = [&](std::string_view part) { return word.find(part) != std::string_view::npos; };
  return is_one_of(word, {"gate", "shared_expert_gate", "mtp", "in_proj_a", "in_proj_b", "in_proj_ba", "wpe"}) ||
         std::ranges::any_of(Words{"router", "embed", "norm", "adaln", "modulation", "refiner", "visual", "vision",
                                   "audio_tower", "projector", "relative_attention"},
                             is_part);
}

bool is_number(std::string_view word) {
  return !word.empty() && word.find_first_not_of("0123456789") == std::string_view::npos;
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

std::optional<nn::TensorRole> role_by_name(std::string_view layer) {
  const std::vector<std::string_view> words = split_at_dots(layer);
  if (std::any_of(words.begin(), words.end() - 1, is_sensitive)) return nn::TensorRole::dense;
  if (is_one_of(words.back(), {"embed_tokens", "embed", "tok_embeddings", "word_embeddings", "wte"}))
    return nn::TensorRole::embedding;
  if (is_one_of(words.back(), {"lm_head", "head"})) return nn::TensorRole::head;
  if (is_sensitive(words.back())) return nn::TensorRole::dense;
  if (std::any_of(words.begin(), words.end() - 1, is_number)) return nn::TensorRole::projection;
  return std::nullopt;
}

std::optional<int64_t> block_of(std::string_view name) {
  const std::vector<std::string_view> words = split_at_dots(name);
  const auto word = std::ranges::find_if(words, is_number);
  int64_t number = 0;
  if (word == words.end() || std::from_chars(word->data(), word->data() + word->size(), number).ec != std::errc())
    return {};
  return number;
}

std::string group_by_name(std::string_view layer) {
  using Group = std::array<std::string_view, 3>;
  constexpr std::array<Group, 8> kGroups{{{"q_proj", "k_proj", "v_proj"},
                                          {"gate_proj", "up_proj"},
                                          {"to_q", "to_k", "to_v"},
                                          {"add_q_proj", "add_k_proj", "add_v_proj"},
                                          {"wq", "wk", "wv"},
                                          {"w1", "w3"},
                                          {"in_proj_qkv", "in_proj_z"},
                                          {"q_a_proj", "kv_a_proj_with_mqa"}}};
  const size_t last_word = layer.rfind('.') + 1;
  for (const Group& group : kGroups) {
    if (std::ranges::count(group, layer.substr(last_word)) > 0) return cat(layer.substr(0, last_word), group[0]);
  }
  return std::string(layer);
}

// Some releases of transformers saved "language_model." several times over.
std::string text_root(const io::Checkpoint& checkpoint) {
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
bool is_unused_by_text(std::string_view name) {
  constexpr std::array kBeginnings{"visual.", "vision_tower.", "vision_model.", "multi_modal_projector.",
                                   "mtp.",    "v_head."};
  const std::string_view rest = name.substr(wrappers_of(name).size());
  return name.find("rotary_emb.") != std::string_view::npos ||
         std::ranges::any_of(kBeginnings, [&](const char* beginning) { return rest.starts_with(beginning); });
}

}  // namespace halfbyte::models
