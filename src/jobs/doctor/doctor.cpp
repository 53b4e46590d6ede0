#include "jobs/doctor/doctor.h"

#include <cmath>

#include "core/choice.h"
#include "kernels/backend.h"
#include "runtime/measure.h"
#include "selftest/self_check.h"
#include "selftest/trial.h"

namespace halfbyte::jobs {
namespace {

using namespace selftest;

/// A message may name a source file or a library, whose folders may name their owner.
std::string without_folders(std::string message) {
  const size_t first = message.find('/');
  if (first != std::string::npos) message.erase(first, message.rfind('/') + 1 - first);
  return message;
}

struct TrialResult {
  std::string name;
  double bound;
  double error = NAN;
  double seconds = 0;
  std::optional<std::string> message{};  ///< of what the trial threw
  std::vector<std::string> used{};

  bool is_ok() const { return !message && error <= bound; }

  Json to_json() const {
    Json json = Json::Object{{"name", name}, {"ok", is_ok()}, {"bound", bound}};
    if (message) {
      json.set("message", *message);
    } else {
      json.set("seconds", seconds);
      json.set("error", std::isfinite(error) ? Json(error) : Json());
    }
    json.set("used", Json::Array(used.begin(), used.end()));
    return json;
  }
};

TrialResult run_trial(const Trial& trial, const Side& side) {
  TrialResult result{trial.name, trial.bound};
  try {
    const Step step = trial.setup(side);
    result.error = error_of(trial, step, side);
    // The first run has loaded the kernels and grown the arena.
    const runtime::Stopwatch watch;
    step(side.ctx);
    side.ctx.synchronize();
    result.seconds = watch.seconds();
  } catch (const std::exception& error) {
    result.message = without_folders(error.what());
  }
  result.used = side.ctx.uses();
  side.ctx.forget_uses();
  return result;
}

Json describe_machine(const Context& ctx) {
  Json machine = Json::Object{{"gpus", gpu::count()}};
  if (!ctx.device().is_gpu()) {
    const std::string reason = gpu::count() == 0 ? gpu::why_absent() : gpu::why_unsupported(gpu::properties(0));
    if (!reason.empty()) machine.set("why_no_gpu", reason);
    return machine;
  }
  machine.set("multiprocessors", ctx.gpu().multiprocessors);
  machine.set("memory_bytes", ctx.gpu().memory_bytes);
  machine.set("status", has_been_run(ctx.gpu()) ? "run" : "compiled only");
  for (const kernels::Library& library : kernels::gpu_libraries()) machine.set(library.name, !library.version.empty());
  return machine;
}

Json versions_with_libraries(const Context& ctx) {
  Json found = runtime::versions(ctx);
  if (!ctx.device().is_gpu()) return found;
  for (const kernels::Library& library : kernels::gpu_libraries()) {
    if (!library.version.empty()) found.set(library.name, library.version);
  }
  return found;
}

std::vector<Recipe> recipes_for(const LoadOptions& asked, const Options& options) {
  if (!asked.recipe.empty()) return {options.eight_bit_recipe};
  std::vector<Recipe> recipes;
  if (asked.precision.empty() || options.precision == Precision::w4a8) recipes = kEightBitRecipes;
  if (asked.precision.empty() || options.precision == Precision::w4a4)
    recipes.insert(recipes.end(), {Recipe::nvfp4, Recipe::mxfp4});
  return recipes;
}

}  // namespace

Json examine(Context& ctx, const std::vector<Recipe>& recipes, const Progress& progress) {
  const runtime::Stopwatch watch;
  Plan plan{ctx, {Recipe::wide}, ctx.device().is_gpu()};
  for (const Recipe recipe : recipes) plan.recipes.push_back(recipe);
  add_all_trials(plan);
  for (const AttentionMode mode : {AttentionMode::int8, AttentionMode::int8_fp8})
    add_quantized_attention_trial(plan, mode);

  Context reference({.dtype = ctx.dtype(), .kernels = KernelSet::reference, .threads = ctx.options().threads});
  const Json machine = describe_machine(ctx);
  const Json found = versions_with_libraries(ctx);
  kernels::forbid_fallbacks(ctx);
  ctx.forget_uses();
  Json::Array entries;
  bool ok = true;
  for (const Trial& trial : plan.trials) {
    const TrialResult result = run_trial(trial, {ctx, reference});
    entries.push_back(result.to_json());
    ok = ok && result.is_ok();
    if (progress) progress(std::ssize(entries), std::ssize(plan.trials));
  }
  // Each entry lists the kernels that it used, and the recipes stand for the precisions.
  Json run = runtime::describe_run(ctx, plan.recipes);
  run.erase("used");
  run.erase("precision");
  return Json::Object{{"ok", ok},          {"seconds", watch.seconds()}, {"run", run},
                      {"versions", found}, {"machine", machine},         {"kernels", entries}};
}

Json examine(const LoadOptions& asked, const Progress& progress) {
  Context ctx(runtime::resolve_as_asked(asked));
  return examine(ctx, recipes_for(asked, ctx.options()), progress);
}

}  // namespace halfbyte::jobs
