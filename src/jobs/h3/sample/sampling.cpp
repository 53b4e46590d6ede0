#include "jobs/h3/sample/sampling.h"

#include <algorithm>
#include <filesystem>

#include "core/error.h"
#include "core/scalar.h"
#include "io/tensor_files.h"
#include "jobs/h3/video/parts.h"

namespace halfbyte::jobs {
namespace {

namespace fs = std::filesystem;
using runtime::Sampler;

constexpr const char* kFastVideoFile = "fastvideo_inference.json";
/// PDD's released adapters take 32 heads in 8 steps.
constexpr int64_t kHeadsPerStep = 4;
/// With fewer steps, neighbours differ too much for the step cache to hit.
constexpr int64_t kFewestStepsToCache = 20;

/// The settings that one source declares.
struct Declaration : h3::DeclaredSampling {
  std::string source;
};

std::vector<Declaration> presets() {
  return {{{{0.999, 0.874, 0.749, 0.624, 0.5, 0.375, 0.25, 0.125}, 8, 10, 3, 0.8}, "fasth3-v2"},
          {{{0.999, 0.749, 0.5, 0.25}, 4, 12, 3, 0.9}, "fasth3-4step"}};
}

std::string preset_list() {
  std::string list;
  for (const std::string& name : preset_names()) list += cat(list.empty() ? "" : " or ", name);
  return list;
}

Declaration find_preset(const std::string& name) {
  for (Declaration& preset : presets()) {
    if (preset.source != name) continue;
    preset.source.insert(0, "--preset ");
    return preset;
  }
  fail("unknown preset '", name, "': expected ", preset_list());
}

std::optional<double> optional_number(const Json& value) {
  return value.is_null() ? std::nullopt : std::optional(value.number());
}

/// `full` is the value that stands for pure noise.
Declaration read_levels(const fs::path& path, const Json& list, double full) {
  if (list.is_null()) return {{}, path};
  std::vector<double> levels;
  for (const Json& value : list.array()) levels.push_back(value.number() / full);
  levels = runtime::checked_levels(levels, full == 1 ? list.where() : cat(list.where(), " / ", full));
  return {{levels, std::ssize(levels)}, path};
}

Declaration read_fastvideo(const fs::path& path) {
  const Json json = Json::read_file(path);
  const auto refuse_unless = [&](bool is_served, std::string_view key, std::string_view what) {
    require(is_served, json[key].where(), " is ", json[key].dump(), ", but ", what, " is not supported");
  };
  const char* omni = "FastH3 Omni's attention, with tiles of 128 rows and tiled references,";
  refuse_unless(json["vsa_tile_size"].integer_or(kSparseBlock) == kSparseBlock, "vsa_tile_size", omni);
  refuse_unless(json["vsa_ref_policy"].is_null(), "vsa_ref_policy", omni);
  refuse_unless(json["guidance_scale"].number_or(1) == 1, "guidance_scale", "guidance");
  const std::string backend = json["attention_backend"].string_or("");
  const bool is_sparse = backend.find("SPARSE") != std::string::npos || backend.find("VSA") != std::string::npos;
  refuse_unless(!is_sparse || backend == "VIDEO_SPARSE_ATTN_H3", "attention_backend",
                "any sparse attention other than VIDEO_SPARSE_ATTN_H3, such as the vsa2 router,");
  Declaration declared = read_levels(path, json["dmd_denoising_steps"], 1000);
  declared.shift_video = optional_number(json["video_scheduler_shift"]);
  declared.shift_audio = optional_number(json["audio_scheduler_shift"]);
  declared.vsa_sparsity = optional_number(json["vsa_sparsity"]);
  return declared;
}

/// The denoiser's folder or the one above it may hold FastVideo's file, or an index with `base_schedule`.
Declaration declared_around(const std::string& model) {
  fs::path folder = fs::absolute(model).lexically_normal();
  if (!folder.has_filename() || !fs::is_directory(folder)) folder = folder.parent_path();
  for (const fs::path& root : {folder, folder.parent_path()}) {
    if (io::path_exists(root / kFastVideoFile)) return read_fastvideo(root / kFastVideoFile);
    if (const fs::path index = root / "model_index.json"; io::path_exists(index))
      return read_levels(index, Json::read_file(index)["_minimax_h3"]["base_schedule"], 1);
  }
  return {};
}

/// ComfyUI builds its model from the header's `config`.
runtime::Shifts shifts_in_header(const io::Checkpoint& checkpoint, const runtime::Shifts& usual) {
  const auto header = checkpoint.metadata().find("config");
  if (header == checkpoint.metadata().end()) return usual;
  const Json config = Json::parse(header->second, cat(checkpoint.path(), ": the header's config"))["transformer"];
  return {config["sigma_shift_video"].number_or(usual.video), config["sigma_shift_audio"].number_or(usual.audio)};
}

/// A preset stands for all that is declared. Otherwise the adapters come before the model's folder.
class Declarations {
 public:
  Declarations(const h3::Model& model, const std::string& preset) {
    if (!preset.empty()) {
      leading_.push_back(find_preset(preset));
    } else {
      for (const auto& [adapter, strength] : model.adapters()) {
        if (strength != 0) leading_.push_back({adapter->sampling(), adapter->path()});
      }
    }
    folder_ = declared_around(model.reader().checkpoint().path());
  }

