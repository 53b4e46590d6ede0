// H3 from a prompt to frames and samples: `prepare`, `encode`, `sample`, then `sound` and `frames`.
#pragma once

#include <span>
#include <string>

#include "jobs/h3/sample/sample.h"
#include "jobs/h3/video/clip_decoder.h"
#include "jobs/h3/video/prompts.h"

namespace halfbyte::jobs {

/// One clip on its way. `Pipeline::prepare` makes it.
struct Clip {
  SampleRequest request;  ///< `encode` fills in its text and its conditions' latents
  std::string prompt;
  qwen_vl::Presentation presentation;
  bool is_text_cached = false;
};

/// The parts around a denoiser, which take turns with it on its device and within its memory limit. A model stays on
/// the device until another needs the room.
class Pipeline {
 public:
  /// `files` are from `find_parts`, which checks that they fit each other. `cache` is a folder for `PromptEncoder`.
  Pipeline(ResidentDenoiser& denoiser, const PipelineFiles& files, const LoadOptions& asked, const std::string& cache);

  ClipDecoder& decoder() { return decoder_; }
  const qwen_vl::Config& text_config() const { return prompts_.model().config(); }

  /// Throws for whatever would stop this clip later, lack of memory included. It reads no weights.
  /// The keyframes are u8 [height, width, 3] of the clip's size, or absent.
  Clip prepare(const SampleRequest& request, const std::string& prompt, const Tensor& first_frame,
               const Tensor& last_frame, const Tokenize& tokenize);
  /// The clip's `settings` with their `notes`, the denoiser's plan as `sampling`, the `text_bytes`, `keyframe_bytes`
  /// and `decoding_bytes` of the other phases, and `holds_both`: whether the denoiser and the video decoder can stay
  /// together.
  Json plan(const Clip& clip);

  /// Gives the clips their text and keyframe latents, in as few passes over each encoder as memory allows. Where
  /// there is room, the denoiser loads meanwhile.
  /// Returns why the cache could not be written, or nothing. `posterior_noise` is `encode_keyframe`'s.
  std::string encode(std::span<Clip* const> clips, const Progress& progress = {}, const Tensor& posterior_noise = {});
  /// The encoded clip's job, after making room for it.
  SampleJob job(const Clip& clip);
  SampleResult sample(const SampleJob& job, const Progress& progress = {});

  /// `ClipDecoder`'s, after making room.
  Sound sound(const h3::Latents& latents, const Progress& progress = {});
  void frames(const h3::Latents& latents, const h3_vae::FrameSink& sink, h3_vae::VideoDecodeOptions how);

 private:
  int64_t room() const;
  int64_t keyframe_bytes(const Clip& clip);
  bool holds_both(const MemoryPlan& plan, const h3::LatentSize& size) const;
  /// Frees the device until `bytes` fit, and returns what is free then.
  int64_t make_room(int64_t bytes, bool keep_decoder);
  /// Returns the clips whose text is not in the cache.
  std::vector<Clip*> take_cached_text(std::span<Clip* const> clips);
  /// Their presentations, in order, in as few groups as fit.
  std::vector<std::vector<qwen_vl::Presentation>> text_passes(std::span<Clip* const> clips) const;
  void encode_keyframes(std::span<Clip* const> clips, const Progress& progress, const Tensor& posterior_noise);

  ResidentDenoiser& denoiser_;
  PromptEncoder prompts_;
  ClipDecoder decoder_;
  int64_t device_bytes_;  ///< what the device had for us at the start
};

/// Starts CUDA and loads its libraries, which takes about a second. Another thread can do so while headers are read.
void warm_up(const LoadOptions& asked);

/// What decoding alone may take of the device under `asked`. Throws if a clip of `size` needs more.
int64_t decoding_limit(const ClipDecoder& decoder, const h3::LatentSize& size, const LoadOptions& asked);

}  // namespace halfbyte::jobs
