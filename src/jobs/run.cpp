#include "jobs/run.h"

#include <algorithm>

#include "core/error.h"
#include "selftest/self_check.h"

namespace halfbyte::jobs {
namespace {

constexpr int kMaxThreads = 1024;

}  // namespace

Options resolve_as_asked(const Choices& choices, const Defaults& defaults) {
  Options options;
  if (choices.kernels) options.kernels = parse_kernel_set(*choices.kernels);
  const std::string device = choices.device.value_or("auto");
  options.device = device == "auto" && options.kernels == KernelSet::reference ? Device::cpu() : parse_device(device);

  const Defaults::Numbers& usual = options.device.is_gpu() ? defaults.gpu : defaults.cpu;
  options.dtype = choices.dtype ? parse_activation_dtype(*choices.dtype) : usual.dtype;
  options.eight_bit_recipe = choices.recipe ? parse_eight_bit_recipe(*choices.recipe) : usual.eight_bit_recipe;
  options.precision = choices.recipe ? Precision::w4a8 : usual.precision;
  if (choices.precision) options.precision = parse_precision(*choices.precision);
  require(!choices.recipe || options.precision == Precision::w4a8, "--recipe ", name_of(options.eight_bit_recipe),
          " says how w4a8 rounds, but the precision is ", name_of(options.precision));

  if (choices.attention) options.attention = parse_attention_mode(*choices.attention);
  require(choices.threads >= 0 && choices.threads <= kMaxThreads, "--threads must be 1 to ", kMaxThreads,
          ", or 0 for every core, not ", choices.threads);
  options.threads = choices.threads;
  options.fp8_cache = choices.fp8_cache;
  if (choices.max_memory) options.max_memory_bytes = parse_bytes(*choices.max_memory);
  return options;
}

Options resolve(const Choices& choices, const Defaults& defaults) {
  const Options asked = resolve_as_asked(choices, defaults);
  const Options checked = selftest::self_check(asked);
  if (checked.device == asked.device) return checked;
  // What was left open takes the CPU's defaults.
  Choices on_cpu = choices;
  on_cpu.device = "cpu";
  on_cpu.kernels.reset();
  on_cpu.attention.reset();
  return resolve_as_asked(on_cpu, defaults);
}

Json describe_run(Context& ctx, std::vector<Recipe> recipes) {
  std::sort(recipes.begin(), recipes.end());
  recipes.erase(std::unique(recipes.begin(), recipes.end()), recipes.end());
  Json::Array recipe_names;
  for (const Recipe recipe : recipes) recipe_names.emplace_back(name_of(recipe));
  const std::vector<std::string> used = ctx.uses();

  Json run;
  run.set("device", name_of(ctx.device()));
  if (ctx.device().is_gpu()) run.set("card", ctx.gpu().name);
  run.set("threads", ctx.threads().size());
  run.set("dtype", name_of(ctx.dtype()));
  run.set("precision", name_of(ctx.options().precision));
  run.set("recipes", recipe_names);
  if (ctx.options().fp8_cache) run.set("fp8_cache", true);
  run.set("kernels", name_of(ctx.options().kernels));
  run.set("used", Json::Array(used.begin(), used.end()));
  return run;
}

}  // namespace halfbyte::jobs
