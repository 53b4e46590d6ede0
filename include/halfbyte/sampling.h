#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

namespace halfbyte {

/// How the next token is chosen: the logits are divided by `temperature`, cut to the `top_k` most probable tokens,
/// cut again to the fewest whose share of what is left reaches `top_p`, and one of those is drawn.
/// What is left open follows the model's generation_config.json, whose other rules apply as in transformers.
struct Sampling {
  std::optional<double> temperature{};  ///< 0 is greedy decoding
  std::optional<int64_t> top_k{};       ///< 0 keeps all
  std::optional<double> top_p{};
  uint64_t seed = 0;
  /// Before the temperature, the logit of each token in the prompt or the answer so far is divided by this, or
  /// multiplied if it is negative.
  std::optional<double> repetition_penalty{};
  std::optional<double> min_p{};  ///< after top-p, drops the tokens less likely than this share of the likeliest
  /// -2 to 2. Subtracted from the logit of each token in the answer so far: once, and once for each time it stands
  /// there.
  double presence_penalty = 0;
  double frequency_penalty = 0;
};

/// Natural logarithms of the model's own probabilities, before any bias, penalty or temperature.
struct TokenLogprobs {
  int32_t id = 0;
  float logprob = 0;
  std::vector<std::pair<int32_t, float>> top{};  ///< the likeliest tokens at that place, in order
};

}  // namespace halfbyte
