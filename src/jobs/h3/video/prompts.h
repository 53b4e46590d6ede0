// From a prompt and the media that it speaks of to the rows of text that condition the denoiser.
#pragma once

#include <array>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "core/progress.h"
#include "jobs/h3/video/media.h"
#include "models/qwen_vl/encoder.h"

namespace halfbyte::jobs {

namespace qwen_vl = models::qwen_vl;

/// The ids of a text, with nothing put around them.
using Tokenize = std::function<std::vector<int32_t>(const std::string& text)>;

/// H3's wording: a label for each of `shown`, such as "<Picture 1>: ", with blocks of tokens for a picture or for two
/// frames a second of a clip; then the prompt as it is.
/// With neither, it is one token of padding. Throws if the tokenizer or a picture does not suit the encoder.
qwen_vl::Presentation present(const qwen_vl::Encoder& encoder, const Tokenize& tokenize, const std::string& prompt,
                              const std::vector<Media>& shown = {});

/// i32 [rows]: 0 for a picture's block, with its start and end, and 1 for text.
Tensor tags_of(const qwen_vl::Config& config, const qwen_vl::Presentation& presentation);

/// The options that the text encoder and the VAEs run under: those of `denoiser`, with nothing quantised but weights.
Options exact_options(const Options& denoiser);

/// A text encoder, and a folder of what it gave before.
///
/// An entry is found by the tokens, the pixels, the encoder's fingerprint, the dtype, the kind of device, the
/// kernels and halfbyte's version. The least recently used entries go when the folder outgrows 2 GB.
class PromptEncoder {
 public:
  /// `cache` is halfbyte's folder, or empty for none.
  PromptEncoder(io::Checkpoint checkpoint, const Options& options, std::string cache);

  const qwen_vl::Encoder& model() const { return model_; }
  /// A bound on the device memory of `encode`.
  int64_t bytes(std::span<const qwen_vl::Presentation> presentations) const;
  /// Absent unless the cache has it whole.
  Tensor cached(const qwen_vl::Presentation& presentation) const;

  struct Result {
    std::vector<Tensor> embeddings;  ///< each [rows, width] on the host
    std::string cache_fault;         ///< why they could not be stored, if so
  };
  /// Runs the encoder once over all of them, and stores the results. Nothing stays on the device.
  Result encode(std::span<const qwen_vl::Presentation> presentations, const Progress& progress = {}) const;

 private:
  /// Empty if the cache cannot be used.
  std::string key_of(const qwen_vl::Presentation& presentation) const;
  std::string path_of(const std::string& key) const;

  qwen_vl::Encoder model_;
  Options options_;
  std::string cache_;
  std::string files_;  ///< which files the encoder's paths named when it was opened
  /// The part of the key that all entries of this encoder share, without and with pictures; made when first needed.
  mutable std::array<std::string, 2> identities_{};
};

}  // namespace halfbyte::jobs
