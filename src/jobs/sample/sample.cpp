#include "jobs/sample/sample.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "core/out_of_memory.h"
#include "core/random.h"
#include "io/format_version.h"
#include "jobs/measure.h"
#include "jobs/sample/audit.h"

namespace halfbyte::jobs {
namespace {

constexpr int64_t kMostTextTokens = 1 << 16;
constexpr int64_t kLatentsVersion = 1;

std::vector<h3::Tag> tags_of(const Tensor& text_tags, int64_t rows) {
  if (!text_tags) return std::vector<h3::Tag>(rows, h3::Tag::text);
  std::vector<h3::Tag> tags;
  for (const float tag : host_floats(text_tags, "text_tags").floats()) {
    require(tag == 0 || tag == 1, "text_tags holds ", tag, ", but a row of text is tagged 1, or 0 for a picture's");
    tags.push_back(tag == 0 ? h3::Tag::video : h3::Tag::text);
  }
  return tags;
}

MemoryPlan plan_run(ResidentDenoiser& resident, const Workload& workload, int64_t leaving_bytes = 0) {
  resident.model().reader().require_whole();
  return plan_memory(resident.model(), workload, resident.max_memory(), leaving_bytes);
}

Workload workload_of(const h3::Config& config, const h3::Prompt& prompt, const h3::LatentSize& size, int64_t steps) {
  return {.rows = h3::packed_rows(prompt.text.rows(), prompt.conditions, size),
          .text_rows = prompt.text.rows(),
          .refines_text = prompt.text.cols() == config.text_width,
          .steps = steps};
}

h3::Schedule schedule_of(const SampleRequest& request) {
  return request.schedule.value_or(h3::usual_schedule(request.sampler));
}

/// Throws for a request whose numbers are out of range.
std::vector<h3::Sigmas> levels_of(const SampleRequest& request) {
  require(request.text || (request.text_tokens >= 1 && request.text_tokens <= kMostTextTokens),
          "the number of text tokens must be from 1 to ", kMostTextTokens, ", not ", request.text_tokens);
  return h3::make_schedule(schedule_of(request), request.steps, request.shifts);
}

io::SafetensorsFile open_latents(const std::string& path) {
  io::SafetensorsFile file(path);
  io::require_known_version(path, file.metadata(), kLatentsVersion);
  return file;
}

/// Latents are passed on, so this names the model and the LoRAs without saying where this machine keeps them.
Json full_settings(const SampleJob& job, const Json& report) {
  Json settings = job.settings;
  for (const char* key : {"device", "dtype", "precision", "recipes", "kernels", "attention"})
    settings.set(key, report["run"][key]);
  settings.set("model", file_name(report["model"]["path"].string()));
  settings.set("qkv_order", report["model"]["qkv_order"]);
  Json::Array loras = report["loras"].array();
  for (Json& lora : loras) lora.set("file", file_name(lora["file"].string()));
  settings.set("loras", loras);
  settings.set("halfbyte", HALFBYTE_VERSION);
  return settings;
}

void require_finite(const h3::LatentRows& velocity, int64_t step) {
  const bool is_video_finite = h3::is_finite(velocity.video);
  require(is_video_finite && h3::is_finite(velocity.audio), "step ", step + 1, " gave NaN or infinity in the ",
          is_video_finite ? "audio" : "video",
          ". `halfbyte inspect --verify` finds damaged weights; a LoRA's strength or alpha may also be far too large");
}

void probe_step(Context& ctx, const nn::Probe& probe, const h3::LatentRows& rows, const h3::LatentSize& size) {
  if (!probe.wants("video") && !probe.wants("audio")) return;
  const h3::Latents latents = h3::from_rows(rows, size);
  probe(ctx, "video", latents.video);
  probe(ctx, "audio", latents.audio);
}

}  // namespace

std::string file_name(std::string path) {
  while (path.ends_with('/')) path.pop_back();
  return path.substr(path.rfind('/') + 1);
}

Json settings_of(const SampleRequest& request) {
  Json::Array conditions;
  for (const h3::Condition& condition : request.conditions) conditions.emplace_back(name_of(condition.kind));
  return Json::Object{{"width", request.width},
                      {"height", request.height},
                      {"frames", h3::align_frames(request.frames)},
                      {"steps", request.steps},
                      {"seed", request.seed},
                      {"sampler", name_of(request.sampler)},
                      {"schedule", name_of(schedule_of(request))},
                      {"shift_video", request.shifts.video},
                      {"shift_audio", request.shifts.audio},
                      {"text", request.text ? "given" : "random"},
                      {"text_tokens", request.text ? request.text.dim(request.text.rank() - 2) : request.text_tokens},
                      {"conditions", conditions}};
}

void add_condition_noise(const Tensor& video, const Tensor& noise) {
  require(noise.size() == video.size(), "a condition of ", video.shape(), " cannot take noise of ", noise.shape());
  auto* values = video.data<float>();
  const auto* draws = noise.data<float>();
  for (int64_t i = 0; i < video.size(); ++i)
    values[i] = h3::kVisualConditionTime * values[i] + (1 - h3::kVisualConditionTime) * draws[i];
}

void read_text(const std::string& path, SampleRequest& request) {
  const io::SafetensorsFile file(path);
  const bool has_tags = file.find("text_tags") != nullptr;
  const bool is_lone = file.entries().size() == 1 && !has_tags;
  require(is_lone || file.find("text") != nullptr, path, " has no tensor named 'text' among its ",
          file.entries().size());
  request.text = host_floats(file.tensor(is_lone ? file.entries()[0].name : "text"), path);
  if (has_tags) request.text_tags = host_floats(file.tensor("text_tags"), path);
}

Json read_settings(const std::string& path) {
  const io::SafetensorsFile file = open_latents(path);
  Json settings = Json::Object{};
  for (const auto& [key, text] : file.metadata()) {
    if (key == "format_version") continue;
    try {
      settings.set(key, key == "prompt" ? Json(text) : Json::parse(text, path));
    } catch (const Error&) {
      settings.set(key, text);  // strings are stored without quotes
    }
  }
  return settings;
}

h3::Latents read_latents(const std::string& path) {
  const io::SafetensorsFile file = open_latents(path);
  const auto read = [&](const char* name) {
    return file.find(name) == nullptr ? Tensor() : host_floats(file.tensor(name), cat(path, ": ", name));
  };
  h3::Latents latents{read("video"), read("audio")};
  require(latents.video || latents.audio, path, " has no tensor named 'video' or 'audio'");
  return latents;
}

h3::Prompt make_prompt(const Tensor& text, const Tensor& text_tags, const std::vector<h3::Condition>& conditions,
                       const h3::Config& config) {
  h3::Prompt prompt{host_floats(text, "the text"), {}, conditions};
  if (text.rank() == 3 && text.dim(0) == 1) prompt.text = prompt.text.reshape({text.dim(1), text.dim(2)});
  prompt.text_tags = tags_of(text_tags, prompt.text.rows());
  for (h3::Condition& condition : prompt.conditions) {
    for (Tensor* stream : {&condition.latents.video, &condition.latents.audio}) {
      if (*stream) *stream = host_floats(*stream, "a condition");
    }
  }
  h3::check_prompt(prompt, config);
  return prompt;
}

SampleJob make_job(ResidentDenoiser& resident, const SampleRequest& request) {
  const h3::Config& config = resident.model().config();
  const h3::LatentSize size = h3::latent_size(request.width, request.height, request.frames);
  const std::vector<h3::Sigmas> levels = levels_of(request);

  const Random random(request.seed);
  const Tensor text =
      request.text ? request.text : random.fork("text").normal_tensor({request.text_tokens, config.text_width});
  h3::Prompt prompt = make_prompt(text, request.text_tags, request.conditions, config);
  plan_run(resident, workload_of(config, prompt, size, request.steps));
  for (size_t index = 0; index < prompt.conditions.size(); ++index) {
    if (const Tensor& video = prompt.conditions[index].latents.video)
      add_condition_noise(video, random.fork(cat("condition ", index)).normal_tensor(video.shape()));
  }
  const h3::Latents noise{random.fork("video").normal_tensor(size.video_shape(config.video_channels)),
                          random.fork("audio").normal_tensor(size.audio_shape(config.audio_channels))};
  return {prompt, noise, request.sampler, request.shifts, levels, settings_of(request), request.audit};
}

MemoryPlan plan_job(ResidentDenoiser& resident, const SampleJob& job) {
  return plan_run(
      resident, workload_of(resident.model().config(), job.prompt, h3::size_of(job.noise), std::ssize(job.levels) - 1));
}

MemoryPlan plan_request(ResidentDenoiser& resident, const SampleRequest& request, int64_t leaving_bytes) {
  const h3::LatentSize size = h3::latent_size(request.width, request.height, request.frames);
  const int64_t steps = std::ssize(levels_of(request)) - 1;
  const int64_t rows = h3::packed_rows(request.text_tokens, request.conditions, size);
  return plan_run(resident, {rows, request.text_tokens, true, steps}, leaving_bytes);
}

SampleResult sample(ResidentDenoiser& resident, const SampleJob& job, const MemoryPlan& plan, const Progress& progress,
                    const nn::Probe& probe) try {
  Context& ctx = resident.ctx();
  const int64_t steps = std::ssize(job.levels) - 1;
  const h3::LatentSize size = h3::size_of(job.noise);
  std::vector<double> step_seconds;
  const h3::Poll poll = [&] {
    if (progress) progress(std::ssize(step_seconds), steps);
  };
  std::vector<float> sigmas;
  for (const h3::Sigmas& level : job.levels) sigmas.push_back(static_cast<float>(level.video));
  probe(ctx, "sigmas", Tensor::from(sigmas));

  const Stopwatch setup;
  apply_plan(resident.model(), plan, poll);
  h3::Denoiser denoiser(resident.model(), job.prompt, size, {job.levels.begin(), job.levels.end() - 1}, poll);
  h3::Trajectory trajectory(job.sampler, job.levels, job.shifts, h3::to_rows(job.noise));
  Audit audit(h3::Packing(job.prompt.text_tags, job.prompt.conditions, size).segments(), resident.may_change_recipes(),
              job.audit);
  const double setup_seconds = setup.seconds();
  ctx.forget_uses();
  for (int64_t step = 0; step < steps; ++step) {
    const Stopwatch watch;
    const h3::LatentRows velocity =
        denoiser.velocity(trajectory.rows(), step, probe.is_on() ? probe : nn::Probe(audit));
    audit.end_first_step();
    require_finite(velocity, step);
    trajectory.advance(velocity);
    step_seconds.push_back(watch.seconds());
    probe_step(ctx, probe.scope("step", step), trajectory.rows(), size);
    poll();
  }

  Json report = job.settings;
  report.set("model", resident.describe());
  report.set("loras", resident.receipts());
  report.set("rows", plan.rows);
  report.set("plan", plan.to_json());
  report.set("peak_bytes", resident.meter().bytes_in_use(resident.model(), plan));
  report.set("setup_seconds", setup_seconds);
  report.set("step_seconds", Json::Array(step_seconds.begin(), step_seconds.end()));
  report.set("seconds", std::accumulate(step_seconds.begin(), step_seconds.end(), 0.0));
  report.set("guarded", audit.guarded());
  if (job.audit) report.set("audit", audit.report());
  report.set("run", resident.describe_run());
  return {h3::from_rows(trajectory.rows(), size), full_settings(job, report), report};
} catch (const OutOfMemory& shortage) {
  shortage.advise(resident.ctx().arena(), "Ask for a smaller or shorter clip, or stream more blocks with --max-memory");
}

void save_latents(const std::string& path, const SampleResult& result) {
  io::Metadata metadata = io::with_format_version({}, kLatentsVersion);
  for (const auto& [key, value] : result.settings.object())
    metadata[key] = value.is_string() ? value.string() : value.dump();
  io::write_safetensors(path, {{"video", result.latents.video}, {"audio", result.latents.audio}}, metadata);
}

}  // namespace halfbyte::jobs
