#include "jobs/h3/video/parts.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <set>
#include <tuple>

#include "core/choice.h"
#include "io/tensor_files.h"
#include "models/family.h"
#include "models/h3/pipeline_index.h"
#include "models/h3/reader.h"
#include "models/h3/schedule.h"
#include "models/h3/time_grid.h"
#include "models/h3_vae/audio_vae.h"
#include "models/h3_vae/video_vae.h"
#include "models/qwen_vl/encoder.h"
#include "runtime/options.h"

namespace halfbyte::jobs {
namespace {

namespace fs = std::filesystem;
using namespace models;
using h3::has_pipeline_index, h3::is_named_for_references, h3::PipelineIndex;

constexpr int kDeepestFolder = 4;
/// Where ComfyUI keeps the kinds of model that are parts.
constexpr std::array kComfyFolders{"diffusion_models", "unet", "text_encoders", "clip", "vae"};

bool is_folder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

/// Sorted, without hidden entries.
std::vector<fs::path> entries_of(const fs::path& folder) {
  std::vector<fs::path> entries;
  std::error_code problem;
  for (fs::directory_iterator item(folder, problem), end; !problem && item != end; item.increment(problem)) {
    if (!item->path().filename().string().starts_with('.')) entries.push_back(item->path());
  }
  std::ranges::sort(entries);
  return entries;
}

bool has_entry_ending(const fs::path& folder, std::string_view ending) {
  return std::ranges::any_of(entries_of(folder), [&](const fs::path& path) { return path.string().ends_with(ending); });
}

bool has_any(const fs::path& folder, const auto& names) {
  return std::ranges::any_of(names, [&](const char* name) { return io::path_exists(folder / name); });
}

std::string words_of(Part part) {
  return std::array{"denoiser", "text encoder", "video VAE", "audio VAE", "tokenizer"}.at(static_cast<size_t>(part));
}

std::string flag_of(Part part) {
  std::string flag = cat("--", name_of(part));
  std::ranges::replace(flag, '_', '-');
  return flag;
}

std::optional<Part> recognise(const io::Checkpoint& checkpoint) {
  if (h3::is_h3(checkpoint)) return Part::denoiser;
  if (qwen_vl::is_encoder(checkpoint)) return Part::text_encoder;
  if (h3_vae::is_video_vae(checkpoint)) return Part::video_vae;
  return h3_vae::is_audio_vae(checkpoint) ? std::optional(Part::audio_vae) : std::nullopt;
}

/// A checkpoint that was found, or why a file that may be one cannot be used.
struct Candidate {
  std::string path;
  std::optional<Part> part{};
  int64_t bytes = 0;
  std::map<std::string, int64_t> sizes{};  ///< those that it shares with other parts, by what they count
  int64_t pixels_per_latent = 0;
  bool is_blind = false;           ///< a text encoder without its vision tower
  bool is_for_references = false;  ///< by its name
  std::string fault{};
};

/// Reads the sizes of a checkpoint that has the keys of `found.part`. With `is_whole`, throws unless it can run.
void examine(const io::Checkpoint& checkpoint, bool is_whole, Candidate& found) {
  constexpr const char* kText = "channels of text";
  constexpr const char* kVideo = "latent channels of video";
  constexpr const char* kAudio = "latent channels of audio";
  constexpr const char* kFrames = "frames to 7 latents";
  found.bytes = checkpoint.files().file_bytes();
  if (found.part == Part::denoiser) {
    const h3::Reader reader(checkpoint, io::QkvOrder::banded);  // the order of the QKV rows changes no shape
    if (is_whole) reader.require_whole();
    const h3::Config& config = reader.config();
    found.sizes = {
        {kText, config.text_width}, {kVideo, config.video_channels}, {kAudio, config.audio_channels}, {kFrames, 22}};
  } else if (found.part == Part::text_encoder) {
    const qwen_vl::Config config = qwen_vl::Encoder(checkpoint).config();
    found.sizes = {{kText, config.text.hidden}};
    found.is_blind = checkpoint.files().names_under(config.vision_root).empty();
  } else if (found.part == Part::video_vae) {
    const h3_vae::VideoVae vae(checkpoint);
    if (is_whole) vae.check_decoder();
    found.sizes = {{kVideo, vae.config().latent_channels}, {kFrames, vae.config().frames_of(7)}};
    found.pixels_per_latent = vae.config().space_ratio();
  } else {
    const h3_vae::AudioVae vae(checkpoint);
    if (is_whole) vae.check_decoder();
    found.sizes = {{kAudio, vae.config().latent_channels}};
  }
}

/// Why the two are not parts of one model, or nothing.
std::string misfit(const Candidate& part, const Candidate& denoiser) {
  for (const auto& [what, size] : part.sizes) {
    const auto needed = denoiser.sizes.find(what);
    if (needed == denoiser.sizes.end() || needed->second == size) continue;
    return cat(part.path, " has ", size, " ", what, ", but ", denoiser.path, " needs ", needed->second,
               ": they are not parts of one model");
  }
  return "";
}

class Search {
 public:
  Search(const LoadOptions& asked, fs::path root) : asked_(asked), root_(std::move(root)) {}

