// How a run samples: what the user asks for, over what the model and its adapters declare, over the defaults.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "jobs/h3/sample/resident_denoiser.h"
#include "jobs/h3/sample/source.h"
#include "runtime/diffusion/sampler.h"
#include "runtime/diffusion/step_cache.h"

namespace halfbyte::jobs {

/// What the user asks for; `resolve_sampling` fills in what is absent. Tensors may be of any numeric type and on any
/// device.
struct SampleRequest {
  int64_t width = 1344;
  int64_t height = 768;
  int64_t frames = 124;            ///< rounded up to 17n + 5
  std::optional<int64_t> steps{};  ///< model calls
  uint64_t seed = 0;
  std::optional<runtime::Sampler> sampler{};
  std::optional<runtime::Schedule> schedule{};
  std::optional<std::vector<double>> sigmas{};  ///< noise levels before the shift, in place of a schedule
  std::optional<double> shift_video{};
  std::optional<double> shift_audio{};
  std::string preset{};                  ///< one of `preset_names`
  std::optional<SparseMethod> sparse{};  ///< absent for what the model was trained with
  std::optional<double> sol_tau{};
  std::optional<double> vsa_sparsity{};
  std::optional<double> step_cache{};  ///< its threshold
  bool fast = false;                   ///< every speed-up that suits the model and the device

  Tensor text{};                            ///< [rows, width], perhaps in a batch of one; random if absent
  Tensor text_tags{};                       ///< 1 for text and 0 for a picture's rows; all 1 if absent
  int64_t text_tokens = 100;                ///< rows of random text
  std::vector<h3::Condition> conditions{};  ///< clean latents
  bool audit = false;                       ///< see `Audit`
  Source source{};
  double strength = 1;  ///< the noise level, before the shift, from which the source is sampled

  /// A pipeline sets these two. What its folder declares comes after what the denoiser and its own folder do.
  std::string pipeline_folder{};
  int64_t pixels_per_latent = h3::kPixelsPerLatent;
  /// Only a trace's case departs from the published values of these two.
  h3::SolRecipe sol{};
  runtime::StepCacheSettings cache{};

  h3::LatentSize size() const { return h3::latent_size(width, height, frames, pixels_per_latent); }
};

/// All that decides how noise becomes latents.
struct Sampling {
  runtime::Sampler sampler = runtime::Sampler::euler;
  std::optional<runtime::Schedule> schedule{};  ///< absent if the levels were given or declared
  std::vector<double> levels{};                 ///< one for each step, before the shift
  runtime::Shifts shifts{};
  AttentionMode attention = AttentionMode::exact;
  h3::SparseRecipe sparse{};
  std::optional<runtime::StepCacheSettings> step_cache{};
  std::vector<std::string> notes{};  ///< for the user: what was taken from where, and what `fast` turned on

  int64_t steps() const { return std::ssize(levels); }
};

constexpr int64_t kDefaultSteps = 20;

std::vector<std::string> preset_names();

/// For a run of `rows` rows. Throws if the request contradicts itself or the model, or if a FastH3 model's schedule is
/// unknown.
Sampling resolve_sampling(ResidentDenoiser& resident, const SampleRequest& request, int64_t rows);

}  // namespace halfbyte::jobs
