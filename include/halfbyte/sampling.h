#pragma once

#include <cstdint>
#include <optional>

namespace halfbyte {

/// How the next token is chosen: the logits are divided by `temperature`, cut to the `top_k` most probable tokens,
/// cut again to the fewest whose share of what is left reaches `top_p`, and one of those is drawn.
/// What is left open follows the model's generation_config.json, whose other rules apply as in transformers.
struct Sampling {
  std::optional<double> temperature{};  ///< 0 is greedy decoding
  std::optional<int64_t> top_k{};       ///< 0 keeps all
  std::optional<double> top_p{};
  uint64_t seed = 0;
  /// Before all else, the logit of each token in the prompt or the answer so far is divided by this, or multiplied if
  /// it is negative.
  std::optional<double> repetition_penalty{};
};

}  // namespace halfbyte
