#pragma once

#include <optional>

#include "io/checkpoint.h"
#include "jobs/run.h"
#include "kernels/block_sparse.h"

namespace halfbyte::kernels {
class Backend;
}  // namespace halfbyte::kernels

namespace halfbyte::jobs {

struct CheckOptions {
  /// Inclusive. Without them, every layer that the checkpoint holds.
  std::optional<int64_t> first_layer{};
  std::optional<int64_t> last_layer{};
  int64_t rows = 160;                         ///< more than one tile of any kernel, and no whole number of them
  const kernels::Backend* kernels = nullptr;  ///< the set under test, in place of the chosen one
  std::vector<int32_t> token_ids{};           ///< for DeepSeek-V4, in place of `rows` random ones
  /// For H3; absent for what the model was trained with. The reference takes the blocks that the fast path chose.
  std::optional<SparseMethod> sparse{};
};

/// Runs each layer as `choices` say on seeded random rows, and holds every stage against f32 on the CPU. One layer
/// is in memory at a time, so the checkpoint may be partial. The report is `diff`'s, with `layers` and `run`.
Json check(const io::Checkpoint& checkpoint, const Choices& choices, const CheckOptions& options = {},
           const Progress& progress = {});

/// The layers that `options` ask for, all of which must be among those `held` by the checkpoint at `path`.
std::vector<int64_t> chosen_layers(const std::vector<int64_t>& held, const CheckOptions& options,
                                   const std::string& path);
/// Where the calls end that take `rows` rows through a language model. Decoding has kernels of its own, so the last
/// rows go one at a time.
std::vector<int64_t> call_ends(int64_t rows);
/// CPU kernels that share the least with those under test.
KernelSet other_kernels(const Options& tested);

}  // namespace halfbyte::jobs
