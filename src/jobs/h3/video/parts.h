// Where the parts of an H3 pipeline lie, and the canvas that its folder declares. Only headers are read.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/checkpoint.h"
#include "runtime/options.h"

namespace halfbyte::jobs {

enum class Part : uint8_t { denoiser, text_encoder, video_vae, audio_vae, tokenizer };
inline constexpr auto kParts = {Part::denoiser, Part::text_encoder, Part::video_vae, Part::audio_vae, Part::tokenizer};

/// "denoiser", "text_encoder" and so on.
std::string_view name_of(Part part);
Part parse_part(std::string_view text);

struct Canvas {
  int64_t width = 0;
  int64_t height = 0;
};

/// The defaults are the released model's.
struct CanvasRule {
  int64_t grid = 32;  ///< pixels to a token
  int64_t short_side = 768;
  int64_t most_pixels = int64_t{1344} * 768;
  int64_t reference_side = 2048;  ///< the short side of a picture that is a reference
};

/// The sides that are given, with the others in the proportions of `like` and on the grid. With neither, the rule's
/// short side, shrunk if need be to its most pixels.
Canvas choose_canvas(std::optional<int64_t> width, std::optional<int64_t> height, Canvas like = {16, 9},
                     const CanvasRule& rule = {});

struct PipelineFiles {
  std::array<std::string, kParts.size()> paths{};  ///< empty for a part that is not known
  std::string folder{};                            ///< the one that declares how to sample, if any
  std::vector<std::string> notes{};                ///< the files that were passed over, and why
  CanvasRule canvas{};                             ///< the folder's, on the video VAE's grid
  bool is_for_references = false;                  ///< of the denoiser, by its name or its index

  std::string& operator[](Part part) { return paths.at(static_cast<size_t>(part)); }
  const std::string& operator[](Part part) const { return paths.at(static_cast<size_t>(part)); }
};

/// From paths under the names of their parts.
PipelineFiles files_of(const std::map<std::string, std::string>& paths);

/// True for a folder that holds several models rather than the weights of one.
bool is_pipeline_folder(const std::string& path);

struct PartsWanted {
  bool with_pictures = true;                 ///< a text encoder that can see comes first
  bool for_references = false;               ///< so does the denoiser for references, which otherwise comes last
  std::vector<std::string> other_folders{};  ///< to search too
};

/// Adds to `named` those of `needed` that it lacks, from `model`: a diffusers or original folder, ComfyUI's folder or
/// its `models`, or one denoiser, whose neighbours are then searched. Weights are recognised by their keys.
/// Throws if a named part is something else or does not fit, or a needed one is not found. The tokenizer alone may stay
/// unknown.
PipelineFiles find_parts(const std::string& model, PipelineFiles named, const std::vector<Part>& needed,
                         const LoadOptions& asked = {}, const PartsWanted& wanted = {});

/// Shards that are absent are allowed where the part may not need them.
io::Checkpoint open_part(Part part, const std::string& path, const LoadOptions& asked = {});

}  // namespace halfbyte::jobs
