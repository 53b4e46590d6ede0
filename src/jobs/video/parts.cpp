#include "jobs/video/parts.h"

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <set>
#include <tuple>

#include "core/choice.h"
#include "io/limits.h"
#include "io/tensor_files.h"
#include "jobs/families.h"
#include "models/h3/reader.h"
#include "models/h3_vae/audio_vae.h"
#include "models/h3_vae/video_vae.h"
#include "models/qwen_vl/encoder.h"

namespace halfbyte::jobs {
namespace {

namespace fs = std::filesystem;
using namespace models;

constexpr int kDeepestFolder = 4;
constexpr std::array kIndexes{"modular_model_index.json", "model_index.json"};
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

/// Throws unless the checkpoint, which has the part's keys, can serve as that part.
void check_usable(Part part, const io::Checkpoint& checkpoint) {
  // The order of the QKV rows changes no shape.
  if (part == Part::denoiser) h3::Reader(checkpoint, h3::QkvOrder::banded).require_whole();
  if (part == Part::text_encoder) static_cast<void>(qwen_vl::Encoder(checkpoint));
  if (part == Part::video_vae) h3_vae::VideoVae(checkpoint).check_decoder();
  if (part == Part::audio_vae) h3_vae::AudioVae(checkpoint).check_decoder();
}

/// A checkpoint that was found, or why a file that may be one cannot be used.
struct Candidate {
  std::string path;
  std::optional<Part> part{};
  int64_t bytes = 0;
  std::string fault{};
};

class Search {
 public:
  explicit Search(const Choices& choices) : choices_(choices) {}

  void scan(const fs::path& folder, int depth = 0) {
    std::error_code ignored;
    if (depth > kDeepestFolder || !is_folder(folder) || !seen_.insert(fs::canonical(folder, ignored)).second) return;
    const bool is_sharded = has_entry_ending(folder, ".safetensors.index.json");
    if (is_sharded) add(folder);
    for (const fs::path& entry : entries_of(folder)) {
      if (!is_sharded && entry.extension() == ".safetensors") add(entry);
      has_gguf_ |= entry.extension() == ".gguf";
      scan(entry, depth + 1);
    }
  }

  std::string choose(Part part, const fs::path& root, std::vector<std::string>& notes) const {
    std::vector<Candidate> usable;
    std::ranges::copy_if(candidates_, std::back_inserter(usable),
                         [&](const Candidate& found) { return found.part == part && found.fault.empty(); });
    if (usable.empty()) fail_to_find(part, root);
    std::ranges::stable_sort(usable, {}, [&](const Candidate& found) { return rank_of(found, root); });
    if (usable.size() > 1) {
      std::string others;
      for (size_t index = 1; index < usable.size(); ++index) others += cat(index > 1 ? ", " : "", usable[index].path);
      notes.push_back(cat("another ", words_of(part), " can be chosen with ", flag_of(part), ": ", others));
    }
    return usable[0].path;
  }

 private:
  void add(const fs::path& path) {
    Candidate found{path.string()};
    try {
      const io::Checkpoint checkpoint = open_checkpoint(found.path, choices_, io::Shards::some);
      found.part = recognise(checkpoint);
      if (!found.part) return;
      found.bytes = checkpoint.files().file_bytes();
      check_usable(*found.part, checkpoint);
    } catch (const Error& error) {
      found.fault = error.what();
    }
    candidates_.push_back(found);
  }

  /// Only its name tells the denoiser for references from the one for prompts and keyframes. Of the two large parts the
  /// smallest file is the quickest, and of the VAEs the largest is the most exact.
  static std::tuple<bool, int64_t> rank_of(const Candidate& found, const fs::path& root) {
    std::string name = fs::path(found.path).lexically_relative(root).string();
    std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::tolower(letter); });
    const bool is_for_references =
        name.find("ref2v") != std::string::npos || name.find("transformer_ref") != std::string::npos;
    const bool is_vae = found.part == Part::video_vae || found.part == Part::audio_vae;
    return {is_for_references, is_vae ? -found.bytes : found.bytes};
  }

  [[noreturn]] void fail_to_find(Part part, const fs::path& root) const {
    constexpr int kMostFaults = 4;
    std::string faults;
    int count = 0;
    for (const std::optional<Part> kind : {std::optional(part), std::optional<Part>()}) {
      for (const Candidate& found : candidates_) {
        if (found.part == kind && count++ < kMostFaults) faults += cat("\n  passed over: ", found.fault);
      }
    }
    fail(root.string(), " holds no H3 ", words_of(part), " that can be used; download one, or name it with ",
         flag_of(part), has_gguf_ ? ". GGUF files are not supported" : "", faults);
  }

  const Choices& choices_;
  std::set<fs::path> seen_;
  std::vector<Candidate> candidates_;
  bool has_gguf_ = false;
};

/// The folder to search. For a lone denoiser it is the pipeline or the ComfyUI folder that the file lies in, if any.
fs::path root_of(const fs::path& model, bool is_denoiser) {
  if (!is_denoiser) return has_any(model / "models", kComfyFolders) ? model / "models" : model;
  const fs::path whole = fs::absolute(model).lexically_normal();
  fs::path folder = whole.parent_path();
  for (int level = 0; level < 3; ++level, folder = folder.parent_path()) {
    if (has_any(folder, kIndexes) || is_folder(folder / "text_encoders")) return folder;
  }
  return whole.parent_path();
}

Json read_index(const fs::path& root) {
  for (const char* name : kIndexes) {
    if (io::path_exists(root / name)) return Json::read_file(root / name);
  }
  return {};
}

