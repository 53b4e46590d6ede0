#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "formats/linear_weights.h"
#include "io/checkpoint.h"
#include "jobs/run.h"

namespace halfbyte::kernels {
class Backend;
}  // namespace halfbyte::kernels

namespace halfbyte::jobs {

struct ModuleCheckOptions {
  std::vector<std::string> modules{};  ///< as `models::find_modules` takes them
  std::vector<int64_t> blocks{};       ///< likewise
  std::vector<int64_t> rows{1, 5, 8, 40, 64, 200, 600, 2048};
  Rank rank{};
  const kernels::Backend* kernels = nullptr;  ///< the set under test, in place of the chosen one
};

/// Runs merged FP4 layers on seeded random rows, by default in bf16 and w4a8 with e4m3-token, and holds
///   - every output against an f32 product of the reference's codes,
///   - the merged product against a loop over its partitions,
///   - each fused producer against the plain path on its own rows, and those rows against the reference's.
/// docs/paroquant.md has the bounds and the report's keys.
Json check_modules(const io::Checkpoint& checkpoint, const Choices& choices, const ModuleCheckOptions& options,
                   const Progress& progress = {});

}  // namespace halfbyte::jobs
