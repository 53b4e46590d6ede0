#include "jobs/h3/video/prompts.h"

#include <sys/stat.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <tuple>

#include "core/error.h"
#include "core/out_of_memory.h"
#include "io/tensor_files.h"
#include "jobs/h3/video/fingerprint.h"
#include "models/h3/latents.h"

namespace halfbyte::jobs {
namespace {

namespace fs = std::filesystem;

constexpr const char* kFormatVersion = "1";
constexpr std::string_view kEntrySuffix = ".prompt.safetensors";
constexpr uintmax_t kMostCacheBytes = 2'000'000'000;

using jobs::hash_of;

size_t hash_of(std::string_view bytes) { return std::hash<std::string_view>{}(bytes); }

io::Metadata entry_metadata(const std::string& key, const Tensor& text) {
  return {{"format_version", kFormatVersion}, {"key", key}, {"checksum", cat(hash_of(text))}};
}

std::string identity_of(const io::Checkpoint& checkpoint, const Options& options, const std::string& cache,
                        bool with_pictures) {
  const std::string gpu = options.device.is_gpu() ? gpu::properties(options.device.gpu_index).name : "cpu";
  std::string layout;  // which --layout can choose
  for (const std::string& line : checkpoint.evidence()) layout += line;
  return cat(HALFBYTE_VERSION, " ", gpu, " ", name_of(options.dtype), " ", name_of(options.kernels), " ",
             hash_of(layout), " ", fingerprint(Part::text_encoder, checkpoint, cache, with_pictures));
}

std::string files_of(const io::Checkpoint& checkpoint) {
  std::string files;
  for (const io::SafetensorsFile& shard : checkpoint.files().shards()) {
    struct stat status {};
    if (stat(shard.path().c_str(), &status) == 0) files += cat(status.st_ino, " ", status.st_mtime, " ");
  }
  return files;
}

void drop_oldest_entries(const std::string& folder) {
  std::vector<std::tuple<fs::file_time_type, uintmax_t, fs::path>> entries;
  std::error_code problem;
  for (fs::directory_iterator item(folder, problem), end; !problem && item != end; item.increment(problem)) {
    if (!item->path().string().ends_with(kEntrySuffix)) continue;
    std::error_code gone;  // another run may be dropping entries too
    const uintmax_t bytes = item->file_size(gone);
    if (!gone) entries.emplace_back(item->last_write_time(gone), bytes, item->path());
  }
  std::ranges::sort(entries, std::greater());
  uintmax_t total = 0;
  for (const auto& [time, bytes, path] : entries) {
    total += bytes;
    if (total > kMostCacheBytes) fs::remove(path, problem);
  }
}

bool is_of_a_picture(const qwen_vl::Config& config, int32_t id) {
  return id == config.picture_token || id == config.clip_token || id == config.picture_start_token ||
         id == config.picture_end_token;
}

/// The mean time of two seen frames. A quarter of a second is a tie, which goes to the even digit.
std::string time_label(int64_t first, int64_t last) {
  const double seconds = static_cast<double>((first + last) * kFramesBetweenSeen) / (2 * kFramesPerSecond);
  const int64_t tenths = std::llrint(10 * seconds);
  return cat("<", tenths / 10, ".", tenths % 10, " seconds>");
}

}  // namespace

qwen_vl::Presentation present(const qwen_vl::Encoder& encoder, const Tokenize& tokenize, const std::string& prompt,
                              const std::vector<Media>& shown) {
  const qwen_vl::Config& config = encoder.config();
  const std::vector<int32_t> markers{config.picture_start_token, config.picture_token, config.picture_end_token};
  require(tokenize("<|vision_start|><|image_pad|><|vision_end|>") == markers, "the tokenizer is not that of ",
          encoder.checkpoint().path(), ", where <|image_pad|> is token ", config.picture_token,
          "; name a Qwen2 or Qwen3 one with --tokenizer");
  qwen_vl::Presentation presentation;
  const auto append = [&](const std::vector<int32_t>& ids) {
    presentation.ids.insert(presentation.ids.end(), ids.begin(), ids.end());
  };
  const auto show = [&](const Tensor& picture) {
    presentation.pictures.push_back(picture);
    append({config.picture_start_token});
    append(std::vector<int32_t>(grid_of(config.vision, picture).tokens(), pad_token(config, picture)));
    append({config.picture_end_token});
  };
  std::map<std::string_view, int> counts;
  const auto label = [&](std::string_view kind) { append(tokenize(cat("<", kind, " ", ++counts[kind], ">: "))); };
  for (const auto& [frames, sound] : shown) {
    if (sound) label("Audio");
    if (!frames) continue;
    label(frames.rows() == 1 ? "Picture" : "Video");
    if (frames.rows() == 1) {
      show(frames.reshape({frames.dim(1), frames.dim(2), frames.dim(3)}));
      continue;
    }
    std::vector<Tensor> seen;
    for (int64_t frame = 0; frame < frames.rows(); frame += kFramesBetweenSeen)
      seen.push_back(frames.slice_rows(frame, frame + 1));
    int64_t first = 0;
    for (const Tensor& piece : cut_clip(config.vision, join_rows(seen))) {
      append(tokenize(time_label(first, std::min(first + piece.rows(), std::ssize(seen)) - 1)));
      show(piece);
      first += piece.rows();
    }
  }
  const std::vector<int32_t> words = tokenize(prompt);
  require(
      std::ranges::none_of(words, [&](int32_t id) { return is_of_a_picture(config, id); }),
      "the prompt holds <|vision_start|>, <|image_pad|>, <|video_pad|> or <|vision_end|>, which only a keyframe or a "
      "reference can bring. Refer to those as <Picture 1> or <Video 1>");
  append(words);
  if (presentation.ids.empty()) append(tokenize("<|endoftext|>"));
  encoder.check(presentation);
  return presentation;
}

Tensor tags_of(const qwen_vl::Config& config, const qwen_vl::Presentation& presentation) {
  std::vector<int32_t> tags;
  tags.reserve(presentation.ids.size());
  for (const int32_t id : presentation.ids) tags.push_back(is_of_a_picture(config, id) ? 0 : 1);
  return Tensor::from(tags);
}

Options exact_options(const Options& denoiser) {
  return {.device = denoiser.device, .dtype = denoiser.dtype, .kernels = denoiser.kernels, .threads = denoiser.threads};
}

PromptEncoder::PromptEncoder(io::Checkpoint checkpoint, const Options& options, std::string cache)
    : model_(std::move(checkpoint)),
      options_(exact_options(options)),
      cache_(std::move(cache)),
      files_(files_of(model_.checkpoint())) {}

int64_t PromptEncoder::bytes(std::span<const qwen_vl::Presentation> presentations) const {
  return model_.bytes(options_, presentations);
}

std::string PromptEncoder::key_of(const qwen_vl::Presentation& presentation) const {
  const bool with_pictures = !presentation.pictures.empty();
  std::string& identity = identities_.at(with_pictures ? 1 : 0);
  // A file that has replaced the open one would lend its fingerprint to the old weights.
  if (cache_.empty() || (identity.empty() && files_of(model_.checkpoint()) != files_)) return "";
  if (identity.empty()) identity = identity_of(model_.checkpoint(), options_, cache_, with_pictures);
  std::string key = cat(identity, " ", Shape(presentation.ids.begin(), presentation.ids.end()));
  for (const Tensor& picture : presentation.pictures) key += cat(" ", picture.shape(), hash_of(picture));
  return key;
}

std::string PromptEncoder::path_of(const std::string& key) const {
  return cat(cache_, "/prompts/", hash_of(key), kEntrySuffix);
}

Tensor PromptEncoder::cached(const qwen_vl::Presentation& presentation) const {
  const std::string key = key_of(presentation);
  if (key.empty()) return {};
  try {
    const io::SafetensorsFile file(path_of(key));
    Tensor text = file.tensor("text").clone();
    if (file.metadata() != entry_metadata(key, text)) return {};
    std::error_code ignored;
    fs::last_write_time(file.path(), fs::file_time_type::clock::now(), ignored);
    return text;
  } catch (const Error&) {
    return {};  // absent or damaged: encoding replaces it
  }
}

PromptEncoder::Result PromptEncoder::encode(std::span<const qwen_vl::Presentation> presentations,
                                            const Progress& progress) const try {
  Context ctx(options_);
  Result result{model_.encode(ctx, presentations, progress), ""};
  for (const Tensor& text : result.embeddings) {
    require(models::h3::is_finite(text), model_.checkpoint().path(),
            " gave NaN or infinity. `halfbyte inspect --verify` finds damaged weights");
  }
  if (cache_.empty()) return result;
  try {
    for (size_t index = 0; index < presentations.size(); ++index) {
      const std::string key = key_of(presentations[index]);
      if (key.empty()) continue;
      const Tensor& text = result.embeddings[index];
      io::write_safetensors(path_of(key),
                            {{"text", text}, {"text_tags", tags_of(model_.config(), presentations[index])}},
                            entry_metadata(key, text));
    }
  } catch (const Error& error) {
    result.cache_fault = error.what();
  }
  drop_oldest_entries(cache_ + "/prompts");
  return result;
} catch (const OutOfMemory& shortage) {
  shortage.advise(
      "The text encoder needs less for a shorter prompt and for smaller keyframes, and with a lower --reference-size");
}

}  // namespace halfbyte::jobs
