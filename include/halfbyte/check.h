#pragma once

#include <string>

#include "halfbyte/error.h"
#include "halfbyte/load_options.h"

namespace halfbyte {

struct CheckResult {
  std::string first_divergence{};  ///< a stage's name; empty if there is none
  std::string report{};            ///< the JSON object that `halfbyte check --json` prints
};

/// Holds the path that `options` choose against the f32 reference, in every layer that `model` holds whole.
/// Bad input throws `Error`.
CheckResult check(const std::string& model, const LoadOptions& options = {});

}  // namespace halfbyte
