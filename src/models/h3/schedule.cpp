#include "models/h3/schedule.h"

#include <algorithm>
#include <functional>
#include <iterator>

#include "core/error.h"
#include "io/checkpoint.h"
#include "io/lora_settings.h"
#include "io/tensor_files.h"
#include "models/h3/pipeline_index.h"

namespace halfbyte::models::h3 {
namespace {

namespace fs = std::filesystem;

constexpr const char* kFastVideoFile = "fastvideo_inference.json";
constexpr std::string_view kOmni = "as in FastH3 Omni, which is not supported";

std::vector<double> read_levels(const io::LoraSettings& settings) {
  const auto schedule = settings.find_given({"base_schedule", "dmd_denoising_steps"});
  if (!schedule) return {};
  std::vector<double> levels = schedule->numbers();
  const double top = schedule->key == "base_schedule" ? 1 : 1000;
  if (levels.back() == 0) levels.pop_back();
  if (levels.empty() || levels.front() > top || levels.back() <= 0 ||
      std::ranges::adjacent_find(levels, std::less_equal()) != levels.end())
    schedule->refuse(cat("but noise levels must fall from at most ", top, " towards 0"));
  for (double& level : levels) level /= top;
  return levels;
}

std::optional<double> read_shift(const io::LoraSettings& settings, std::initializer_list<std::string_view> keys) {
  const auto shift = settings.find_given(keys);
  if (!shift) return {};
  if (shift->number() <= 0) shift->refuse("but a shift must be positive");
  return shift->number();
}

/// PDD's `pdd_num_steps` counts heads, of which each step blends `pdd_block_size`.
std::optional<int64_t> read_bank_steps(const io::LoraSettings& settings, int64_t heads) {
  if (const auto grid = settings.find_given({"sglang_pdd_config", "pdd_sigmas"}))
    grid->refuse("but only banks whose heads divide the noise levels evenly can run");
  if (const auto count = settings.find_given({"pdd_num_steps"}); count && count->count() != heads)
    count->refuse(heads == 0 ? "but no bank of output heads" : cat("but banks of ", heads, " heads"));
  const auto block = settings.find_given({"pdd_block_size"});
  if (!block) return {};
  if (heads == 0 || heads % block->count() != 0) block->refuse(cat("but banks of ", heads, " heads"));
  return heads / block->count();
}

std::optional<double> read_sparsity(const io::LoraSettings& settings) {
  if (const auto tile = settings.find_given({"vsa_tile_size"}); tile && tile->as_number() != 64)
    tile->refuse(cat("and so tiles of other than 64 tokens, ", kOmni));
  if (const auto policy = settings.find_given({"vsa_ref_policy"}))
    policy->refuse(cat("and so tiled references, ", kOmni));
  const auto sparsity = settings.find_given({"vsa_sparsity"});
  if (!sparsity) return {};
  if (sparsity->number() < 0 || sparsity->number() >= 1) sparsity->refuse("but it must be at least 0 and under 1");
  return sparsity->number();
}

/// FastVideo's LoRAs record no settings, but they name the model that they were extracted from.
DeclaredSampling read_release(const io::LoraSettings& settings) {
  const auto release = settings.find_given({"finetuned_model"});
  const std::string name = release ? release->text() : "";
  const auto has = [&](std::string_view part) { return name.find(part) != std::string::npos; };
  const bool is_v2 = has("-8-step-v2");
  if (!name.starts_with("fastvideo/fastvideo-fasth3-") || !(is_v2 || (has("-4-step-") && has("-v1")))) return {};
  DeclaredSampling preset = sampling_presets()[is_v2 ? 0 : 1];
  if (has("-dense")) preset.vsa_sparsity.reset();
  return preset;
}

/// `first`, with its gaps filled from `second`.
DeclaredSampling merged(DeclaredSampling first, const DeclaredSampling& second) {
  if (first.levels.empty()) first.levels = second.levels;
  if (!first.steps) first.steps = second.steps;
  for (const auto member :
       {&DeclaredSampling::shift_video, &DeclaredSampling::shift_audio, &DeclaredSampling::vsa_sparsity}) {
    if (!(first.*member)) first.*member = second.*member;
  }
  return first;
}

DeclaredSampling read_fastvideo(const std::string& path) {
  const io::LoraSettings settings(path, "it", Json::read_file(path));
  if (const auto guidance = settings.find_given({"guidance_scale"}); guidance && guidance->number() != 1)
    guidance->refuse("but guidance is not supported");
  DeclaredSampling declared = declared_sampling(settings);
  const auto backend = settings.find_given({"attention_backend"});
  if (!backend || backend->text() == "video_sparse_attn_h3") return declared;
  if (backend->text().find("sparse") != std::string::npos || backend->text().find("vsa") != std::string::npos)
    backend->refuse("but of sparse attention only VIDEO_SPARSE_ATTN_H3 is supported, and not the vsa2 router");
  declared.vsa_sparsity.reset();
  return declared;
}

}  // namespace

std::vector<DeclaredSampling> sampling_presets() {
  return {{"fasth3-v2", {0.999, 0.874, 0.749, 0.624, 0.5, 0.375, 0.25, 0.125}, 8, 10, 3, 0.8},
          {"fasth3-4step", {0.999, 0.749, 0.5, 0.25}, 4, 12, 3, 0.9}};
}

DeclaredSampling declared_sampling(const io::LoraSettings& settings, int64_t heads) {
  DeclaredSampling declared{
      .source = settings.path(),
      .levels = read_levels(settings),
      .steps = read_bank_steps(settings, heads),
      .shift_video = read_shift(settings, {"video_shift", "shift_video", "flow_shift", "video_scheduler_shift"}),
      .shift_audio = read_shift(settings, {"audio_shift", "shift_audio", "audio_flow_shift", "audio_scheduler_shift"}),
      .vsa_sparsity = read_sparsity(settings)};
  if (!declared.levels.empty()) declared.steps = std::ssize(declared.levels);
  // Some files give a range, such as "4-8", which leaves the choice to the user.
  const auto steps = settings.find_given({"sampler_steps", "transformer_forwards"});
  if (!declared.steps && steps && steps->as_number()) declared.steps = steps->count();
  return merged(declared, read_release(settings));
}

bool declares_sampling(const std::string& folder) {
  return has_pipeline_index(folder) || io::path_exists(fs::path(folder) / kFastVideoFile);
}

std::vector<DeclaredSampling> declared_by_folder(const std::string& folder) {
  std::vector<DeclaredSampling> all;
  if (const fs::path path = fs::path(folder) / kFastVideoFile; io::path_exists(path))
    all.push_back(read_fastvideo(path));
  const PipelineIndex index(folder);
  all.push_back({.source = folder,
                 .shift_video = index.shift("scheduler", "video"),
                 .shift_audio = index.shift("audio_scheduler", "audio"),
                 .unsupported_scheduler = index.unsupported_scheduler()});
  all.push_back(declared_sampling(index.own_settings()));
  return all;
}

std::vector<DeclaredSampling> declared_by_checkpoint(const io::Checkpoint& checkpoint) {
  const io::Metadata& header = checkpoint.metadata();
  const std::string& path = checkpoint.path();
  std::vector all{
      declared_sampling({path, std::string(io::kHeaderSource), Json::Object(header.begin(), header.end())})};
  // ComfyUI builds its model from this entry.
  if (header.contains("config")) {
    const io::LoraSettings config(path, "the header's config",
                                  Json::parse(header.at("config"), cat(path, ": the header's config"))["transformer"]);
    all.push_back({.source = path,
                   .shift_video = read_shift(config, {"sigma_shift_video"}),
                   .shift_audio = read_shift(config, {"sigma_shift_audio"})});
  }
  fs::path folder = fs::absolute(checkpoint.folder() + "/").lexically_normal().parent_path();
  if (!declares_sampling(folder)) folder = folder.parent_path();
  std::ranges::copy(declared_by_folder(folder), std::back_inserter(all));
  return all;
}

void keep_declared_sampling(const io::Checkpoint& source, io::Metadata& header) {
  DeclaredSampling first;
  for (const DeclaredSampling& one : declared_by_checkpoint(source)) first = merged(first, one);
  const auto keep = [&](const char* key, const Json& value) { header.emplace(key, value.dump()); };
  if (!first.levels.empty()) keep("base_schedule", Json::Array(first.levels.begin(), first.levels.end()));
  if (first.steps) keep("sampler_steps", *first.steps);
  if (first.vsa_sparsity) keep("vsa_sparsity", *first.vsa_sparsity);
  // The base model's own shifts stay open to the folder that the copy is put in.
  if (first.shift_video && (first.steps || first.shift_video != Shifts{}.video))
    keep("video_shift", *first.shift_video);
  if (first.shift_audio && (first.steps || first.shift_audio != Shifts{}.audio))
    keep("audio_shift", *first.shift_audio);
}

}  // namespace halfbyte::models::h3
