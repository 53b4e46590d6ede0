// Cases of the families "h3-video-vae" and "h3-audio-vae". options.op is "decode" or "encode".
#include "core/error.h"
#include "jobs/h3/trace/cases.h"
#include "models/h3_vae/audio_layers.h"
#include "models/h3_vae/audio_vae.h"
#include "models/h3_vae/video_vae.h"

namespace halfbyte::jobs {
namespace {

namespace vae = models::h3_vae;

bool decodes(const TraceCase& job) {
  const Json& op = job.description.at("options").at("op");
  require(op.string() == "decode" || op.string() == "encode", op.where(), " is '", op.string(),
          "': expected one of decode, encode");
  return op.string() == "decode";
}

void decode_video(Context& ctx, const TraceCase& job, const vae::VideoVae& model, const Progress& progress,
                  Trace& trace) {
  nn::Recorder recorder(job.order);
  trace.stages["frames"] =
      vae::VideoDecoder(ctx, model)
          .decode_all(job.input("latents"), {.pixels = DType::f32, .progress = progress, .probe = nn::Probe(recorder)});
  if (const Tensor pixels = recorder.result("tile0.pixels")) {
    trace.stages["tile0.pixels"] =
        vae::transposed_items(pixels.reshape({1, pixels.size() / vae::kColours, vae::kColours}))
            .reshape({vae::kColours, pixels.dim(0), pixels.dim(1), pixels.dim(2)});
  }
  for (const std::string& stage : job.order) trace.stages.try_emplace(stage, recorder.result(stage));
}

// Each input NAME gives the stages NAME.moments and NAME.latents.
void encode_videos(Context& ctx, const TraceCase& job, const vae::VideoVae& model, const Progress& progress,
                   Trace& trace) {
  vae::VideoEncoder encoder(ctx, model, ctx.dtype());
  const io::SafetensorsFile inputs = job.open_inputs();
  for (const io::TensorEntry& input : inputs.entries()) {
    const Tensor moments = encoder.moments(inputs.tensor(input.name), progress);
    trace.stages[input.name + ".moments"] = moments;
    trace.stages[input.name + ".latents"] = vae::mean_latents(model.config(), moments);
  }
}

}  // namespace

Trace trace_h3_video_vae(const TraceCase& job, const Progress& progress) {
  const auto run = decodes(job) ? decode_video : encode_videos;
  vae::VideoVae model = vae::VideoVae::open(job.model());
  model.set_tiling(job.options()["tile_size"].integer_or(model.config().tile_size),
                   job.options()["tile_overlap"].integer_or(model.config().tile_overlap));
  Context ctx(resolve(job.choices));
  Trace trace;
  run(ctx, job, model, progress, trace);
  trace.run = describe_run(ctx, {Recipe::wide});
  return trace;
}

Trace trace_h3_audio_vae(const TraceCase& job, const Progress& progress) {
  const bool is_decoding = decodes(job);
  const vae::AudioVae model(job.open_model());
  Context ctx(resolve(job.choices));
  nn::Recorder recorder(job.order);
  const nn::Probe probe(recorder);
  const Tensor result = is_decoding ? model.decode(ctx, job.input("latents"), progress, probe)
                                    : model.encode(ctx, job.input("waveform"), progress, probe);
  Trace trace{{{is_decoding ? "waveform" : "latents", result}}, describe_run(ctx, {Recipe::wide})};
  for (const std::string& stage : job.order) {
    const Tensor rows = recorder.result(stage);
    if (!rows) continue;
    // As in PyTorch, convolutions have their channels before time and the attention block after.
    const Tensor tracks = rows.reshape({result.rows(), rows.rows() / result.rows(), rows.cols()});
    trace.stages[stage] = stage == "pre_block" ? tracks : vae::transposed_items(tracks);
  }
  return trace;
}

}  // namespace halfbyte::jobs