  void scan(const fs::path& folder, int depth = 0) {
    std::error_code ignored;
    if (depth > kDeepestFolder || !is_folder(folder) || !seen_.insert(fs::canonical(folder, ignored)).second) return;
    const bool is_sharded = has_entry_ending(folder, ".safetensors.index.json");
    if (is_sharded) add(folder);
    for (const fs::path& entry : entries_of(folder)) {
      if (!is_sharded && entry.extension() == ".safetensors") add(entry);
      if (entry.extension() == ".gguf") gguf_.push_back(entry);
      scan(entry, depth + 1);
    }
  }

  /// Those that can run, the best first. Throws if there is none.
  std::vector<Candidate> usable(Part part, const PartsWanted& wanted) const {
    std::vector<Candidate> usable;
    std::ranges::copy_if(candidates_, std::back_inserter(usable),
                         [&](const Candidate& found) { return found.part == part && found.fault.empty(); });
    if (usable.empty()) fail_to_find(part);
    // Of the two large parts the smallest file is the quickest, and of the VAEs the largest is the most exact.
    const bool is_vae = part == Part::video_vae || part == Part::audio_vae;
    std::ranges::stable_sort(usable, {}, [&](const Candidate& found) {
      return std::tuple(found.is_for_references != (wanted.for_references && part == Part::denoiser),
                        wanted.with_pictures && found.is_blind, is_vae ? -found.bytes : found.bytes);
    });
    return usable;
  }

  /// A line for each file that cannot be used, and one for all those that are other models.
  std::vector<std::string> passed_over() const {
    constexpr size_t kMostNamed = 8;
    std::vector<std::string> notes;
    for (const Candidate& found : candidates_) {
      if (!found.fault.empty()) notes.push_back(cat("passed over: ", found.fault));
    }
    for (const auto& [paths, why] : {std::pair{&gguf_, "GGUF files are not supported"}, {&others_, "no part of H3"}}) {
      std::string names;
      for (size_t index = 0; index < std::min(paths->size(), kMostNamed); ++index)
        names += cat(index > 0 ? ", " : "", (*paths)[index].filename().string());
      if (paths->size() > kMostNamed) names += cat(" and ", paths->size() - kMostNamed, " more");
      if (!names.empty()) notes.push_back(cat("passed over (", why, "): ", names));
    }
    return notes;
  }

 private:
  void add(const fs::path& path) {
    Candidate found{path.string()};
    try {
      const io::Checkpoint checkpoint = runtime::open_checkpoint(found.path, asked_, io::Shards::some);
      found.part = recognise(checkpoint);
      if (!found.part) return others_.push_back(path);
      found.is_for_references = found.part == Part::denoiser && is_named_for_references(path.lexically_relative(root_));
      examine(checkpoint, /*is_whole=*/true, found);
    } catch (const Error& error) {
      found.fault = error.what();
    }
    candidates_.push_back(found);
  }

  [[noreturn]] void fail_to_find(Part part) const {
    constexpr int kMostFaults = 4;
    std::string faults;
    int count = 0;
    for (const std::optional<Part> kind : {std::optional(part), std::optional<Part>()}) {
      for (const Candidate& found : candidates_) {
        if (found.part == kind && count++ < kMostFaults) faults += cat("\n  passed over: ", found.fault);
      }
    }
    fail(root_.string(), " holds no H3 ", words_of(part), " that can be used; download one, or name it with ",
         flag_of(part), gguf_.empty() ? "" : ". GGUF files are not supported", faults);
  }

