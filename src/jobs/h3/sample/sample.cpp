#include "jobs/h3/sample/sample.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/error.h"
#include "core/out_of_memory.h"
#include "core/random.h"
#include "io/format_version.h"
#include "runtime/measure.h"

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

int64_t text_rows_of(const SampleRequest& request) {
  if (request.text) return request.text.rank() == 3 ? request.text.dim(1) : request.text.rows();
  require(request.text_tokens >= 1 && request.text_tokens <= kMostTextTokens,
          "the number of text tokens must be from 1 to ", kMostTextTokens, ", not ", request.text_tokens);
  return request.text_tokens;
}

io::SafetensorsFile open_latents(const std::string& path) {
  io::SafetensorsFile file(path);
  io::require_known_version(path, file.metadata(), kLatentsVersion);
  return file;
}

/// Latents are passed on, so this names the model and the LoRAs without saying where this machine keeps them.
Json full_settings(ResidentDenoiser& resident, const SampleReport& report) {
  const h3::Reader& model = resident.model().reader();
  Json settings = report.settings;
  for (const char* key : {"device", "dtype", "precision", "recipes", "kernels", "attention"})
    settings.set(key, report.run[key]);
  settings.set("model", file_name(model.checkpoint().path()));
  settings.set("qkv_order", name_of(model.layout().qkv_order));
  Json::Array loras = report.loras.array();
  for (size_t index = 0; index < loras.size(); ++index)
    loras[index].set("file", file_name(resident.model().adapters()[index].adapter->path()));
  settings.set("loras", loras);
  settings.set("halfbyte", HALFBYTE_VERSION);
  return settings;
}

void add_comparison(const FusionComparison& comparison, double seconds, Json& json) {
  const auto& [fusion, device, warmup_steps, baseline_seconds, video, audio] = comparison;
  const Json::Object keys{
      {"feature", fusion},
      {"warmup_steps", warmup_steps},
      {"device", device},
      {"resolution", Json::Array{json["width"], json["height"]}},
      {"baseline_seconds", baseline_seconds},
      {"candidate_seconds", seconds},
      {"improvement_percent", 100 * (baseline_seconds - seconds) / baseline_seconds},
      {"video_equal", video.is_equal},
      {"video_max_abs", video.max_abs},
      {"audio_equal", audio.is_equal},
      {"audio_max_abs", audio.max_abs},
      {"equal", video.is_equal && audio.is_equal},
      {"reference_checksums", Json::Object{{"video", video.reference_checksum}, {"audio", audio.reference_checksum}}},
      {"candidate_checksums", Json::Object{{"video", video.candidate_checksum}, {"audio", audio.candidate_checksum}}}};
  for (const auto& [key, value] : keys) json.set(key, value);
}

double share(int64_t part, int64_t whole) { return static_cast<double>(part) / static_cast<double>(whole); }

