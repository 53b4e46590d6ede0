#pragma once

#include <cstdint>

namespace halfbyte {

/// How the next token is chosen: the logits are divided by `temperature`, cut to the `top_k` likeliest tokens, cut
/// again to the fewest whose share of what is left reaches `top_p`, and one of those is drawn.
struct Sampling {
  double temperature = 0;  ///< 0 takes the likeliest token
  int64_t top_k = 0;       ///< 0 keeps all
  double top_p = 1;
  uint64_t seed = 0;
};

}  // namespace halfbyte
