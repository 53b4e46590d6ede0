#include "jobs/h3/train/encoding.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/out_of_memory.h"
#include "jobs/h3/video/clip_decoder.h"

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
}

Tensor ClipEncoder::encode_sound(const Tensor& sound, int64_t frames, const Progress& progress) {
  const int64_t hop = audio_.config().hop();
  const double samples = static_cast<double>(frames * sample_rate()) / kFramesPerSecond;
  const Tensor waveform = Tensor::zeros({2, std::llround(samples / static_cast<double>(hop)) * hop}, DType::f32);
  if (sound) {
    const int64_t heard = std::min(sound.cols(), waveform.cols());
    copy(sound.slice_cols(0, heard), waveform.slice_cols(0, heard));
  }
  return channels_first(audio_.encode(ctx_, waveform, progress));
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

  Tensor& silence = silences_[frames.rows()];
  if (!sound && !silence) silence = encode_sound({}, frames.rows(), progress);
  const Tensor audio = sound ? encode_sound(sound, frames.rows(), progress) : silence;
  require(h3::is_finite(video) && h3::is_finite(audio), "the VAEs gave latents that are not finite");
  io::write_safetensors(path, {{"video", video}, {"audio", audio}}, {{"has_sound", sound ? "true" : "false"}});
} catch (const OutOfMemory& shortage) {
  shortage.advise(ctx_.arena(), "Lower --width, --height or --frames");
}

void encode_captions(const PipelineFiles& files, ResidentDenoiser& denoiser,
                     const std::map<std::string, std::string>& captions, const Tokenize& tokenize,
                     const Progress& progress) {
  const PromptEncoder encoder(open_part(Part::text_encoder, files[Part::text_encoder]),
                              exact_options(denoiser.ctx().options()), "");
  int64_t done = 0;
  const auto report = [&](int64_t /*layer*/, int64_t /*layers*/) {
    if (progress) progress(done, std::ssize(captions));
  };
  for (auto next = captions.begin(); next != captions.end();) {
    auto place = next;
    std::vector<qwen_vl::Presentation> batch;
    for (size_t tokens = 0; tokens < kTokensAtOnce && next != captions.end(); tokens += batch.back().ids.size())
      batch.push_back(present(encoder.model(), tokenize, (next++)->second));
    for (const Tensor& text : encoder.encode(batch, report).embeddings)
      io::write_safetensors((place++)->first, {{"text", text}});
    done += std::ssize(batch);
  }
}

bool is_encoded(const std::string& path) try {
  const io::SafetensorsFile file(path);
  return file.find("text") != nullptr || file.metadata().contains("has_sound");
} catch (const Error&) {
  return false;
}

Encoded read_encoded(const std::string& clip_path, const std::string& caption_path) {
  const io::SafetensorsFile file(clip_path);
  const auto has_sound = file.metadata().find("has_sound");
  require(has_sound != file.metadata().end(), clip_path, " does not hold a clip for training");
  return {{file.tensor("video"), file.tensor("audio")}, has_sound->second == "true", read_caption(caption_path)};
}

Tensor read_caption(const std::string& path) { return io::SafetensorsFile(path).tensor("text"); }

}  // namespace halfbyte::jobs