void probe_step(Context& ctx, const nn::Probe& probe, const models::LatentRows& rows, const h3::LatentSize& size) {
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

double SampleReport::seconds() const { return std::accumulate(step_seconds.begin(), step_seconds.end(), 0.0); }

Json SampleReport::to_json() const {
  const auto array = [](const auto& values) { return Json::Array(values.begin(), values.end()); };
  Json::Array guarded_stages;
  for (const GuardedStage& stage : guarded) guarded_stages.push_back(stage.to_json());
  Json json = settings;
  json.set("model", model);
  json.set("loras", loras);
  json.set("rows", plan.rows);
  json.set("plan", plan.to_json());
  json.set("peak_bytes", peak_bytes);
  json.set("setup_seconds", setup_seconds);
  json.set("step_seconds", array(step_seconds));
  json.set("seconds", seconds());
  json.set("sparse", h3::sparse_name(sparse));
  json.set("density", density);
  json.set("step_density", array(step_density));
  json.set("cached_steps", array(cached_steps));
  json.set("guarded", guarded_stages);
  if (audit) json.set("audit", audit->to_json());
  json.set("run", run);
  if (comparison) add_comparison(*comparison, seconds(), json);
  return json;
}

Sampling sampling_of(ResidentDenoiser& resident, const SampleRequest& request) {
  return resolve_sampling(resident, request,
                          h3::packed_rows(text_rows_of(request), request.conditions, request.size()));
}

Json settings_of(const SampleRequest& request, const Sampling& sampling) {
  Json::Array conditions;
  for (const h3::Condition& condition : request.conditions) conditions.emplace_back(kind_of(condition));
  Json settings = Json::Object{{"width", request.width},
                               {"height", request.height},
                               {"frames", h3::align_frames(request.frames)},
                               {"steps", sampling.steps()},
                               {"seed", request.seed},
                               {"sampler", name_of(sampling.sampler)},
                               {"schedule", sampling.schedule ? name_of(*sampling.schedule) : "sigmas"},
                               {"shift_video", sampling.shifts.video},
                               {"shift_audio", sampling.shifts.audio},
                               {"text", request.text ? "given" : "random"},
                               {"text_tokens", text_rows_of(request)},
                               {"conditions", conditions}};
  const h3::SparseRecipe& sparse = sampling.sparse;
  if (!sampling.schedule) settings.set("sigmas", Json::Array(sampling.levels.begin(), sampling.levels.end()));
  if (sparse.method != SparseMethod::none) settings.set("sparse", h3::sparse_name(sparse.method));
  if (sparse.method == SparseMethod::sol) settings.set("sol_tau", sparse.tau);
  if (sparse.method == SparseMethod::vsa) settings.set("vsa_sparsity", sparse.vsa_sparsity);
  if (sampling.step_cache) settings.set("step_cache", sampling.step_cache->threshold);
  if (request.strength != 1) settings.set("strength", request.strength);
  if (request.fast) settings.set("attention", name_of(sampling.attention));
  return settings;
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
  const h3::LatentSize size = request.size();
  const Sampling sampling = sampling_of(resident, request);

  const Random random(request.seed);
  const Tensor text =
      request.text ? request.text : random.fork("text").normal_tensor({request.text_tokens, config.text_width});
  h3::Prompt prompt = make_prompt(text, request.text_tags, request.conditions, config);
  plan_run(resident, {prompt.text_tags, prompt.conditions, size}, prompt.text, sampling);
  for (size_t index = 0; index < prompt.conditions.size(); ++index) {
    if (const Tensor& video = prompt.conditions[index].latents.video)
      add_condition_noise(video, random.fork(cat("condition ", index)).normal_tensor(video.shape()));
  }
  const h3::Latents noise{random.fork("video").normal_tensor(size.video_shape(config.video_channels)),
                          random.fork("audio").normal_tensor(size.audio_shape(config.audio_channels))};
  return {prompt, noise, sampling, settings_of(request, sampling), request.audit, request.source};
}

MemoryPlan plan_run(ResidentDenoiser& resident, const h3::Packing& packing, const Tensor& text,
                    const Sampling& sampling, int64_t leaving_bytes, bool takes_parts) {
  const h3::Model& model = resident.model();
  const BlockSparsity sparsity = h3::sparsity_of(packing, sampling.sparse);
  return plan_memory(model,
                     {.rows = packing.rows(),
                      .text_rows = packing.segment(h3::Role::text).end,
                      .refines_text = !text || text.cols() == model.config().text_width,
                      .steps = sampling.steps(),
                      .attention = sampling.attention,
                      .sparse_blocks = sparsity ? sparsity.blocks(packing.rows()) : 0,
                      .has_step_cache = sampling.step_cache.has_value(),
                      .takes_parts = takes_parts},
                     resident.max_memory(), leaving_bytes);
}

MemoryPlan plan_job(ResidentDenoiser& resident, const SampleJob& job, const nn::Probe& probe) {
  const h3::Packing packing(job.prompt.text_tags, job.prompt.conditions, h3::size_of(job.noise));
  return plan_run(resident, packing, job.prompt.text, job.sampling, 0, probe.takes_parts());
}

MemoryPlan plan_request(ResidentDenoiser& resident, const SampleRequest& request, int64_t leaving_bytes) {
  const Sampling sampling = sampling_of(resident, request);
  const h3::Packing packing(std::vector(text_rows_of(request), h3::Tag::text), request.conditions, request.size());
  return plan_run(resident, packing, {}, sampling, leaving_bytes);
}

h3::Denoiser make_denoiser(ResidentDenoiser& resident, const SampleJob& job, const MemoryPlan& plan,
                           const models::Poll& poll) {
  apply_plan(resident.model(), plan, poll);
  return {resident.model(),
          h3::pack(job.prompt, h3::size_of(job.noise)),
          {job.sampling.attention, job.sampling.sparse, poll}};
}

SampleResult sample(ResidentDenoiser& resident, const SampleJob& job, const MemoryPlan& plan, const Progress& progress,
                    const nn::Probe& probe) try {
  Context& ctx = resident.ctx();
  const Sampling& sampling = job.sampling;
  const h3::LatentSize size = h3::size_of(job.noise);
  SampleReport report{.settings = job.settings, .sparse = sampling.sparse.method, .plan = plan};
  const models::Poll poll = [&] {
    if (progress) progress(std::ssize(report.step_seconds), sampling.steps());
  };
  runtime::SamplerRun run{sampling.sampler, sampling.shifts, runtime::make_sigmas(sampling.levels, sampling.shifts)};
  std::vector<float> video_sigmas;
  for (const runtime::Sigmas& sigmas : run.sigmas) video_sigmas.push_back(static_cast<float>(sigmas.video));
  probe(ctx, "sigmas", Tensor::from(video_sigmas));

  runtime::Stopwatch watch;
  h3::Denoiser denoiser = make_denoiser(resident, job, plan, poll);
  std::optional<runtime::StepCache> cache;
  if (sampling.step_cache) {
    const h3::Segment& audio = denoiser.packing().segment(h3::Role::audio);
    const Shape hidden{plan.rows, resident.model().config().hidden};
    run.cache = &cache.emplace(ctx, *sampling.step_cache, sampling.steps(), hidden, audio.begin, audio.end);
  }
  const models::LatentRows noise = h3::to_rows(job.noise);
  SourcedDenoiser sourced(denoiser, job.source, noise);
  sourced.prepare(std::span(run.sigmas).first(sampling.steps()));
  Audit audit(denoiser.packing().segments(), resident.may_change_recipes(), job.audit);
  report.setup_seconds = std::exchange(watch, {}).seconds();
  ctx.forget_uses();

  h3::PairCounts all;
  run.after_step = [&](int64_t step, const runtime::Trajectory& trajectory) {
    const h3::PairCounts pairs = denoiser.take_pair_counts();
    all.listed += pairs.listed;
    all.in_sparse += pairs.in_sparse;
    report.step_density.push_back(share(pairs.listed + pairs.in_dense, pairs.in_sparse + pairs.in_dense));
    if (job.on_estimate) job.on_estimate({step + 1, sampling.steps(), sourced.restored(trajectory.estimate()), size});
    report.step_seconds.push_back(watch.seconds());
    probe_step(ctx, probe.scope("step", step), trajectory.rows(), size);
    poll();
    watch = {};
  };
  const models::LatentRows clean = sourced.restored(
      denoise(ctx, sourced, run, sourced.start(run.sigmas[0]), probe.is_on() ? probe : nn::Probe(audit)));

  report.model = resident.describe();
  report.loras = resident.receipts();
  report.run = resident.describe_run();
  report.run.set("attention", name_of(sampling.attention));
  report.peak_bytes = resident.meter().bytes_in_use(plan, bytes_held(resident.model()));
  if (all.in_sparse > 0) report.density = share(all.listed, all.in_sparse);
  if (cache) report.cached_steps = cache->hits();
  report.guarded = audit.guarded();
  if (job.audit) report.audit = audit.report();
  return {h3::from_rows(clean, size), full_settings(resident, report), report};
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