  const LoadOptions& asked_;
  fs::path root_;
  std::set<fs::path> seen_;
  std::vector<Candidate> candidates_;
  std::vector<fs::path> others_;
  std::vector<fs::path> gguf_;
};

/// The folder to search. For a lone denoiser it is the pipeline or the ComfyUI folder that the file lies in, if any.
fs::path root_of(const fs::path& model, bool is_denoiser) {
  if (!is_denoiser) return has_any(model / "models", kComfyFolders) ? model / "models" : model;
  const fs::path whole = fs::absolute(model).lexically_normal();
  fs::path folder = whole.parent_path();
  for (int level = 0; level < 3; ++level, folder = folder.parent_path()) {
    if (has_pipeline_index(folder) || is_folder(folder / "text_encoders")) return folder;
  }
  return whole.parent_path();
}

std::string indexed_path(const PipelineIndex& index, Part part, bool for_references = false) {
  const char* video_vae = index.has("video_vae") ? "video_vae" : "vae";
  const char* key =
      std::array{for_references ? "transformer_ref" : "transformer", "text_encoder", video_vae, "audio_vae"}.at(
          static_cast<size_t>(part));
  const fs::path folder = index.folder_of(key);
  const bool has_weights = has_entry_ending(folder, ".safetensors") || is_folder(folder / "source");
  return index.exists() && has_weights ? folder.string() : "";
}

std::string find_tokenizer(const fs::path& root, const PipelineIndex& index, const fs::path& text_encoder) {
  const fs::path beside = is_folder(text_encoder) ? text_encoder : text_encoder.parent_path();
  std::vector<fs::path> folders{index.folder_of("tokenizer"), root / "processor", root / "FL2VA/tokenizer",
                                root / "../comfy/text_encoders/qwen25_tokenizer"};
  if (!beside.empty()) folders.insert(folders.end(), {beside.parent_path() / "tokenizer", beside});
  for (const fs::path& folder : folders) {
    if (has_any(folder, std::array{"tokenizer.json", "vocab.json"})) return folder.string();
  }
  return "";
}

/// Each part's candidates, the best first.
using Offers = std::map<Part, std::vector<Candidate>>;

/// Leaves the denoisers for which there is one of each other part, and the other parts that fit the first of those.
void keep_fitting(Offers& offers, std::vector<std::string>& notes) {
  if (!offers.contains(Part::denoiser)) return;
  std::string first_fault;
  std::erase_if(offers[Part::denoiser], [&, others = offers](const Candidate& denoiser) {
    for (const auto& [part, offer] : others) {
      if (std::ranges::any_of(offer, [&](const Candidate& one) { return misfit(one, denoiser).empty(); })) continue;
      notes.push_back(cat("passed over: ", misfit(offer[0], denoiser)));
      if (first_fault.empty()) first_fault = cat(misfit(offer[0], denoiser), "; name another with ", flag_of(part));
      return true;
    }
    return false;
  });
  require(!offers[Part::denoiser].empty(), first_fault);
  const Candidate denoiser = offers[Part::denoiser][0];
  for (auto& [part, offer] : offers) {
    std::erase_if(offer, [&](const Candidate& one) {
      const std::string why = misfit(one, denoiser);
      if (!why.empty()) notes.push_back(cat("passed over: ", why));
      return !why.empty();
    });
  }
}

std::string why_not(const Candidate& other, const Candidate& best) {
  if (other.is_for_references != best.is_for_references)
    return other.is_for_references ? "for references" : "not for references";
  if (other.is_blind && !best.is_blind && other.bytes <= best.bytes) return "no vision tower";
  return other.bytes > best.bytes ? "larger" : other.bytes < best.bytes ? "less exact" : "as large, and later by name";
}

void take_best(const Offers& offers, PipelineFiles& files) {
  for (const auto& [part, offer] : offers) {
    files[part] = offer[0].path;
    if (part == Part::video_vae) files.canvas.grid = offer[0].pixels_per_latent * h3::kPatch;
    std::string others;
    for (size_t index = 1; index < offer.size(); ++index)
      others += cat(index > 1 ? ", " : "", offer[index].path, " (", why_not(offer[index], offer[0]), ")");
    if (others.empty()) continue;
    files.notes.push_back(cat("another ", words_of(part), " can be chosen with ", flag_of(part), ": ", others));
  }
}

void read_declared(const PipelineIndex& index, PipelineFiles& files) {
  files.canvas.short_side = index.size("canvas_short_edge", files.canvas.short_side);
  files.canvas.most_pixels = index.size("canvas_max_pixels", files.canvas.most_pixels);
  files.canvas.reference_side = index.size("reference_image_short_edge", files.canvas.reference_side);
  const fs::path denoiser(files[Part::denoiser]);
  files.is_for_references = is_named_for_references(denoiser.parent_path().filename() / denoiser.filename()) ||
                            (index.is_for_references() && denoiser == indexed_path(index, Part::denoiser));
}

}  // namespace

std::string_view name_of(Part part) {
  return std::array{"denoiser", "text_encoder", "video_vae", "audio_vae", "tokenizer"}.at(static_cast<size_t>(part));
}

Part parse_part(std::string_view text) { return parse_choice("part", text, kParts); }

Canvas choose_canvas(std::optional<int64_t> width, std::optional<int64_t> height, Canvas like, const CanvasRule& rule) {
  constexpr double kWidestRatio = 4;
  if (width && height) return {*width, *height};
  const double ratio = static_cast<double>(like.width) / static_cast<double>(like.height);
  require(ratio >= 1 / kWidestRatio && ratio <= kWidestRatio, "a picture of ", like.width, "x", like.height,
          " is outside H3's proportions, 1:4 to 4:1. Crop it, or give --width and --height to stretch it");
  const auto on_grid = [grid = static_cast<double>(rule.grid)](double pixels) {
    return static_cast<int64_t>(std::max(1.0, std::nearbyint(pixels / grid)) * grid);
  };
  if (width) return {*width, on_grid(static_cast<double>(*width) / ratio)};
  if (height) return {on_grid(static_cast<double>(*height) * ratio), *height};
  const double across = static_cast<double>(rule.short_side) * std::max(ratio, 1.0);
  const double down = static_cast<double>(rule.short_side) / std::min(ratio, 1.0);
  const double shrink = std::min(1.0, std::sqrt(static_cast<double>(rule.most_pixels) / (across * down)));
  return {on_grid(across * shrink), on_grid(down * shrink)};
}

PipelineFiles files_of(const std::map<std::string, std::string>& paths) {
  PipelineFiles files;
  for (const auto& [part, path] : paths) files[parse_part(part)] = path;
  return files;
}

bool is_pipeline_folder(const std::string& path) {
  const fs::path folder(path);
  return has_pipeline_index(folder) || is_folder(folder / "FL2VA") || has_any(folder / "models", kComfyFolders) ||
         (has_any(folder, kComfyFolders) && !io::path_exists(folder / "config.json"));
}

io::Checkpoint open_part(Part part, const std::string& path, const LoadOptions& asked) {
  const bool is_nested = part == Part::video_vae && is_folder(fs::path(path) / "source");
  io::Checkpoint checkpoint = runtime::open_checkpoint(is_nested ? (fs::path(path) / "source").string() : path, asked,
                                                       part == Part::text_encoder ? io::Shards::some : io::Shards::all);
  const std::optional<Part> found = recognise(checkpoint);
  require(found == part, path, " is not an H3 ", words_of(part), found ? cat(": it is the ", words_of(*found)) : "");
  return checkpoint;
}

PipelineFiles find_parts(const std::string& model, PipelineFiles named, const std::vector<Part>& needed,
                         const LoadOptions& asked, const PartsWanted& wanted) {
  require(io::path_exists(model), model, ": no such file or folder");
  const bool is_one_model = io::path_exists(fs::path(model) / "config.json") && has_entry_ending(model, ".safetensors");
  const bool is_denoiser = !is_folder(model) || (is_one_model && !is_pipeline_folder(model));
  if (is_denoiser && named[Part::denoiser].empty()) named[Part::denoiser] = model;
  fs::path root = root_of(model, is_denoiser);
  for (const char* task : {wanted.for_references ? "Ref2VA" : "FL2VA", "FL2VA"}) {
    if (!has_pipeline_index(root) && has_pipeline_index(root / task)) root /= task;
  }
  const PipelineIndex index(root);
  index.require_video();
  if (h3::declares_sampling(root)) named.folder = root;

  std::optional<Search> search;
  Offers offers;
  for (const Part part : needed) {
    if (part == Part::tokenizer) continue;
    if (named[part].empty()) named[part] = indexed_path(index, part, wanted.for_references);
    if (named[part].empty()) named[part] = indexed_path(index, part);
    if (!named[part].empty()) {
      offers[part] = {{.path = named[part], .part = part}};
      examine(open_part(part, named[part], asked), /*is_whole=*/false, offers[part][0]);
      continue;
    }
    if (!search) {
      // ComfyUI's other folders may hold thousands of files, and a lone file's folder may be anyone's home.
      const bool is_shallow = !index.exists() && (is_denoiser || is_folder(root / "text_encoders"));
      search.emplace(asked, root);
      for (const char* folder : kComfyFolders) search->scan(root / folder);
      search->scan(root, is_shallow ? kDeepestFolder : 0);
      for (const std::string& folder : wanted.other_folders) search->scan(folder);
      named.notes = search->passed_over();
    }
    offers[part] = search->usable(part, wanted);
  }
  keep_fitting(offers, named.notes);
  take_best(offers, named);
  if (named[Part::tokenizer].empty()) named[Part::tokenizer] = find_tokenizer(root, index, named[Part::text_encoder]);
  read_declared(index, named);
  return named;
}

}  // namespace halfbyte::jobs
