#include "jobs/h3/sample/sampling.h"

#include <algorithm>
#include <iterator>

#include "core/error.h"
#include "core/scalar.h"

namespace halfbyte::jobs {
namespace {

using Declared = h3::DeclaredSampling;
using runtime::Sampler;

/// PDD's released adapters take 32 heads in 8 steps.
constexpr int64_t kHeadsPerStep = 4;
/// With fewer steps, neighbours differ too much for the step cache to hit.
constexpr int64_t kFewestStepsToCache = 20;

std::string preset_list() {
  std::string list;
  for (const std::string& name : preset_names()) list += cat(list.empty() ? "" : " or ", name);
  return list;
}

Declared find_preset(const std::string& name) {
  for (Declared& preset : h3::sampling_presets()) {
    if (preset.source != name) continue;
    preset.source.insert(0, "--preset ");
    return preset;
  }
  fail("unknown preset '", name, "': expected ", preset_list());
}

/// In order of precedence: the preset or else the adapters, then the checkpoint, its folder and the pipeline's.
class Declarations {
 public:
  Declarations(const h3::Model& model, const SampleRequest& request) {
    if (!request.preset.empty()) all_.push_back(find_preset(request.preset));
    for (const auto& [adapter, strength] : model.adapters()) {
      if (strength != 0 && request.preset.empty()) all_.push_back(adapter->sampling());
    }
    leading_ = all_.size();
    std::ranges::copy(h3::declared_by_checkpoint(model.reader().checkpoint()), std::back_inserter(all_));
    if (!request.pipeline_folder.empty())
      std::ranges::copy(h3::declared_by_folder(request.pipeline_folder), std::back_inserter(all_));
  }

  /// The first source with `member`, or an empty one. Given a `flag` to name, throws if two adapters disagree on it.
  template <class Value>
  Declared with(Value Declared::*member, std::string_view flag = {}) const {
    const auto first = std::ranges::find_if(all_, [&](const Declared& one) { return one.*member != Value{}; });
    if (first == all_.end()) return {};
    for (const Declared& other : std::span(all_).first(flag.empty() ? 0 : leading_)) {
      require(other.*member == Value{} || other.*member == *first.*member, first->source, " and ", other.source,
              " were distilled for different settings; choose with ", flag);
    }
    return *first;
  }

  /// `given`, or else the first declared value.
  template <class Value>
  std::optional<Value> unless(std::optional<Value> given, std::optional<Value> Declared::*member,
                              std::string_view flag) const {
    return given ? given : with(member, flag).*member;
  }

