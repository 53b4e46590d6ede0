// H3 latents from noise.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "jobs/sample/resident_denoiser.h"
#include "models/h3/sampler.h"

namespace halfbyte::jobs {

/// What the user asks for. Tensors may be of any numeric type and on any device.
struct SampleRequest {
  int64_t width = 1344;
  int64_t height = 768;
  int64_t frames = 124;  ///< rounded up to 17n + 5
  int64_t steps = 20;    ///< model calls
  uint64_t seed = 0;
  h3::Sampler sampler = h3::Sampler::res_multistep;
  std::optional<h3::Schedule> schedule{};  ///< the sampler's usual one, if absent
  h3::Shifts shifts{};
  Tensor text{};                            ///< [rows, width], perhaps in a batch of one; random if absent
  Tensor text_tags{};                       ///< 1 for text and 0 for a picture's rows; all 1 if absent
  int64_t text_tokens = 100;                ///< rows of random text
  std::vector<h3::Condition> conditions{};  ///< clean latents
  bool audit = false;                       ///< see `Audit`
};

/// A run with nothing left to choose or to draw.
struct SampleJob {
  h3::Prompt prompt;
  h3::Latents noise;
  h3::Sampler sampler;
  h3::Shifts shifts;
  std::vector<h3::Sigmas> levels;
  Json settings{};  ///< how it was asked for
  bool audit = false;
};

struct SampleResult {
  h3::Latents latents;
  Json settings;  ///< all that decided the latents
  /// The job's settings, with `model`, `rows`, `loras`, `plan`, `peak_bytes`, `setup_seconds`, `step_seconds`, their
  /// sum `seconds`, `run`, the `guarded` layers and, if asked for, the `audit`.
  Json report;
};

/// What `request` decides, as reports and files give it.
Json settings_of(const SampleRequest& request);
/// The last part of a path: files that are passed on do not say where this machine keeps things.
std::string file_name(std::string path);
/// Mixes a little of `noise` into a visual condition, as the model expects. Both are f32 on the host.
void add_condition_noise(const Tensor& video, const Tensor& noise);

/// The text of a file with the tensor `text`, or with just one tensor, and perhaps `text_tags`.
void read_text(const std::string& path, SampleRequest& request);
/// The `video` and `audio` of a file, such as one that `save_latents` wrote.
h3::Latents read_latents(const std::string& path);
/// The settings that `save_latents` wrote beside them.
Json read_settings(const std::string& path);
/// Checked, in f32 on the host.
h3::Prompt make_prompt(const Tensor& text, const Tensor& text_tags, const std::vector<h3::Condition>& conditions,
                       const h3::Config& config);

/// Checks the request and that it fits in memory, then draws the noise, the random text, and the little noise that
/// visual conditions take. The draws depend on the seed alone, so every device starts from the same values.
SampleJob make_job(ResidentDenoiser& resident, const SampleRequest& request);
MemoryPlan plan_job(ResidentDenoiser& resident, const SampleJob& job);
/// The same before there is a job, for `text_tokens` rows from the text encoder. See `plan_memory`.
MemoryPlan plan_request(ResidentDenoiser& resident, const SampleRequest& request, int64_t leaving_bytes);

/// Loads what `plan` says and samples. `progress` gets the steps done, after every block and whenever else the run
/// can stop. Beside the denoiser's stages, the probe can read "sigmas", "step.N.video" and "step.N.audio".
/// A run that is probed has neither the guard nor the audit.
SampleResult sample(ResidentDenoiser& resident, const SampleJob& job, const MemoryPlan& plan,
                    const Progress& progress = {}, const nn::Probe& probe = {});

/// Writes `video` and `audio`, with all that decided them and a `format_version` as metadata. The same run gives the
/// same bytes.
void save_latents(const std::string& path, const SampleResult& result);

}  // namespace halfbyte::jobs