/// An index names a Hub repository for each part even in a local copy, so only its `subfolder` counts.
fs::path subfolder_of(const fs::path& root, const Json& index, const char* key) {
  const Json& entry = index[key];
  const bool has_details = entry.is_array() && entry.array().size() > 2;
  const std::string name = has_details ? entry.array()[2]["subfolder"].string_or(key) : key;
  require(name.empty() || io::stays_in_folder(name), entry.where(), " names '", name,
          "', which is not a path inside its folder");
  return root / name;
}

std::string indexed_path(const fs::path& root, const Json& index, Part part) {
  const char* video_vae = index["video_vae"].is_null() ? "vae" : "video_vae";
  const char* key = std::array{"transformer", "text_encoder", video_vae, "audio_vae"}.at(static_cast<size_t>(part));
  const fs::path folder = subfolder_of(root, index, key);
  const bool has_weights = has_entry_ending(folder, ".safetensors") || is_folder(folder / "source");
  return !index.is_null() && has_weights ? folder.string() : "";
}

std::string find_tokenizer(const fs::path& root, const Json& index, const fs::path& text_encoder) {
  const fs::path beside = is_folder(text_encoder) ? text_encoder : text_encoder.parent_path();
  std::vector<fs::path> folders{subfolder_of(root, index, "tokenizer"), root / "processor", root / "FL2VA/tokenizer",
                                root / "../comfy/text_encoders/qwen25_tokenizer"};
  if (!beside.empty()) folders.insert(folders.end(), {beside.parent_path() / "tokenizer", beside});
  for (const fs::path& folder : folders) {
    if (has_any(folder, std::array{"tokenizer.json", "vocab.json"})) return folder.string();
  }
  return "";
}

h3::Shifts read_shifts(const fs::path& root, const Json& index) {
  const auto read = [&](const char* scheduler, const char* stream, double usual) {
    const fs::path config = subfolder_of(root, index, scheduler) / "scheduler_config.json";
    if (!index.is_null() && io::path_exists(config)) return Json::read_file(config)["shift"].number_or(usual);
    return index["_minimax_h3"]["sigma_shift_scales"][stream].number_or(usual);
  };
  return {read("scheduler", "video", h3::Shifts{}.video), read("audio_scheduler", "audio", h3::Shifts{}.audio)};
}

}  // namespace

std::string_view name_of(Part part) {
  return std::array{"denoiser", "text_encoder", "video_vae", "audio_vae", "tokenizer"}.at(static_cast<size_t>(part));
}

Part parse_part(std::string_view text) {
  return parse_choice("part", text,
                      {Part::denoiser, Part::text_encoder, Part::video_vae, Part::audio_vae, Part::tokenizer});
}

PipelineFiles files_of(const std::map<std::string, std::string>& paths) {
  PipelineFiles files;
  for (const auto& [part, path] : paths) files[parse_part(part)] = path;
  return files;
}

bool is_pipeline_folder(const std::string& path) {
  const fs::path folder(path);
  return has_any(folder, kIndexes) || is_folder(folder / "FL2VA") || has_any(folder / "models", kComfyFolders) ||
         (has_any(folder, kComfyFolders) && !io::path_exists(folder / "config.json"));
}

io::Checkpoint open_part(Part part, const std::string& path, const Choices& choices) {
  const bool is_nested = part == Part::video_vae && is_folder(fs::path(path) / "source");
  io::Checkpoint checkpoint = open_checkpoint(is_nested ? (fs::path(path) / "source").string() : path, choices,
                                              part == Part::text_encoder ? io::Shards::some : io::Shards::all);
  const std::optional<Part> found = recognise(checkpoint);
  require(found == part, path, " is not an H3 ", words_of(part), found ? cat(": it is the ", words_of(*found)) : "");
  return checkpoint;
}

PipelineFiles find_parts(const std::string& model, PipelineFiles named, const std::vector<Part>& needed,
                         const Choices& choices) {
  require(io::path_exists(model), model, ": no such file or folder");
  const bool is_one_model = io::path_exists(fs::path(model) / "config.json") && has_entry_ending(model, ".safetensors");
  const bool is_denoiser = !is_folder(model) || (is_one_model && !is_pipeline_folder(model));
  if (is_denoiser && named[Part::denoiser].empty()) named[Part::denoiser] = model;
  fs::path root = root_of(model, is_denoiser);
  if (!has_any(root, kIndexes) && has_any(root / "FL2VA", kIndexes)) root /= "FL2VA";
  const Json index = read_index(root);

  std::optional<Search> search;
  for (const Part part : needed) {
    if (part == Part::tokenizer) continue;
    if (named[part].empty()) named[part] = indexed_path(root, index, part);
    if (!named[part].empty()) {
      open_part(part, named[part], choices);
      continue;
    }
    if (!search) {
      // ComfyUI's other folders may hold thousands of files, and a lone file's folder may be anyone's home.
      const bool is_comfy = index.is_null() && is_folder(root / "text_encoders");
      search.emplace(choices);
      for (const char* folder : kComfyFolders) search->scan(root / folder);
      search->scan(root, is_comfy || (is_denoiser && index.is_null()) ? kDeepestFolder : 0);
    }
    named[part] = search->choose(part, root, named.notes);
  }
  if (named[Part::tokenizer].empty()) named[Part::tokenizer] = find_tokenizer(root, index, named[Part::text_encoder]);
  named.shifts = read_shifts(root, index);
  return named;
}

}  // namespace halfbyte::jobs
