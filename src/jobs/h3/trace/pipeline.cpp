// Cases of the families "h3-text", the text encoder on given ids and pictures, and "h3-pipeline", a prompt and given
// noise to latents, frames and samples.
#include "jobs/h3/video/pipeline.h"
#include "core/error.h"
#include "jobs/h3/trace/cases.h"

namespace halfbyte::jobs {
namespace {

Tensor optional_input(const TraceCase& job, const std::string& name) {
  return job.open_inputs().find(name) != nullptr ? job.input(name) : Tensor();
}

SampleRequest read_request(const Json& options, const std::string& folder) {
  SampleRequest request = read_sample_options(options);
  request.width = options.at("width").integer();
  request.height = options.at("height").integer();
  request.frames = options.at("frames").integer();
  request.pipeline_folder = folder;
  return request;
}

/// Puts the case's noise in place of the seed's.
void replace_draws(const TraceCase& job, const Clip& clip, SampleJob& run) {
  const Tensor video = host_floats(job.input("video_noise"), "video_noise");
  const Tensor audio = channels_first(host_floats(job.input("audio_noise"), "audio_noise"));
  require(video.size() == run.noise.video.size() && audio.shape() == run.noise.audio.shape(), "video_noise is ",
          video.shape(), " and audio_noise ", job.input("audio_noise").shape(), ", but this clip's latents are ",
          run.noise.video.shape(), " and ", run.noise.audio.shape());
  run.noise = {video.reshape(run.noise.video.shape()), audio};
  const int64_t keyframes = std::ssize(run.prompt.conditions);
  for (int64_t index = 0; index < keyframes; ++index) {
    const Tensor noise = host_floats(job.input("keyframe_noise"), "keyframe_noise");
    require(noise.rows() == keyframes, "keyframe_noise is ", noise.shape(), ", but there are ", keyframes,
            " keyframes");
    Tensor& latents = run.prompt.conditions[index].latents.video;
    latents = clip.request.conditions[index].latents.video.clone();
    add_condition_noise(latents, noise.slice_rows(index, index + 1));
  }
}

void add_decoded(Pipeline& pipeline, const h3::Latents& latents, const Progress& progress, Trace& trace) {
  trace.stages["waveform"] = pipeline.decoder().waveform(latents, progress);
  std::vector<Tensor> chunks;
  pipeline.frames(latents, [&](int64_t /*first*/, const Tensor& frames) { chunks.push_back(frames); },
                  {.pixels = DType::f32, .progress = progress});
  trace.stages["frames"] = join_rows(chunks);
}

Trace trace_h3_text(const TraceCase& job, const Progress& progress) {
  const qwen_vl::Encoder encoder(open_part(Part::text_encoder, job.model(), job.choices));
  qwen_vl::Presentation presentation;
  for (const float id : host_floats(job.input("input_ids"), "input_ids").floats())
    presentation.ids.push_back(id >= 0 && id < 0x1p24F ? static_cast<int32_t>(id) : -1);
  while (const Tensor picture = optional_input(job, cat("image.", presentation.pictures.size())))
    presentation.pictures.push_back(picture);

  Context ctx(resolve(job.choices));
  nn::Recorder recorder(job.order);
  Trace trace;
  trace.stages["prompt_embeds"] = encoder.encode(ctx, {&presentation, 1}, progress, nn::Probe(recorder))[0];
  for (const std::string& stage : job.order) trace.stages.try_emplace(stage, recorder.result(stage));
  trace.run = describe_run(ctx, {});
  return trace;
}

Trace trace_h3_pipeline(const TraceCase& job, const Progress& progress) {
  const Json& options = job.description.at("options");
  const std::string model = job.model();
  const PipelineFiles files = find_parts(model, {}, {kParts.begin(), kParts.end()}, job.choices);
  require(!files[Part::tokenizer].empty(), model, " has no tokenizer");
  require(static_cast<bool>(job.tokenize), "a case with a prompt needs a tokenizer, which `halfbyte trace` has");
  ResidentDenoiser denoiser(open_part(Part::denoiser, files[Part::denoiser], job.choices), job.choices);
  Pipeline pipeline(denoiser, files, job.choices, "");
  h3_vae::VideoVae& vae = pipeline.decoder().video_vae();
  vae.set_tiling(options["tile_size"].integer_or(vae.config().tile_size),
                 options["tile_overlap"].integer_or(vae.config().tile_overlap));

  Clip clip = pipeline.prepare(read_request(options, files.folder), options.at("prompt").string(),
                               optional_input(job, "first_frame"), optional_input(job, "last_frame"),
                               [&](const std::string& text) { return job.tokenize(files[Part::tokenizer], text); });
  pipeline.encode(std::array{&clip}, progress, optional_input(job, "posterior_noise").to(DType::f32));
  SampleJob run = pipeline.job(clip);
  replace_draws(job, clip, run);
  const h3::Latents latents = pipeline.sample(run, progress).latents;

  const Shape& shape = latents.video.shape();
  Trace trace{{{"token_ids", Tensor::from(clip.presentation.ids)},
               {"token_tags", clip.request.text_tags},
               {"prompt_embeds", clip.request.text},
               {"video_latents", latents.video.reshape({shape.begin() + 1, shape.end()})},
               {"audio_latents", tracks_first(latents.audio)}},
              denoiser.describe_run()};
  std::vector<Tensor> keyframes;
  for (const h3::Condition& condition : clip.request.conditions) keyframes.push_back(condition.latents.video);
  if (!keyframes.empty()) trace.stages["keyframe_latents"] = join_rows(keyframes);
  if (options["decode"].boolean_or(true)) add_decoded(pipeline, latents, progress, trace);
  return trace;
}

std::vector<std::string> other_inputs(const TraceCase& job) {
  std::vector<std::string> inputs;
  const Json& loras = job.options()["loras"];
  for (const Json& lora : loras.is_array() ? loras.array() : Json::Array()) {
    for (const Json* name : {&lora["file"], &lora["time_grid"], &job.options()["time_grid"]}) {
      if (name->is_string()) inputs.push_back(job.path(name->string()));
    }
  }
  if (is_pipeline_folder(job.model())) {
    const PipelineFiles parts = find_parts(job.model(), {}, {kParts.begin(), kParts.end()}, job.choices);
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
