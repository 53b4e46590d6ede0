#include "jobs/h3/video/pipeline.h"

#include <algorithm>
#include <cstring>
#include <iterator>

#include "core/arena.h"
#include "core/error.h"
#include "jobs/h3/video/early_load.h"
#include "jobs/h3/video/preview.h"

namespace halfbyte::jobs {
namespace {

int64_t room_within(Device device, int64_t device_bytes, int64_t max_bytes) {
  return (max_bytes > 0 ? std::min(max_bytes, device_bytes) : device_bytes) - runtime::runtime_bytes(device);
}

void require_room(std::string_view phase, int64_t bytes, Device device, int64_t device_bytes, int64_t max_bytes) {
  if (bytes <= room_within(device, device_bytes, max_bytes)) return;
  const int64_t total = bytes + runtime::runtime_bytes(device);
  const std::string need = cat(phase, " needs ", format_bytes(total), " on ", name_of(device), ", ");
  require(total <= device_bytes, need, "but it has ", format_bytes(device_bytes));
  fail(need, "but the limit is ", format_bytes(max_bytes), ". It fits with --max-memory ", runtime::as_limit(total));
}

bool is_same(const qwen_vl::Presentation& a, const qwen_vl::Presentation& b) {
  return a.ids == b.ids && std::ranges::equal(a.pictures, b.pictures, [](const Tensor& one, const Tensor& other) {
           return one.shape() == other.shape() && std::memcmp(one.data(), other.data(), one.bytes()) == 0;
         });
}

/// What placing the blocks takes. Each passes through the arena, with a layer as it is stored beside it.
int64_t loading_bytes(const h3::Model& model, const MemoryPlan& plan) {
  return plan.weight_bytes + plan.adapter_bytes + 3 * std::ranges::max(model.block_bytes());
}

}  // namespace

Pipeline::Pipeline(ResidentDenoiser& denoiser, const PipelineFiles& files, const LoadOptions& asked,
                   const std::string& cache)
    : denoiser_(denoiser),
      prompts_(open_part(Part::text_encoder, files[Part::text_encoder], asked), denoiser.ctx().options(), cache),
      decoder_(files, denoiser.ctx().options()),
      device_bytes_(runtime::available_bytes(denoiser.ctx().device(), bytes_held(denoiser.model()))) {}

int64_t Pipeline::room() const { return room_within(denoiser_.ctx().device(), device_bytes_, denoiser_.max_memory()); }

int64_t Pipeline::media_bytes(const Clip& clip) const {
  int64_t bytes = clip.has_preview ? encoding_bytes(decoder_, {palette_picture(clip.request.pixels_per_latent)}) : 0;
  for (const Encoding& encoding : clip.encodings()) bytes = std::max(bytes, encoding_bytes(decoder_, encoding.media));
  return bytes;
}

bool Pipeline::holds_both(const MemoryPlan& plan, const h3::LatentSize& size) const {
  const int64_t sampling = plan.total_bytes() - runtime::runtime_bytes(denoiser_.ctx().device());
  return plan.resident_blocks == plan.blocks && sampling + decoder_.least_bytes(size) <= room() &&
         sampling - plan.work_bytes + decoder_.bytes(size) <= room();
}

Clip Pipeline::prepare(const SampleRequest& request, const std::string& prompt, const ClipInputs& inputs,
                       const Tokenize& tokenize) {
  Clip clip(request, prompt, inputs, decoder_, prompts_.model(), tokenize);
  plan(clip);
  return clip;
}

Json Pipeline::plan(const Clip& clip) {
  const h3::LatentSize size = clip.joined_size();
  const int64_t text = prompts_.bytes({&clip.presentation, 1});
  const std::array<std::pair<int64_t, std::string_view>, 3> phases{
      {{text, "the text encoder"},
       {media_bytes(clip), "encoding pictures, clips and sounds"},
       {decoder_.least_bytes(size), "decoding"}}};
  const auto& [largest, phase] = *std::ranges::max_element(phases);
  require_room(phase, largest, denoiser_.ctx().device(), device_bytes_, denoiser_.max_memory());
  const MemoryPlan sampling = plan_request(denoiser_, clip.request, decoder_.bytes_held());
  const Sampling resolved = sampling_of(denoiser_, clip.request);
  return Json::Object{{"settings", settings_of(clip.request, resolved)},
                      {"notes", Json::Array(resolved.notes.begin(), resolved.notes.end())},
                      {"sampling", sampling.to_json()},
                      {"text_bytes", text},
                      {"keyframe_bytes", media_bytes(clip)},
                      {"decoding_bytes", std::min(decoder_.bytes(size), room())},
                      {"holds_both", holds_both(sampling, size)}};
}

int64_t Pipeline::make_room(int64_t bytes, bool keep_decoder) {
  h3::Model& model = denoiser_.model();
  model.context().synchronize();
  model.context().arena().trim();
  const auto free = [&] { return room() - bytes_held(model) - (keep_decoder ? 0 : decoder_.bytes_held()); };
  if (free() < bytes && !keep_decoder) decoder_.release();
  if (free() < bytes) model.unload();
  return free();
}

std::vector<Clip*> Pipeline::take_cached_text(std::span<Clip* const> clips) {
  std::vector<Clip*> waiting;
  for (Clip* clip : clips) {
    clip->request.text = prompts_.cached(clip->presentation);
    clip->is_text_cached = static_cast<bool>(clip->request.text);
    if (!clip->is_text_cached) waiting.push_back(clip);
  }
  return waiting;
}

std::vector<Pipeline::Presentations> Pipeline::text_passes(std::span<Clip* const> clips) const {
  std::vector<Presentations> passes;
  for (size_t index = 0; index < clips.size(); ++index) {
    const qwen_vl::Presentation& own = clips[index]->presentation;
    if (std::ranges::any_of(clips.first(index), [&](const Clip* clip) { return is_same(clip->presentation, own); }))
      continue;
    if (passes.empty()) passes.emplace_back();
    passes.back().push_back(own);
    if (passes.back().size() == 1 || prompts_.bytes(passes.back()) <= room()) continue;
    passes.back().pop_back();
    passes.push_back({own});
  }
  return passes;
}

std::string Pipeline::encode_text(std::span<Clip* const> clips, const std::vector<Presentations>& passes,
                                  const Progress& progress) {
  std::string cache_fault;
  for (const Presentations& pass : passes) {
    const PromptEncoder::Result result = prompts_.encode(pass, progress);
    for (size_t index = 0; index < pass.size(); ++index) {
      for (Clip* clip : clips) {
        if (is_same(clip->presentation, pass[index])) clip->request.text = result.embeddings[index];
      }
    }
    if (cache_fault.empty()) cache_fault = result.cache_fault;
  }
  return cache_fault;
}

void Pipeline::encode_media(std::span<Clip* const> clips, const Progress& progress) {
  std::vector<Encoding> work;
  for (const Clip* clip : clips) std::ranges::copy(clip->encodings(), std::back_inserter(work));
  const bool fits_palette = !palette_ && std::ranges::any_of(clips, &Clip::has_preview);
  if (fits_palette) work.push_back({{palette_picture(clips[0]->request.pixels_per_latent)}});
  const std::vector<h3::Latents> latents = jobs::encode_media(decoder_, work, progress);
  if (fits_palette) palette_ = fit_palette(work.back().media.frames, latents.back().video);
  std::span<const h3::Latents> rest = latents;
  for (Clip* clip : clips) {
    const size_t count = clip->encodings().size();
    clip->set_latents(rest.first(count), decoder_);
    rest = rest.subspan(count);
  }
}

std::string Pipeline::encode(std::span<Clip* const> clips, const Progress& progress) {
  if (clips.empty()) return {};
  const std::vector<Clip*> waiting = take_cached_text(clips);
  const auto passes = text_passes(waiting);
  int64_t bytes = 0;
  for (const auto& pass : passes) bytes = std::max(bytes, prompts_.bytes(pass));
  for (const Clip* clip : clips) bytes = std::max(bytes, media_bytes(*clip));
  if (bytes > 0) make_room(bytes, false);

  const MemoryPlan plan = plan_request(denoiser_, clips[0]->request, decoder_.bytes_held());
  std::optional<EarlyLoad> denoiser;
  if (bytes > 0 && denoiser_.ctx().device().is_gpu() &&
      loading_bytes(denoiser_.model(), plan) + bytes + decoder_.bytes_held() <= room()) {
    denoiser.emplace([&](const models::Poll& poll) {
      denoiser_.select_device();
      denoiser_.model().place(plan.resident_blocks, poll);
    });
  }
  std::string cache_fault = encode_text(waiting, passes, progress);
  encode_media(clips, progress);
  return cache_fault;
}

SampleJob Pipeline::job(const Clip& clip) {
  HB_ASSERT(clip.request.text);
  if (!holds_both(plan_request(denoiser_, clip.request, decoder_.bytes_held()), clip.joined_size())) decoder_.release();
  SampleJob made = make_job(denoiser_, clip.request);
  made.settings.set("text", "encoded");
  made.settings.set("prompt", clip.prompt);
  made.settings.set("text_encoder", file_name(prompts_.model().checkpoint().path()));
  return made;
}

SampleResult Pipeline::sample(const Clip& clip, const SampleJob& job, const Progress& progress) {
  std::optional<EarlyLoad> decoders;
  if (denoiser_.ctx().device().is_gpu() && decoder_.bytes_held() == 0) {
    decoders.emplace([&](const models::Poll& poll) {
      read_ahead(decoder_.audio_vae().checkpoint(), "dec", poll);
      read_ahead(decoder_.video_vae().checkpoint(), "decoder.", poll);
    });
  }
  SampleResult result = jobs::sample(denoiser_, job, plan_job(denoiser_, job), progress);
  result.latents = clip.edit.joined(result.latents);
  result.settings.set("frames", h3::frames_in(clip.joined_size().frames));
  return result;
}

void Pipeline::release() {
  decoder_.release();
  denoiser_.release(/*keeps_weights=*/false);
}

std::shared_future<Sound> Pipeline::sound(const h3::Latents& latents, const Progress& progress) {
  const h3::LatentSize size = h3::size_of(latents);
  const bool is_aside =
      denoiser_.ctx().device().is_gpu() && make_room(decoder_.bytes(size), true) >= decoder_.bytes(size);
  if (!is_aside) make_room(decoder_.audio_vae().decoder_bytes(size.audio_steps), false);
  return decoder_.start_sound(latents, is_aside, progress);
}

void Pipeline::frames(const h3::Latents& latents, const h3_vae::FrameSink& sink, h3_vae::VideoDecodeOptions how) {
  how.max_bytes = make_room(decoder_.bytes(h3::size_of(latents)), true);
  decoder_.frames(latents, sink, how);
}

void warm_up(const LoadOptions& asked) {
  constexpr int64_t kSide = 256;
  const Options options = runtime::resolve(asked);
  const Device device = options.device;
  if (!device.is_gpu()) return;
  Context ctx({.device = device, .dtype = DType::bf16, .kernels = options.kernels, .threads = 1});
  const Tensor square = Tensor::zeros({kSide, kSide}, DType::bf16, device);
  ctx.download(nn::Linear(ctx, {{QuantMatrix::dense(square)}})(ctx, RowSource::plain(square)));
}

int64_t decoding_limit(const ClipDecoder& decoder, const h3::LatentSize& size, const LoadOptions& asked) {
  const Device device = decoder.options().device;
  const int64_t device_bytes = runtime::available_bytes(device, decoder.bytes_held());
  const int64_t max_bytes = runtime::parse_given(asked.max_memory, parse_bytes).value_or(0);
  require_room("decoding", decoder.least_bytes(size), device, device_bytes, max_bytes);
  return room_within(device, device_bytes, max_bytes);
}

}  // namespace halfbyte::jobs
