#pragma once

#include "halfbyte/load_options.h"
#include "jobs/run.h"

namespace halfbyte::api {

/// The public structs leave a choice open with an empty string.
inline std::optional<std::string> given(const std::string& word) {
  return word.empty() ? std::nullopt : std::optional(word);
}

inline jobs::Choices choices_of(const LoadOptions& options) {
  return {.device = given(options.device),
          .dtype = given(options.dtype),
          .precision = given(options.precision),
          .recipe = given(options.recipe),
          .kernels = given(options.kernels),
          .attention = given(options.attention),
          .layout = given(options.layout),
          .threads = options.threads,
          .qkv_order = given(options.qkv_order),
          .max_memory = given(options.max_memory),
          .fp8_cache = options.fp8_cache};
}

}  // namespace halfbyte::api
