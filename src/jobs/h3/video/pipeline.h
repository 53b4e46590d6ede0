// H3 from a prompt to frames and samples: `prepare`, `encode`, `sample`, then `sound` and `frames`.
#pragma once

#include <span>
#include <string>

#include "jobs/h3/sample/sample.h"
#include "jobs/h3/video/clip.h"

namespace halfbyte::jobs {

/// The parts around a denoiser, which take turns with it on its device and within its memory limit. A model stays on
/// the device until another needs the room.
class Pipeline {
 public:
  /// `files` are from `find_parts`, which checks that they fit each other. `cache` is a folder for `PromptEncoder`.
  Pipeline(ResidentDenoiser& denoiser, const PipelineFiles& files, const LoadOptions& asked, const std::string& cache);

  ClipDecoder& decoder() { return decoder_; }

  /// Throws for whatever would stop this clip later, lack of memory included. It reads no weights.
  Clip prepare(const SampleRequest& request, const std::string& prompt, const ClipInputs& inputs,
               const Tokenize& tokenize);
  /// The clip's `settings` with their `notes`, the denoiser's plan as `sampling`, the `text_bytes`, `keyframe_bytes`
  /// and `decoding_bytes` of the other phases, and `holds_both`: whether the denoiser and the video decoder can stay
  /// together.
  Json plan(const Clip& clip);

  /// Gives the clips their text and their media's latents, in as few passes over each encoder as memory allows. Where
  /// there is room, the denoiser loads meanwhile.
  /// Returns why the cache could not be written, or nothing.
  std::string encode(std::span<Clip* const> clips, const Progress& progress = {});
  /// The encoded clip's job, after making room for it.
  SampleJob job(const Clip& clip);
  /// The result's latents follow any earlier ones of the clip.
  SampleResult sample(const Clip& clip, const SampleJob& job, const Progress& progress = {});
  /// For `contact_sheet`, once a clip with a preview has been encoded.
  const Tensor& palette() const { return palette_; }
  /// Gives back all device memory.
  void release();

  /// `ClipDecoder`'s, after making room. If there is room for both, the sound is decoded beside the frames.
  std::shared_future<Sound> sound(const h3::Latents& latents, const Progress& progress = {});
  void frames(const h3::Latents& latents, const h3_vae::FrameSink& sink, h3_vae::VideoDecodeOptions how);

 private:
  using Presentations = std::vector<qwen_vl::Presentation>;

  int64_t room() const;
  /// For the VAEs' encoders.
  int64_t media_bytes(const Clip& clip) const;
  bool holds_both(const MemoryPlan& plan, const h3::LatentSize& size) const;
  /// Frees the device until `bytes` fit, and returns what is free then.
  int64_t make_room(int64_t bytes, bool keep_decoder);
  /// Returns the clips whose text is not in the cache.
  std::vector<Clip*> take_cached_text(std::span<Clip* const> clips);
  /// Their distinct presentations, in as few groups as fit.
  std::vector<Presentations> text_passes(std::span<Clip* const> clips) const;
  /// Returns why the cache could not be written, or nothing.
  std::string encode_text(std::span<Clip* const> clips, const std::vector<Presentations>& passes,
                          const Progress& progress);
  void encode_media(std::span<Clip* const> clips, const Progress& progress);

  ResidentDenoiser& denoiser_;
  PromptEncoder prompts_;
  ClipDecoder decoder_;
  Tensor palette_;
  int64_t device_bytes_;  ///< what the device had for us at the start
};

/// Starts CUDA and loads its libraries, which takes about a second. Another thread can do so while headers are read.
void warm_up(const LoadOptions& asked);

/// What decoding alone may take of the device under `asked`. Throws if a clip of `size` needs more.
int64_t decoding_limit(const ClipDecoder& decoder, const h3::LatentSize& size, const LoadOptions& asked);

}  // namespace halfbyte::jobs
