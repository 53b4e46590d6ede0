// One clip on its way through the pipeline.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "jobs/h3/sample/sampling.h"
#include "jobs/h3/video/edit.h"
#include "jobs/h3/video/media_encoder.h"
#include "jobs/h3/video/prompts.h"

namespace halfbyte::jobs {

/// What a clip is made from beside its prompt. All but the references are on its canvas.
struct ClipInputs {
  Tensor first_frame{};  ///< u8 [height, width, 3]
  Tensor last_frame{};
  std::vector<std::pair<Media, int64_t>> guides{};  ///< each with its first frame, negative from the end
  std::vector<Media> references{};
  EditRequest edit{};
  std::optional<double> strength{};
  bool has_preview = false;
};

struct Clip {
  /// Checks and copies the inputs, and reads no weights.
  Clip(const SampleRequest& asked, std::string words, const ClipInputs& inputs, const ClipDecoder& vaes,
       const qwen_vl::Encoder& encoder, const Tokenize& tokenize);

  /// Its conditions' media, in order, and then those of its source.
  std::vector<Encoding> encodings() const;
  /// Takes their latents.
  void set_latents(std::span<const h3::Latents> latents, const ClipDecoder& vaes);
  /// Of its latents with any earlier ones.
  h3::LatentSize joined_size() const;

  SampleRequest request;  ///< encoding fills in its text, its conditions' latents and its source
  std::string prompt;
  qwen_vl::Presentation presentation;
  std::vector<Encoding> conditions;
  Edit edit;
  bool has_preview;
  bool is_text_cached = false;
};

}  // namespace halfbyte::jobs
