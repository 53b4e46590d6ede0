// Execution order from stage names, for traces that do not record it.
#include <algorithm>
#include <array>
#include <tuple>

#include "io/trace_source.h"

namespace halfbyte::io {
namespace {

constexpr std::string_view kDigits = "0123456789";
constexpr std::string_view kNumbered = "N";
constexpr std::string_view kUnknown = "?";

constexpr auto kModelOrder = std::to_array<std::string_view>(
    {"input_ids",        "position_ids",     "timesteps",      "segments", "adaln_rows", "sigmas",
     "embedded",         "streams",          "hidden",         "weight",   kNumbered,    "y",
     "act_global_scale", "act_block_scales", "act_values",     kUnknown,   "head_in",    "norm",
     "logits",           "velocity.video",   "velocity.audio", "video",    "audio"});
constexpr auto kBlockOrder = std::to_array<std::string_view>({"attn_in",
                                                              "norm1",
                                                              "qkv",
                                                              "qkvz",
                                                              "q",
                                                              "k",
                                                              "v",
                                                              "kv",
                                                              "compressed_kv",
                                                              "index_k",
                                                              "index_scores",
                                                              "index_choices",
                                                              "index_mask",
                                                              "attn_out",
                                                              "attn_unrotated",
                                                              "wo_a",
                                                              "wo_b",
                                                              "moe_in",
                                                              "expert_choices",
                                                              "router",
                                                              "moe_out",
                                                              "mixed",
                                                              "attention",
                                                              "delta",
                                                              "gated",
                                                              "attention_out",
                                                              "post_attention",
                                                              "norm2",
                                                              "fc1",
                                                              "activated",
                                                              "fc2",
                                                              kUnknown,
                                                              "out",
                                                              "video",
                                                              "audio"});

template <class Order>
int64_t place_in(const Order& order, std::string_view name) {
  const auto found = std::ranges::find(order, name);
  return (found != order.end() ? found : std::ranges::find(order, kUnknown)) - order.begin();
}

// Pads each number with zeros, so that text order is numeric order.
std::string padded(std::string_view name) {
  constexpr size_t kWidth = 20;
  std::string text;
  while (!name.empty()) {
    const size_t digits = std::min(name.find_first_not_of(kDigits), name.size());
    if (digits > 0) text.append(kWidth - std::min(digits, kWidth), '0');
    const size_t taken = std::max<size_t>(digits, 1);
    text += name.substr(0, taken);
    name.remove_prefix(taken);
  }
  return text;
}

std::tuple<int64_t, std::string, int64_t, std::string, std::string_view> sort_key(std::string_view name) {
  const size_t dot = name.rfind('.');
  const std::string_view block = dot == std::string_view::npos ? "" : name.substr(0, dot);
  const bool is_in_block = !block.empty() && kDigits.find(block.back()) != std::string_view::npos;
  if (!is_in_block) return {place_in(kModelOrder, name), "", place_in(kBlockOrder, name), padded(name), name};
  return {place_in(kModelOrder, kNumbered), padded(block), place_in(kBlockOrder, name.substr(dot + 1)), padded(name),
          name};
}

}  // namespace

bool runs_before(std::string_view first, std::string_view second) { return sort_key(first) < sort_key(second); }

}  // namespace halfbyte::io
