// H3 latents from noise.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "jobs/h3/sample/audit.h"
#include "jobs/h3/sample/sampling.h"

namespace halfbyte::jobs {

/// The clean latents that a run expects after `step` of its `steps`, on the host.
struct Estimate {
  int64_t step;
  int64_t steps;
  models::LatentRows rows;
  h3::LatentSize size;
};
using EstimateSink = std::function<void(Estimate)>;

/// A run with nothing left to choose or to draw.
struct SampleJob {
  h3::Prompt prompt;
  h3::Latents noise;
  Sampling sampling;
  Json settings{};  ///< how it was asked for
  bool audit = false;
  Source source{};
  EstimateSink on_estimate{};
};

/// How a run with one fusion differed from the run without it.
struct FusionComparison {
  struct Stream {
    bool is_equal;
    double max_abs;
    std::string reference_checksum;
    std::string candidate_checksum;
  };

  std::string fusion;
  std::string device;
  int64_t warmup_steps;
  double baseline_seconds;
  Stream video;
  Stream audio;
};

struct SampleReport {
  Json settings{};  ///< the job's
  Json model{};
  Json loras{};
  Json run{};
  SparseMethod sparse = SparseMethod::none;
  MemoryPlan plan{};
  int64_t peak_bytes = 0;
  double setup_seconds = 0;
  std::vector<double> step_seconds{};
  /// Pairs of blocks computed, over those of dense attention: in the sparse calls (1 if there were none), and in all
  /// calls of each step.
  double density = 1;
  std::vector<double> step_density{};
  std::vector<int64_t> cached_steps{};
  std::vector<GuardedStage> guarded{};
  std::optional<AuditReport> audit{};
  std::optional<FusionComparison> comparison{};

  double seconds() const;
  Json to_json() const;
};

struct SampleResult {
  h3::Latents latents;
  Json settings;  ///< all that decided the latents
  SampleReport report;
};

Sampling sampling_of(ResidentDenoiser& resident, const SampleRequest& request);
/// Both, as reports and files give them.
Json settings_of(const SampleRequest& request, const Sampling& sampling);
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
/// An absent `text` counts as the text encoder's. `leaving_bytes` is `plan_memory`'s.
MemoryPlan plan_run(ResidentDenoiser& resident, const h3::Packing& packing, const Tensor& text,
                    const Sampling& sampling, int64_t leaving_bytes = 0, bool takes_parts = true);
MemoryPlan plan_job(ResidentDenoiser& resident, const SampleJob& job, const nn::Probe& probe = {});
/// Before there is a job, for `text_tokens` rows from the text encoder.
MemoryPlan plan_request(ResidentDenoiser& resident, const SampleRequest& request, int64_t leaving_bytes);

/// Loads what `plan` says, and gives the job's model calls.
h3::Denoiser make_denoiser(ResidentDenoiser& resident, const SampleJob& job, const MemoryPlan& plan,
                           const models::Poll& poll);

/// Loads what `plan` says and samples. `progress` gets the steps done, after every block and whenever else the run
/// can stop. Beside the denoiser's stages, the probe can read "sigmas", "step.N.video" and "step.N.audio".
/// A run that is probed has neither the guard nor the audit.
SampleResult sample(ResidentDenoiser& resident, const SampleJob& job, const MemoryPlan& plan,
                    const Progress& progress = {}, const nn::Probe& probe = {});

/// The plan that the runs of `compare_fusion` share: that without the fusion, which needs more.
/// Throws if the options, the checkpoint or the active LoRAs leave the fusion nothing to do.
MemoryPlan plan_comparison(ResidentDenoiser& resident, const SampleJob& job, std::string_view fusion);

/// Runs the first `warmup_steps` both ways, then the whole job with `fusion` off and with it on. The result is the
/// last run's. Its report has the `comparison`. `progress` counts the steps of all four runs.
SampleResult compare_fusion(ResidentDenoiser& resident, const SampleJob& job, std::string_view fusion,
                            int64_t warmup_steps, const Progress& progress = {});

/// Writes `video` and `audio`, with all that decided them and a `format_version` as metadata. The same run gives the
/// same bytes.
void save_latents(const std::string& path, const SampleResult& result);

}  // namespace halfbyte::jobs
