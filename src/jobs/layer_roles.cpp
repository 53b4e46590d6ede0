#include "jobs/layer_roles.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <vector>

#include "core/error.h"

namespace halfbyte::jobs {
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

}  // namespace

LayerRole role_of(std::string_view layer) {
  const std::vector<std::string_view> words = split_at_dots(layer);
  if (std::any_of(words.begin(), words.end() - 1, is_sensitive)) return LayerRole::sensitive;
  if (is_one_of(words.back(), {"embed_tokens", "embed", "tok_embeddings", "word_embeddings", "wte"}))
    return LayerRole::embedding;
  if (is_one_of(words.back(), {"lm_head", "head"})) return LayerRole::head;
  if (is_sensitive(words.back())) return LayerRole::sensitive;
  return std::any_of(words.begin(), words.end() - 1, is_number) ? LayerRole::in_block : LayerRole::outside;
}

std::optional<int64_t> block_of(std::string_view layer) {
  const std::vector<std::string_view> words = split_at_dots(layer);
  const auto word = std::ranges::find_if(words, is_number);
  int64_t number = 0;
  if (word == words.end() || std::from_chars(word->data(), word->data() + word->size(), number).ec != std::errc())
    return {};
  return number;
}

std::string fusion_group_of(std::string_view layer) {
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

}  // namespace halfbyte::jobs
