// The cases of `trace` for H3:
//   "h3", the denoiser. options.kind is "forward" for one model call, "sample" for a run from given noise, "capture"
//   for
//       one block on given hidden rows, or "train_block" for steps of training on one.
//   "h3-video-vae" and "h3-audio-vae". options.op is "decode" or "encode".
//   "h3-text", the text encoder on given ids and pictures.
//   "h3-pipeline", from a prompt and given noise to latents, frames and samples.
#include <set>

#include "core/error.h"
#include "jobs/h3/sample/sample.h"
#include "jobs/h3/train/block_trainer.h"
#include "jobs/h3/video/pipeline.h"
#include "jobs/trace.h"
#include "models/h3_vae/audio_layers.h"
#include "models/h3_vae/audio_vae.h"
#include "models/h3_vae/video_vae.h"

namespace halfbyte::jobs {
namespace {

const Json::Array& list_or_none(const Json& list) {
  static const Json::Array kNone;
  return list.is_null() ? kNone : list.array();
}

Tensor optional_input(const TraceCase& job, const std::string& name) {
  return job.open_inputs().find(name) != nullptr ? job.input(name) : Tensor();
}

void load_loras(const TraceCase& job, ResidentDenoiser& resident) {
  for (const Json& lora : list_or_none(job.options()["loras"])) {
    h3::AdapterOptions options;
    if (!lora["alpha"].is_null()) options.alpha = lora["alpha"].number();
    if (!lora["qkv_order"].is_null()) options.qkv_order = io::parse_qkv_order(lora["qkv_order"].string());
    const std::string grid = lora["time_grid"].string_or(job.options()["time_grid"].string_or(""));
    if (!grid.empty()) options.time_grid = job.path(grid);
    resident.load_lora(cat(resident.loras().size()), job.path(lora.at("file").string()), lora["strength"].number_or(1),
                       options);
  }
}

/// `schedule` is a name, or 1000 x each noise level.
SampleRequest read_sample_options(const Json& options) {
  SampleRequest request{.preset = options["preset"].string_or("")};
  if (!options["steps"].is_null()) request.steps = options["steps"].integer();
  if (!options["sampler"].is_null()) request.sampler = runtime::parse_sampler(options["sampler"].string());
  if (const Json& schedule = options["schedule"]; schedule.is_array()) {
    std::vector<double>& levels = request.sigmas.emplace();
    for (const Json& thousandths : schedule.array()) levels.push_back(thousandths.number() / 1000);
  } else if (!schedule.is_null()) {
    request.schedule = runtime::parse_schedule(schedule.string());
  }
  for (const auto& [key, value] : {std::pair{"shift_video", &request.shift_video},
                                   {"shift_audio", &request.shift_audio},
                                   {"vsa_sparsity", &request.vsa_sparsity}}) {
    if (!options[key].is_null()) *value = options[key].number();
  }
  if (const Json& sol = options["sol"]; !sol.is_null()) {
    request.sparse = SparseMethod::sol;
    if (!sol["tau"].is_null()) request.sol_tau = sol["tau"].number();
    if (!sol["dense_steps"].is_null()) request.sol.dense_steps = sol["dense_steps"].integer();
    request.sol.dense_blocks = sol["dense_blocks"].integer_or(request.sol.dense_blocks);
    request.sol.min_rows = sol["min_rows"].integer_or(request.sol.min_rows);
  }
  if (const Json& cache = options["cache"]; !cache.is_null()) {
    request.step_cache = cache["threshold"].number_or(request.cache.threshold);
    request.cache.warmup = cache["warmup"].integer_or(request.cache.warmup);
    request.cache.limit = cache["limit"].integer_or(request.cache.limit);
  }
  return request;
}

SampleJob read_job(const TraceCase& job, ResidentDenoiser& resident) {
  const h3::Config& config = resident.model().config();
  const Json& options = job.options();
  const auto optional = [&](const std::string& name) { return optional_input(job, name); };
  std::vector<h3::Condition> conditions;
  for (const Json& kind : list_or_none(options["conditions"])) {
    const std::string prefix = cat("cond.", conditions.size(), ".");
    conditions.push_back(h3::make_condition(kind.string(), {optional(prefix + "video"), optional(prefix + "audio")}));
  }
  const h3::Latents noise{host_floats(job.input("video"), "video"), host_floats(job.input("audio"), "audio")};
  h3::check_latents(noise, config, job.path("inputs.safetensors"));
  const h3::Prompt prompt = make_prompt(job.input("text"), optional("text_tags"), conditions, config);
  const int64_t rows = h3::packed_rows(prompt.text.rows(), prompt.conditions, h3::size_of(noise));
  SampleRequest request = read_sample_options(options);
  if (options["kind"].string() == "forward") request.sigmas = {1};
  return {prompt, noise, resolve_sampling(resident, request, rows)};
}

/// A bank of heads is blended for a step from `sigma` to `next_sigma`.
h3::Latents forward(ResidentDenoiser& resident, const SampleJob& job, const Json& options, const nn::Probe& probe,
                    const models::Poll& poll) {
  const runtime::Shifts& shifts = job.sampling.shifts;
  const Json& next = resident.model().bank_heads() > 0 ? options.at("next_sigma") : options["next_sigma"];
  const models::DiffusionCall call{runtime::sigmas_at(options.at("sigma").number(), shifts),
                                   runtime::sigmas_at(next.number_or(0), shifts), shifts};
  h3::Denoiser denoiser = make_denoiser(resident, job, plan_job(resident, job, probe), poll);
  const models::LatentRows velocity = denoiser.velocity(h3::to_rows(job.noise), call, probe);
  return h3::from_rows({resident.ctx().download(velocity.video), resident.ctx().download(velocity.audio)},
                       h3::size_of(job.noise));
}

BlockProblem read_block_problem(const TraceCase& job) {
  const Json& options = job.options();
  const auto floats = [&](const std::string& name) { return host_floats(job.input(name), name); };
  BlockProblem problem{options["block"].integer_or(0), floats("hidden"), floats("temb"), floats("adaln_rows"),
                       floats("position_ids")};
  for (const Json& target : options.at("targets").array())
    problem.pairs.push_back({target.string(), floats(target.string() + ".a"), floats(target.string() + ".b")});
  problem.scale = options.at("scale").number();
  nn::AdamWSettings& adam = problem.optimizer;
  adam.learning_rate = options.at("lr").number();
  adam.eps = options["eps"].number_or(adam.eps);
  if (const Json& betas = options["betas"]; !betas.is_null()) {
    require(betas.array().size() == 2, betas.where(), " must be two numbers");
    adam.beta1 = betas.array()[0].number();
    adam.beta2 = betas.array()[1].number();
  }
  return problem;
}

std::map<std::string, Tensor> train_block(const TraceCase& job, h3::Model& model, const Progress& progress) {
  const BlockProblem problem = read_block_problem(job);
  BlockTrainer trainer(model, problem);
  const h3::TrainedLora& lora = trainer.lora();
  std::map<std::string, Tensor> stages;
  const auto add_factors = [&](const std::string& prefix, const Tensor& all) {
    for (size_t index = 0; index < problem.pairs.size(); ++index) {
      stages[cat(prefix, problem.pairs[index].target, ".a")] = lora.factors(all, index).down.clone();
      stages[cat(prefix, problem.pairs[index].target, ".b")] = lora.factors(all, index).up.clone();
    }
  };
  constexpr int64_t kMostSteps = 1000;  // each one's stages stay in memory
  const int64_t steps = job.options().at("steps").integer();
  require(steps >= 1 && steps <= kMostSteps, job.options()["steps"].where(), " is ", steps, ", but must be 1 to ",
          kMostSteps);
  for (int64_t step = 0; step < steps; ++step) {
    const std::string prefix = cat("step.", step, ".");
    const BlockTrainer::Result result = trainer.differentiate();
    stages[prefix + "out"] = result.out;
    stages[prefix + "loss"] = Tensor::from(std::vector{static_cast<float>(result.loss)});
    stages[prefix + "grad.hidden"] = result.d_hidden;
    add_factors(prefix + "grad.", lora.gradients());
    trainer.update();
    add_factors(prefix, lora.values());
    if (progress) progress(step + 1, steps);
  }
  return stages;
}

void trace_h3(const TraceCase& job, const Progress& progress, Trace& trace) {
  const Json& kind = job.description.at("options").at("kind");
  require(std::set<std::string>{"forward", "sample", "capture", "train_block"}.contains(kind.string()), kind.where(),
          " is '", kind.string(), "': expected one of forward, sample, capture, train_block");
  ResidentDenoiser resident(job.open_model(), job.asked);
  load_loras(job, resident);
  const nn::Probe probe(trace.recorder);
  SparseMethod sparse = SparseMethod::none;
  if (kind.string() == "train_block") {
    trace.stages = train_block(job, resident.model(), progress);
  } else if (kind.string() == "capture") {
    const BlockCall block(resident, job.options()["block"].integer_or(0), job.input("position_ids"),
                          job.input("timesteps"), job.input("segments"));
    block(host_floats(job.input("hidden"), "hidden"), probe);
  } else if (const SampleJob run = read_job(job, resident); kind.string() == "forward") {
    const h3::Latents velocity =
        forward(resident, run, job.options(), probe, [&] { progress ? progress(0, 1) : void(); });
    sparse = run.sampling.sparse.method;
    trace.stages = {{"velocity.video", velocity.video}, {"velocity.audio", velocity.audio}};
  } else {
    const h3::Latents latents = sample(resident, run, plan_job(resident, run, probe), progress, probe).latents;
    sparse = run.sampling.sparse.method;
    trace.stages = {{"video", latents.video}, {"audio", latents.audio}};
  }
  trace.run = resident.describe_run();
  trace.run.set("sparse", h3::sparse_name(sparse));
}

bool decodes(const TraceCase& job) {
  const Json& op = job.description.at("options").at("op");
  require(op.string() == "decode" || op.string() == "encode", op.where(), " is '", op.string(),
          "': expected one of decode, encode");
  return op.string() == "decode";
}

void decode_video(Context& ctx, const TraceCase& job, const h3_vae::VideoVae& model, const Progress& progress,
                  Trace& trace) {
  trace.stages["frames"] =
      h3_vae::VideoDecoder(ctx, model)
          .decode_all(job.input("latents"),
                      {.pixels = DType::f32, .progress = progress, .probe = nn::Probe(trace.recorder)});
  if (const Tensor pixels = trace.recorder.result("tile0.pixels")) {
    trace.stages["tile0.pixels"] =
        h3_vae::transposed_items(pixels.reshape({1, pixels.size() / h3_vae::kColours, h3_vae::kColours}))
            .reshape({h3_vae::kColours, pixels.dim(0), pixels.dim(1), pixels.dim(2)});
  }
}

// Each input NAME gives the stages NAME.moments and NAME.latents.
void encode_videos(Context& ctx, const TraceCase& job, const h3_vae::VideoVae& model, const Progress& progress,
                   Trace& trace) {
  h3_vae::VideoEncoder encoder(ctx, model, ctx.dtype());
  const io::SafetensorsFile inputs = job.open_inputs();
  for (const io::TensorEntry& input : inputs.entries()) {
    const Tensor moments = encoder.moments(inputs.tensor(input.name), progress);
    trace.stages[input.name + ".moments"] = moments;
    trace.stages[input.name + ".latents"] = h3_vae::mean_latents(model.config(), moments);
  }
}

void trace_h3_video_vae(const TraceCase& job, const Progress& progress, Trace& trace) {
  const auto run = decodes(job) ? decode_video : encode_videos;
  h3_vae::VideoVae model = h3_vae::VideoVae::open(job.model());
  model.set_tiling(job.options()["tile_size"].integer_or(model.config().tile_size),
                   job.options()["tile_overlap"].integer_or(model.config().tile_overlap));
  Context ctx(runtime::resolve(job.asked));
  run(ctx, job, model, progress, trace);
  trace.run = runtime::describe_run(ctx, {Recipe::wide});
}

void trace_h3_audio_vae(const TraceCase& job, const Progress& progress, Trace& trace) {
  const bool is_decoding = decodes(job);
  const h3_vae::AudioVae model(job.open_model());
  Context ctx(runtime::resolve(job.asked));
  const nn::Probe probe(trace.recorder);
  const Tensor result = is_decoding ? model.decode(ctx, job.input("latents"), progress, probe)
                                    : model.encode(ctx, job.input("waveform"), progress, probe);
  trace.stages[is_decoding ? "waveform" : "latents"] = result;
  trace.run = runtime::describe_run(ctx, {Recipe::wide});
  for (const std::string& stage : job.order) {
    const Tensor rows = trace.recorder.result(stage);
    if (!rows) continue;
    // As in PyTorch, convolutions have their channels before time and the attention block after.
    const Tensor tracks = rows.reshape({result.rows(), rows.rows() / result.rows(), rows.cols()});
    trace.stages[stage] = stage == "pre_block" ? tracks : h3_vae::transposed_items(tracks);
  }
}

SampleRequest read_request(const Json& options, const std::string& folder) {
  SampleRequest request = read_sample_options(options);
  request.width = options.at("width").integer();
  request.height = options.at("height").integer();
  request.frames = options.at("frames").integer();
  request.pipeline_folder = folder;
  return request;
}

ClipInputs read_clip_inputs(const TraceCase& job) {
  ClipInputs inputs{optional_input(job, "first_frame"), optional_input(job, "last_frame")};
  for (const Json& kind : list_or_none(job.options()["conditions"])) {
    const std::string prefix = cat("cond.", inputs.references.size(), ".");
    Tensor pixels = optional_input(job, prefix + "pixels");
    if (pixels.rank() == 3) pixels = pixels.reshape({1, pixels.dim(0), pixels.dim(1), pixels.dim(2)});
    const Media& reference =
        inputs.references.emplace_back(Media{pixels, optional_input(job, prefix + "waveform").to(DType::f32)});
    require(kind.string() == name_of(reference.kind()), kind.where(), " is '", kind.string(), "', but the inputs ",
            prefix, "* are those of the kind ", name_of(reference.kind()));
  }
  return inputs;
}

/// "cond.N." for a condition that is reference N, and nothing for a keyframe.
std::string prefix_of(const Clip& clip, const ClipInputs& inputs, size_t condition) {
  const size_t keyframes = clip.conditions.size() - inputs.references.size();
  return condition < keyframes ? "" : cat("cond.", condition - keyframes, ".");
}

/// Puts the case's noise in place of the seed's.
void replace_draws(const TraceCase& job, const Clip& clip, const ClipInputs& inputs, SampleJob& run) {
  const Tensor video = host_floats(job.input("video_noise"), "video_noise");
  const Tensor audio = channels_first(host_floats(job.input("audio_noise"), "audio_noise"));
  require(video.size() == run.noise.video.size() && audio.shape() == run.noise.audio.shape(), "video_noise is ",
          video.shape(), " and audio_noise ", job.input("audio_noise").shape(), ", but this clip's latents are ",
          run.noise.video.shape(), " and ", run.noise.audio.shape());
  run.noise = {video.reshape(run.noise.video.shape()), audio};
  const int64_t keyframes = std::ssize(clip.conditions) - std::ssize(inputs.references);
  for (int64_t index = 0; index < std::ssize(clip.conditions); ++index) {
    Tensor& latents = run.prompt.conditions[index].latents.video;
    if (!latents) continue;
    const std::string name = index < keyframes ? "keyframe_noise" : prefix_of(clip, inputs, index) + "noise";
    const Tensor noise = host_floats(job.input(name), name);
    require(index >= keyframes || noise.rows() == keyframes, name, " is ", noise.shape(), ", but there are ", keyframes,
            " keyframes");
    latents = clip.request.conditions[index].latents.video.clone();
    add_condition_noise(latents, index < keyframes ? noise.slice_rows(index, index + 1) : noise);
  }
}

void add_conditions(const Clip& clip, const ClipInputs& inputs, Trace& trace) {
  std::vector<Tensor> keyframes;
  for (size_t index = 0; index < clip.conditions.size(); ++index) {
    const auto& [video, audio] = clip.request.conditions[index].latents;
    const std::string prefix = prefix_of(clip, inputs, index);
    if (prefix.empty()) keyframes.push_back(video);
    if (!prefix.empty() && video)
      trace.stages[prefix + "video"] = video.reshape({video.shape().begin() + 1, video.shape().end()});
    if (audio) trace.stages[prefix + "audio"] = tracks_first(audio);
  }
  if (!keyframes.empty()) trace.stages["keyframe_latents"] = join_rows(keyframes);
}

void add_decoded(Pipeline& pipeline, const h3::Latents& latents, const Progress& progress, Trace& trace) {
  trace.stages["waveform"] = pipeline.decoder().waveform(latents, progress);
  std::vector<Tensor> chunks;
  pipeline.frames(latents, [&](int64_t /*first*/, const Tensor& frames) { chunks.push_back(frames); },
                  {.pixels = DType::f32, .progress = progress});
  trace.stages["frames"] = join_rows(chunks);
}

void trace_h3_text(const TraceCase& job, const Progress& progress, Trace& trace) {
  const qwen_vl::Encoder encoder(open_part(Part::text_encoder, job.model(), job.asked));
  qwen_vl::Presentation presentation;
  for (const float id : host_floats(job.input("input_ids"), "input_ids").floats())
    presentation.ids.push_back(id >= 0 && id < 0x1p24F ? static_cast<int32_t>(id) : -1);
  while (const Tensor picture = optional_input(job, cat("image.", presentation.pictures.size())))
    presentation.pictures.push_back(picture);

  Context ctx(runtime::resolve(job.asked));
  trace.stages["prompt_embeds"] = encoder.encode(ctx, {&presentation, 1}, progress, nn::Probe(trace.recorder))[0];
  trace.run = runtime::describe_run(ctx, {});
}

PipelineFiles parts_of(const TraceCase& job) {
  return find_parts(job.model(), {}, {kParts.begin(), kParts.end()}, job.asked,
                    {.for_references = !list_or_none(job.options()["conditions"]).empty()});
}

void trace_h3_pipeline(const TraceCase& job, const Progress& progress, Trace& trace) {
  const Json& options = job.description.at("options");
  const std::string model = job.model();
  const ClipInputs inputs = read_clip_inputs(job);
  const PipelineFiles files = parts_of(job);
  require(!files[Part::tokenizer].empty(), model, " has no tokenizer");
  require(static_cast<bool>(job.tokenize), "a case with a prompt needs a tokenizer, which `halfbyte trace` has");
  ResidentDenoiser denoiser(open_part(Part::denoiser, files[Part::denoiser], job.asked), job.asked);
  Pipeline pipeline(denoiser, files, job.asked, "");
  h3_vae::VideoVae& vae = pipeline.decoder().video_vae();
  vae.set_tiling(options["tile_size"].integer_or(vae.config().tile_size),
                 options["tile_overlap"].integer_or(vae.config().tile_overlap));

  Clip clip = pipeline.prepare(read_request(options, files.folder), options.at("prompt").string(), inputs,
                               [&](const std::string& text) { return job.tokenize(files[Part::tokenizer], text); });
  for (size_t index = 0; index < clip.conditions.size(); ++index) {
    clip.conditions[index].posterior_noise =
        optional_input(job, prefix_of(clip, inputs, index) + "posterior_noise").to(DType::f32);
  }
  pipeline.encode(std::array{&clip}, progress);
  SampleJob run = pipeline.job(clip);
  replace_draws(job, clip, inputs, run);
  const h3::Latents latents = pipeline.sample(clip, run, progress).latents;

  const Shape& shape = latents.video.shape();
  trace.stages = {{"token_ids", Tensor::from(clip.presentation.ids)},
                  {"token_tags", clip.request.text_tags},
                  {"prompt_embeds", clip.request.text},
                  {"video_latents", latents.video.reshape({shape.begin() + 1, shape.end()})},
                  {"audio_latents", tracks_first(latents.audio)}};
  trace.run = denoiser.describe_run();
  add_conditions(clip, inputs, trace);
  if (options["decode"].boolean_or(true)) add_decoded(pipeline, latents, progress, trace);
}

std::vector<std::string> other_inputs(const TraceCase& job) {
  std::vector<std::string> inputs;
  for (const Json& lora : list_or_none(job.options()["loras"])) {
    for (const Json* name : {&lora["file"], &lora["time_grid"], &job.options()["time_grid"]}) {
      if (name->is_string()) inputs.push_back(job.path(name->string()));
    }
  }
  if (is_pipeline_folder(job.model())) {
    const PipelineFiles parts = parts_of(job);
    inputs.insert(inputs.end(), parts.paths.begin(), parts.paths.end());
  }
  return inputs;
}

}  // namespace

std::vector<CaseFamily> h3_case_families() {
  return {{"h3", trace_h3, other_inputs},
          {"h3-video-vae", trace_h3_video_vae, other_inputs},
          {"h3-audio-vae", trace_h3_audio_vae, other_inputs},
          {"h3-text", trace_h3_text, other_inputs},
          {"h3-pipeline", trace_h3_pipeline, other_inputs}};
}

}  // namespace halfbyte::jobs