  /// The first source with `member`, or an empty one. Throws, naming `flag`, if two adapters disagree on it.
  template <class Value>
  Declaration with(Value h3::DeclaredSampling::*member, std::string_view flag) const {
    const Declaration* found = nullptr;
    for (const Declaration& other : leading_) {
      if (other.*member == Value{}) continue;
      if (found == nullptr) found = &other;
      require(found->*member == other.*member, found->source, " and ", other.source,
              " were distilled for different settings; choose with ", flag);
    }
    return found != nullptr ? *found : folder_.*member != Value{} ? folder_ : Declaration{};
  }

  /// True if any source has `member`.
  template <class Value>
  bool has(Value h3::DeclaredSampling::*member) const {
    const auto has_it = [&](const Declaration& one) { return one.*member != Value{}; };
    return has_it(folder_) || std::ranges::any_of(leading_, has_it);
  }

 private:
  std::vector<Declaration> leading_;
  Declaration folder_;
};

[[noreturn]] void fail_unknown(const h3::Model& model, std::string_view what, std::string_view flags) {
  fail(model.reader().checkpoint().path(), model.config().has_gates ? " is" : " with its LoRA is",
       " a FastH3 model, but nothing says which ", what, " it was distilled for. Pass --preset ", preset_list(),
       ", or give ", flags);
}

void settle_levels(const h3::Model& model, const SampleRequest& request, const Declarations& declared, Sampling& out) {
  require(!request.sigmas || !request.schedule, "give either --sigmas or --schedule, not both");
  const Declaration fixed =
      request.sigmas || request.schedule ? Declaration{} : declared.with(&Declaration::levels, "--sigmas");
  if (request.sigmas || !fixed.levels.empty()) {
    const std::string source = request.sigmas ? "--sigmas" : fixed.source;
    out.levels = runtime::checked_levels(request.sigmas.value_or(fixed.levels), source);
    require(request.steps.value_or(out.steps()) == out.steps(), source, " gives ", out.steps(),
            " noise levels, but --steps is ", request.steps.value_or(0), ". Leave --steps out",
            request.sigmas ? "" : ", or replace the levels with --sigmas or --schedule");
    if (!request.sigmas) out.notes.push_back(cat("the noise levels are those of ", source));
    return;
  }
  if (model.has_gates() && !request.schedule) fail_unknown(model, "schedule", "--sigmas and --vsa-sparsity");
  std::optional<int64_t> steps = request.steps;
  if (const Declaration counted = steps ? Declaration{} : declared.with(&Declaration::steps, "--steps");
      counted.steps) {
    steps = counted.steps;
    out.notes.push_back(cat("the number of steps is that of ", counted.source));
  }
  if (!steps && model.bank_heads() > 0) steps = ceil_div(model.bank_heads(), kHeadsPerStep);
  out.schedule = request.schedule.value_or(usual_schedule(out.sampler));
  out.levels = make_levels(*out.schedule, steps.value_or(kUsualSteps));
}

void settle_sparse(const h3::Model& model, const SampleRequest& request, const Declarations& declared, int64_t rows,
                   Sampling& out) {
  using enum SparseMethod;
  const std::string& path = model.reader().checkpoint().path();
  const bool prefers_sol = request.fast && !request.sparse && !model.has_gates();
  const SparseMethod method = prefers_sol ? sol : h3::sparse_method(request.sparse, model.has_gates(), path);
  require(!request.sol_tau || method == sol, "--sol-tau needs --sparse sol");
  require(!request.vsa_sparsity || method == vsa, "--vsa-sparsity needs a FastH3 model, and ", path, " has no gates");
  if (method != vsa && declared.has(&Declaration::vsa_sparsity))
    out.notes.emplace_back("a VSA sparsity is declared, but there are no gates, so VSA does not run");
  if (method == vsa) {
    const std::optional<double> sparsity =
        request.vsa_sparsity ? request.vsa_sparsity
                             : declared.with(&Declaration::vsa_sparsity, "--vsa-sparsity").vsa_sparsity;
    if (!sparsity) fail_unknown(model, "sparsity", "--vsa-sparsity");
    out.sparse = {.method = vsa, .vsa_sparsity = *sparsity};
  } else if (method == sol && rows < h3::kSolFewestRows) {
    if (request.sparse) out.notes.push_back(cat("attention stays dense: Sol starts at ", h3::kSolFewestRows, " rows"));
  } else if (method == sol) {
    out.sparse = h3::sol_recipe(out.steps());
    out.sparse.tau = request.sol_tau.value_or(out.sparse.tau);
  }
}

std::string fast_note(const Sampling& sampling) {
  std::string note = cat("--fast: ", name_of(sampling.attention), " attention, ");
  note += sampling.sparse.method == SparseMethod::none ? "dense"
                                                       : cat("sparse with ", h3::sparse_name(sampling.sparse.method));
  return note + (sampling.step_cache ? ", the step cache" : ", no step cache");
}

}  // namespace

std::vector<std::string> preset_names() {
  std::vector<std::string> names;
  for (const Declaration& preset : presets()) names.push_back(preset.source);
  return names;
}

Sampling settle(ResidentDenoiser& resident, const SampleRequest& request, int64_t rows) {
  const h3::Model& model = resident.model();
  const Declarations declared(model, request.preset);
  // These were distilled for Euler's steps between their own levels.
  const bool has_own_levels = declared.has(&Declaration::levels) || model.has_gates() || model.bank_heads() > 0;
  const bool is_distilled = has_own_levels || declared.has(&Declaration::steps);
  Sampling out{.sampler = request.sampler.value_or(has_own_levels ? Sampler::euler : Sampler::res_multistep),
               .attention = request.fast ? resident.fastest_attention() : resident.ctx().options().attention};
  settle_levels(model, request, declared, out);

  const PipelineFiles around = find_parts(model.reader().checkpoint().path(), {}, {});
  require(request.sampler || around.scheduler_fault.empty(), around.scheduler_fault,
          "; name a sampler to use in its place, such as --sampler euler");
  const runtime::Shifts usual =
      shifts_in_header(model.reader().checkpoint(), request.folder_shifts.value_or(around.shifts));
  out.shifts.video = request.shift_video
                         ? *request.shift_video
                         : declared.with(&Declaration::shift_video, "--shift-video").shift_video.value_or(usual.video);
  out.shifts.audio = request.shift_audio
                         ? *request.shift_audio
                         : declared.with(&Declaration::shift_audio, "--shift-audio").shift_audio.value_or(usual.audio);
  runtime::check_shifts(out.shifts);

  settle_sparse(model, request, declared, rows, out);
  h3::check_recipe(out.sparse);
  if (request.step_cache) {
    require(*request.step_cache > 0 && *request.step_cache <= 1e3,
            "the step cache's threshold must be above 0, such as ", runtime::StepCacheSettings{}.threshold, ", not ",
            *request.step_cache);
    require(!is_distilled, "--step-cache cannot apply to a distilled model, none of whose few steps can be skipped");
    out.step_cache = {.threshold = *request.step_cache};
  } else if (request.fast && !is_distilled && out.steps() >= kFewestStepsToCache) {
    out.step_cache.emplace();
  }
  if (request.fast) out.notes.push_back(fast_note(out));
  return out;
}

}  // namespace halfbyte::jobs
