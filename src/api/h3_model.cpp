#include "halfbyte/h3_model.h"

#include <filesystem>
#include <mutex>

#include "halfbyte/train.h"
#include "io/staging.h"
#include "jobs/h3/sample/sample.h"
#include "jobs/h3/train/probe.h"
#include "models/family.h"
#include "runtime/options.h"

namespace halfbyte {
namespace {

namespace h3 = models::h3;

jobs::SampleRequest request_of(const H3SampleOptions& options) {
  jobs::SampleRequest request{.width = options.width,
                              .height = options.height,
                              .frames = options.frames,
                              .seed = options.seed,
                              .preset = options.preset,
                              .sparse = h3::parse_sparse(options.sparse),
                              .sol_tau = options.sol_tau,
                              .vsa_sparsity = options.vsa_sparsity,
                              .step_cache = options.step_cache,
                              .fast = options.fast,
                              .text_tokens = options.text_tokens,
                              .audit = options.audit};
  if (options.steps != 0) request.steps = options.steps;
  if (!options.sampler.empty()) request.sampler = runtime::parse_sampler(options.sampler);
  if (!options.schedule.empty()) request.schedule = runtime::parse_schedule(options.schedule);
  if (!options.sigmas.empty()) request.sigmas = options.sigmas;
  if (options.shift_video != 0) request.shift_video = options.shift_video;
  if (options.shift_audio != 0) request.shift_audio = options.shift_audio;
  if (!options.text.empty()) jobs::read_text(options.text, request);
  return request;
}

}  // namespace

struct H3Model::State {
  State(const std::string& path, const LoadOptions& options)
      : resident(runtime::open_checkpoint(path, options), options) {}

  jobs::ResidentDenoiser resident;
  std::recursive_mutex turn;  ///< a callback may call the model
};

H3Model::H3Model(const std::string& path, const LoadOptions& options)
    : state_(std::make_unique<State>(path, options)) {}

H3Model::H3Model(H3Model&& other) noexcept = default;
H3Model& H3Model::operator=(H3Model&& other) noexcept = default;
H3Model::~H3Model() = default;

std::string H3Model::load_lora(const std::string& path, const LoraOptions& options) {
  const std::lock_guard lock(state_->turn);
  h3::AdapterOptions binding{.alpha = options.alpha, .time_grid = options.time_grid};
  if (!options.qkv_order.empty()) binding.qkv_order = io::parse_qkv_order(options.qkv_order);
  const std::string name = options.name.empty() ? std::filesystem::path(path).stem().string() : options.name;
  return state_->resident.load_lora(name, path, options.strength, binding).dump();
}

void H3Model::set_loras(const std::vector<std::pair<std::string, double>>& strengths) {
  const std::lock_guard lock(state_->turn);
  state_->resident.set_loras(strengths);
}

H3Latents H3Model::sample(const H3SampleOptions& options) {
  const std::lock_guard lock(state_->turn);
  jobs::ResidentDenoiser& resident = state_->resident;
  std::vector<std::string> inputs = resident.files();
  inputs.push_back(options.text);
  if (!options.output.empty()) io::require_writable(options.output, inputs);
  const jobs::SampleJob job = jobs::make_job(resident, request_of(options));
  int64_t reported = 0;
  const auto on_block = [&](int64_t done, int64_t total) {
    if (options.progress && std::exchange(reported, done) != done) options.progress(done, total);
  };
  const jobs::SampleResult result = jobs::sample(resident, job, jobs::plan_job(resident, job), on_block);
  if (!options.output.empty()) jobs::save_latents(options.output, result);
  const auto& [video, audio] = result.latents;
  return {video.floats(), video.shape(), audio.floats(), audio.shape(), result.report.to_json().dump()};
}

TrainingProbeResult probe_training(const std::string& model, const LoadOptions& options,
                                   const TrainingProbeOptions& probe) {
  const jobs::ProbeReport report = jobs::probe_training(runtime::open_checkpoint(model, options, io::Shards::some),
                                                        options, {probe.output, probe.block, probe.seed});
  return {report.passed, report.json.dump()};
}

}  // namespace halfbyte
