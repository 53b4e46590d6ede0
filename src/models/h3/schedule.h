// What adapters, checkpoints and pipeline folders declare about sampling.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "models/diffusion_model.h"

namespace halfbyte::io {
class Checkpoint;
class LoraSettings;
}  // namespace halfbyte::io

namespace halfbyte::models::h3 {

/// The settings that one file declares. The others are absent.
struct DeclaredSampling {
  std::string source{};
  std::vector<double> levels{};  ///< one for each step, before the shift, falling within (0, 1]
  std::optional<int64_t> steps{};
  std::optional<double> shift_video{};
  std::optional<double> shift_audio{};
  std::optional<double> vsa_sparsity{};
  std::string unsupported_scheduler{};  ///< a message, if it names one that none of our samplers is
};

/// FastH3's releases. Each one's `source` is its name for `--preset`.
std::vector<DeclaredSampling> sampling_presets();

/// `heads` is the size of an adapter's PDD banks, or 0. Throws, naming it, for a setting that cannot be followed.
DeclaredSampling declared_sampling(const io::LoraSettings& settings, int64_t heads = 0);

/// These two give their sources in order of precedence: a checkpoint's header, then for its folder or the one above
/// `fastvideo_inference.json`, the schedulers' configs and the index.
std::vector<DeclaredSampling> declared_by_checkpoint(const io::Checkpoint& checkpoint);
std::vector<DeclaredSampling> declared_by_folder(const std::string& folder);

/// True if `folder` has an index or `fastvideo_inference.json`.
bool declares_sampling(const std::string& folder);

/// Adds what `source` declares to the header of a copy, which may leave the folder behind.
void keep_declared_sampling(const io::Checkpoint& source, std::map<std::string, std::string>& header);

}  // namespace halfbyte::models::h3
