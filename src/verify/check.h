#pragma once

#include <optional>

#include "models/family.h"
#include "verify/report.h"

namespace halfbyte::kernels {
class Backend;
}  // namespace halfbyte::kernels

namespace halfbyte::verify {

struct CheckOptions {
  /// Inclusive. Without them, every layer that the checkpoint holds.
  std::optional<int64_t> first_layer{};
  std::optional<int64_t> last_layer{};
  int64_t rows = 160;                ///< more than one tile of any kernel, and no whole number of them
  std::vector<int32_t> token_ids{};  ///< in place of `rows` random ones, for a family that takes tokens
  /// For a video model. Absent for what it was trained with.
  std::optional<SparseMethod> sparse{};
  std::vector<std::pair<std::string, double>> loras{};  ///< files and strengths, likewise

  const kernels::Backend* kernels = nullptr;  ///< the set under test, in place of the chosen one
  const models::Family* family = nullptr;     ///< in place of the checkpoint's own
};

/// Runs each layer as `asked` on seeded random rows, and holds every stage against f32 on the CPU. Each layer is
/// read by itself, so the checkpoint may be partial.
Report check(const io::Checkpoint& checkpoint, const LoadOptions& asked, const CheckOptions& options = {},
             const Progress& progress = {});

/// The CPU kernels that share the least with those under test.
KernelSet other_kernels(const Options& tested);

}  // namespace halfbyte::verify