 private:
  std::vector<Declared> all_;
  size_t leading_ = 0;
};

[[noreturn]] void fail_unknown(const h3::Model& model, std::string_view what, std::string_view flags) {
  fail(model.reader().checkpoint().path(), model.config().has_gates ? " is" : " with its LoRA is",
       " a FastH3 model, but nothing says which ", what, " it was distilled for. Pass --preset ", preset_list(),
       ", or give ", flags);
}

void resolve_levels(const h3::Model& model, const SampleRequest& request, const Declarations& declared, Sampling& out) {
  require(!request.sigmas || !request.schedule, "give either --sigmas or --schedule, not both");
  const Declared fixed = request.sigmas || request.schedule ? Declared{} : declared.with(&Declared::levels, "--sigmas");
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
  const std::optional<int64_t> steps = declared.unless(request.steps, &Declared::steps, "--steps");
  if (steps && !request.steps)
    out.notes.push_back(cat("the number of steps is that of ", declared.with(&Declared::steps).source));
  const int64_t heads = model.bank_heads();
  out.schedule = request.schedule.value_or(default_schedule(out.sampler));
  out.levels = make_levels(*out.schedule, steps.value_or(heads > 0 ? ceil_div(heads, kHeadsPerStep) : kDefaultSteps));
}

/// A schedule keeps its number of steps, as under ComfyUI's `denoise`. Levels that were given or declared stay as they
/// are, so the run starts at the first that is low enough.
void apply_strength(double strength, Sampling& out) {
  require(strength > 0 && strength <= 1, "the strength must be above 0 and at most 1, not ", strength);
  if (out.schedule) {
    for (double& level : out.levels) level *= strength;
    return;
  }
  require(strength >= out.levels.back(), "the strength is ", strength, ", but this run's lowest noise level is ",
          out.levels.back());
  std::erase_if(out.levels, [&](double level) { return level > strength; });
}

void resolve_sparse(ResidentDenoiser& resident, const SampleRequest& request, const Declarations& declared,
                    int64_t rows, Sampling& out) {
  using enum SparseMethod;
  const h3::Model& model = resident.model();
  const std::string& path = model.reader().checkpoint().path();
  const bool is_tuned = resident.has_tuned_sparse_attention();
  const bool prefers_sol = request.fast && !request.sparse && !model.has_gates() && (is_tuned || request.sol_tau);
  const SparseMethod method = prefers_sol ? sol : h3::sparse_method(request.sparse, model.has_gates(), path);
  require(!request.sol_tau || method == sol, "--sol-tau needs --sparse sol");
  require(!request.vsa_sparsity || method == vsa, "--vsa-sparsity needs a FastH3 model, and ", path, " has no gates");
  // A preset also serves the releases that were distilled with dense attention.
  if (const Declared trained = declared.with(&Declared::vsa_sparsity); !request.sparse && request.preset.empty()) {
    require(method == vsa || trained.vsa_sparsity.value_or(0) == 0, trained.source, " declares VSA, but ", path,
            " has no gates (", h3::kGate, "). Use the FastH3 model or its LoRA, or pass --sparse none");
  }
  if (method == vsa) {
    const std::optional<double> sparsity =
        declared.unless(request.vsa_sparsity, &Declared::vsa_sparsity, "--vsa-sparsity");
    if (!sparsity) fail_unknown(model, "sparsity", "--vsa-sparsity");
    out.sparse = {.method = vsa, .vsa_sparsity = *sparsity};
  } else if (method == sol) {
    out.sparse = {.method = rows < request.sol.min_rows ? none : sol,
                  .tau = request.sol_tau.value_or(out.sparse.tau),
                  .dense_steps = request.sol.dense_steps.value_or(ceil_div(out.steps(), 5)),
                  .dense_blocks = request.sol.dense_blocks};
    if (out.sparse.method == none)
      out.notes.push_back(cat("attention stays dense: Sol starts at ", request.sol.min_rows, " tokens"));
  }
  h3::check_recipe(out.sparse);
  if (out.sparse.method != none && !is_tuned)
    out.notes.emplace_back(
        "sparse attention runs in plain loops here: it is tuned for CPUs, and for bf16 on NVIDIA GPUs");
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
  for (const Declared& preset : h3::sampling_presets()) names.push_back(preset.source);
  return names;
}

Sampling resolve_sampling(ResidentDenoiser& resident, const SampleRequest& request, int64_t rows) {
  const h3::Model& model = resident.model();
  model.reader().require_whole();
  const Declarations declared(model, request);
  const std::string unsupported = declared.with(&Declared::unsupported_scheduler).unsupported_scheduler;
  require(request.sampler || unsupported.empty(), unsupported,
          "; name a sampler to use in its place, such as --sampler euler");
  // These were distilled for Euler's steps between their own levels.
  const bool has_own_levels =
      !declared.with(&Declared::levels).levels.empty() || model.has_gates() || model.bank_heads() > 0;
  const bool is_distilled = model.has_gates() || model.bank_heads() > 0 ||
                            declared.with(&Declared::steps).steps.value_or(kFewestStepsToCache) < kFewestStepsToCache;
  Sampling out{.sampler = request.sampler.value_or(has_own_levels ? Sampler::euler : Sampler::res_multistep),
               .attention = request.fast ? resident.fastest_attention() : resident.ctx().options().attention};
  resolve_levels(model, request, declared, out);
  apply_strength(request.strength, out);
  out.shifts = {
      declared.unless(request.shift_video, &Declared::shift_video, "--shift-video").value_or(out.shifts.video),
      declared.unless(request.shift_audio, &Declared::shift_audio, "--shift-audio").value_or(out.shifts.audio)};
  runtime::check_shifts(out.shifts);
  resolve_sparse(resident, request, declared, rows, out);
  if (request.step_cache) {
    require(*request.step_cache > 0 && *request.step_cache <= 1e3,
            "the step cache's threshold must be above 0, such as ", request.cache.threshold, ", not ",
            *request.step_cache);
    require(!is_distilled, "--step-cache cannot apply to a distilled model, none of whose few steps can be skipped");
    out.step_cache = {*request.step_cache, request.cache.warmup, request.cache.limit};
  } else if (request.fast && !is_distilled && out.steps() >= kFewestStepsToCache) {
    out.step_cache = request.cache;
  }
  if (request.fast) out.notes.push_back(fast_note(out));
  return out;
}

}  // namespace halfbyte::jobs
