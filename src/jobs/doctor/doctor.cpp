#include "jobs/doctor/doctor.h"

#include <cmath>

#include "formats/codecs.h"
#include "jobs/doctor/trial.h"
#include "jobs/measure.h"
#include "jobs/versions.h"

#ifdef HALFBYTE_WITH_GPU
#include "kernels/gpu/sm80/cublas.h"
#endif

namespace halfbyte::jobs {
namespace {

using namespace doctor;

constexpr void (*kFamilies[])(Plan&) = {add_linear_trials,    add_prepare_trials,          add_elementwise_trials,
                                        add_attention_trials, add_delta_net_trials,        add_sparse_attention_trials,
                                        add_expert_trials,    add_hyper_connection_trials, add_vae_trials,
                                        add_backward_trials};

/// A message may name a source file or a library, whose folders may name their owner.
std::string without_folders(std::string message) {
  const size_t first = message.find('/');
  if (first != std::string::npos) message.erase(first, message.rfind('/') + 1 - first);
  return message;
}

Results downloaded(Context& ctx, Results results) {
  for (Tensor& result : results) result = ctx.download(result);
  return results;
}

/// The 8-bit floats of a host tensor as f32; any other as it is.
Tensor readable(const Tensor& result) {
  if (result.dtype() != DType::e4m3 && result.dtype() != DType::e8m0) return result;
  Tensor values = Tensor::empty(result.shape(), DType::f32);
  for (int64_t row = 0; row < result.rows(); ++row) {
    for (int64_t col = 0; col < result.cols(); ++col) {
      const uint8_t code = result.row<uint8_t>(row)[col];
      values.row<float>(row)[col] = result.dtype() == DType::e4m3 ? decode_e4m3(code) : decode_e8m0(code);
    }
  }
  return values;
}

/// NaN if any is.
double largest_error(const Results& actual, const Results& expected) {
  HB_ASSERT(!actual.empty() && actual.size() == expected.size());
  double largest = 0;
  for (size_t i = 0; i < actual.size() && !std::isnan(largest); ++i) {
    const double error = relative_error(readable(actual[i]), readable(expected[i]));
    if (!(error <= largest)) largest = error;
  }
  return largest;
}

void measure(const Trial& trial, const Side& side, Json& entry) {
  Context& ctx = side.ctx;
  const Step step = trial.setup(side);
  const Results actual = downloaded(ctx, step(ctx));
  // The first run has loaded the kernels and grown the arena.
  const Stopwatch watch;
  step(ctx);
  ctx.synchronize();
  entry.set("seconds", watch.seconds());

  const Results expected =
      trial.expect ? trial.expect(side) : trial.setup({side.reference, side.reference})(side.reference);
  const double error = largest_error(actual, expected);
  entry.set("error", std::isfinite(error) ? Json(error) : Json());
  entry.set("ok", error <= trial.bound);
}

Json run_trial(const Trial& trial, const Side& side) {
  Json entry = Json::Object{{"name", trial.name}, {"ok", false}, {"bound", trial.bound}};
  try {
    measure(trial, side, entry);
  } catch (const std::exception& error) {
    entry.set("message", without_folders(error.what()));
  }
  const std::vector<std::string> used = side.ctx.uses();
  entry.set("used", Json::Array(used.begin(), used.end()));
  side.ctx.forget_uses();
  return entry;
}

Json describe_machine(const Context& ctx) {
  Json machine = Json::Object{{"gpus", gpu::count()}};
  if (gpu::count() == 0) machine.set("why_no_gpu", gpu::why_absent());
  if (!ctx.device().is_gpu()) return machine;
  machine.set("multiprocessors", ctx.card().multiprocessors);
  machine.set("memory_bytes", ctx.card().memory_bytes);
#ifdef HALFBYTE_WITH_GPU
  machine.set("cublaslt", kernels::cublas::is_installed());
#endif
  return machine;
}

std::vector<Recipe> recipes_for(const Choices& choices, const Options& options) {
  if (choices.recipe) return {options.eight_bit_recipe};
  std::vector<Recipe> recipes;
  if (!choices.precision || options.precision == Precision::w4a8)
    recipes = {Recipe::int8_block, Recipe::int8_hadamard, Recipe::e4m3_token};
  if (!choices.precision || options.precision == Precision::w4a4)
    recipes.insert(recipes.end(), {Recipe::nvfp4, Recipe::mxfp4});
  return recipes;
}

}  // namespace

Json examine(Context& ctx, const std::vector<Recipe>& recipes, const Progress& progress) {
  const Stopwatch watch;
  Plan plan{ctx, {Recipe::wide}};
  for (const Recipe recipe : recipes) plan.recipes.push_back(recipe);
  for (const auto add_trials : kFamilies) add_trials(plan);

  Context reference({.dtype = ctx.dtype(), .kernels = KernelSet::reference, .threads = ctx.options().threads});
  const Json machine = describe_machine(ctx);
  const Json found = versions(ctx);
  ctx.forget_uses();
  Json::Array entries;
  bool ok = true;
  for (const Trial& trial : plan.trials) {
    entries.push_back(run_trial(trial, {ctx, reference}));
    ok = ok && entries.back()["ok"].boolean();
    if (progress) progress(std::ssize(entries), std::ssize(plan.trials));
  }
  // Each entry lists the kernels that it used, and the recipes stand for the precisions.
  Json run = describe_run(ctx, plan.recipes);
  run.erase("used");
  run.erase("precision");
  return Json::Object{{"ok", ok},          {"seconds", watch.seconds()}, {"run", run},
                      {"versions", found}, {"machine", machine},         {"kernels", entries}};
}

Json examine(const Choices& choices, const Progress& progress) {
  Context ctx(resolve(choices));
  return examine(ctx, recipes_for(choices, ctx.options()), progress);
}

}  // namespace halfbyte::jobs
