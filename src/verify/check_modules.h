#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/json.h"
#include "core/options.h"
#include "core/progress.h"
#include "formats/linear_weights.h"
#include "halfbyte/load_options.h"
#include "io/checkpoint.h"

namespace halfbyte::kernels {
class Backend;
}  // namespace halfbyte::kernels

namespace halfbyte::verify {

struct ModuleCheckOptions {
  std::vector<std::string> modules{};  ///< as `find_modules` takes them
  std::vector<int64_t> blocks{};       ///< likewise
  std::vector<int64_t> rows{1, 5, 8, 40, 64, 200, 600, 2048};
  Rank rank{};
  const kernels::Backend* kernels = nullptr;  ///< the set under test, in place of the chosen one
};

struct ModuleReport {
  std::string first_divergence{};  ///< empty if there is none
  std::string cause{};
  Json::Array stages{};
  Json::Array modules{};
  Rank rank{};
  KernelSet reference_kernels{};
  Json run{};

  Json to_json() const;
};

/// Runs merged FP4 layers on seeded random rows, by default in bf16 and w4a8 with e4m3-token, and holds
///   - every output against an f32 GEMM of the reference's codes,
///   - the merged GEMM against a loop over its partitions,
///   - each fused producer against the plain path on its own rows, and those rows against the reference's.
/// docs/guides/paroquant.md has the bounds, and docs/reference/reports.md the report's keys.
ModuleReport check_modules(const io::Checkpoint& checkpoint, const LoadOptions& asked,
                           const ModuleCheckOptions& options, const Progress& progress = {});

}  // namespace halfbyte::verify
