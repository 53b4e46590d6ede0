#include "jobs/train/encoding.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/out_of_memory.h"
#include "jobs/video/clip_decoder.h"

namespace halfbyte::jobs {
namespace {

/// The text encoder's weights are read once for this many tokens.
constexpr size_t kTokensAtOnce = 4096;

Shape with_batch(Shape shape) {
  shape.insert(shape.begin(), 1);
  return shape;
}

}  // namespace

ClipEncoder::ClipEncoder(const PipelineFiles& files, ResidentDenoiser& denoiser)
    : ctx_(exact_options(denoiser.ctx().options())),
      video_(open_part(Part::video_vae, files[Part::video_vae])),
      audio_(open_part(Part::audio_vae, files[Part::audio_vae])),
      encoder_(ctx_, video_) {
  audio_.check_encoder();
  const h3::Config& config = denoiser.model().config();
  const auto require_channels = [&](Part part, int64_t given, int64_t needed) {
    require(given == needed, files[part], " has latents of ", given, " channels, but the denoiser takes ", needed);
  };
  require_channels(Part::video_vae, video_.config().latent_channels, config.video_channels);
  require_channels(Part::audio_vae, audio_.config().latent_channels, config.audio_channels);
}

void ClipEncoder::encode(const Tensor& frames, const Tensor& sound, const std::string& path,
                         const Progress& progress) try {
  const Tensor moments = encoder_.moments(frames, progress);
  Shape shape = moments.shape();
  shape[0] /= 2;
  // Seeded by the clip alone, so that encoding it again, on any machine or release, draws the same.
  const Tensor first = frames.slice_rows(0, 1).to(Device::cpu()).clone();
  const std::string_view pixels(first.data<char>(), static_cast<size_t>(first.bytes()));
  const Tensor noise = Random(0).fork(pixels).normal_tensor(shape);
  const Tensor video = h3_vae::sampled_latents(video_.config(), moments, noise).reshape(with_batch(shape));

  const int64_t hop = audio_.config().hop();
  const double samples = static_cast<double>(frames.rows() * sample_rate()) / kFramesPerSecond;
  const Tensor waveform = Tensor::zeros({2, std::llround(samples / static_cast<double>(hop)) * hop}, DType::f32);
  if (sound) {
    const int64_t heard = std::min(sound.cols(), waveform.cols());
    copy(sound.slice_cols(0, heard), waveform.slice_cols(0, heard));
  }
  const Tensor audio = channels_first(audio_.encode(ctx_, waveform, progress));
  require(h3::is_finite(video) && h3::is_finite(audio), "the VAEs gave latents that are not finite");
  io::write_safetensors(path, {{"video", video}, {"audio", audio}}, {{"has_sound", sound ? "true" : "false"}});
} catch (const OutOfMemory& shortage) {
  shortage.advise(ctx_.arena(), "Lower --width, --height or --frames");
}

Example read_example(const std::string& path) {
  const io::SafetensorsFile file(path);
  const auto has_sound = file.metadata().find("has_sound");
  require(has_sound != file.metadata().end(), path, " does not hold a clip for training");
  return {{}, {file.tensor("video"), file.tensor("audio")}, has_sound->second == "true", {}};
}

std::vector<Tensor> encode_captions(const PipelineFiles& files, ResidentDenoiser& denoiser, const std::string& cache,
                                    const std::vector<std::string>& captions, const Tokenize& tokenize,
                                    const Progress& progress) {
  const PromptEncoder encoder(open_part(Part::text_encoder, files[Part::text_encoder]),
                              exact_options(denoiser.ctx().options()), cache);
  std::vector<Tensor> texts(captions.size());
  std::vector<qwen_vl::Presentation> waiting;
  std::vector<size_t> places;
  size_t tokens = 0;
  for (size_t index = 0; index < captions.size(); ++index) {
    qwen_vl::Presentation presentation = present(encoder.model(), tokenize, captions[index]);
    texts[index] = encoder.cached(presentation);
    if (!texts[index]) {
      tokens += presentation.ids.size();
      waiting.push_back(std::move(presentation));
      places.push_back(index);
    }
    if (waiting.empty() || (tokens < kTokensAtOnce && index + 1 < captions.size())) continue;
    const PromptEncoder::Result result = encoder.encode(waiting, progress);
    require(result.cache_fault.empty(), "captions cannot be cached: ", result.cache_fault);
    for (size_t i = 0; i < places.size(); ++i) texts[places[i]] = result.embeddings[i];
    waiting.clear();
    places.clear();
    tokens = 0;
  }
  return texts;
}

}  // namespace halfbyte::jobs
