#include "runtime/options.h"

#include <algorithm>

#include "core/choice.h"
#include "io/dialect.h"
#include "models/family.h"
#include "nn/expert_linear.h"
#include "selftest/self_check.h"

namespace halfbyte::runtime {
namespace {

constexpr int kMaxThreads = 1024;

std::vector<std::string_view> attention_names() {
  std::vector<std::string_view> names = names_of(kAttentionModes);
  names.push_back(kInt8Fp8Alias);
  return names;
}

}  // namespace

const std::vector<OptionSpec>& option_table() {
  // clang-format off
  static const std::vector<OptionSpec> kTable{
      {"device", &LoadOptions::device, "compute",
       "auto takes the first usable GPU, or else the CPU", {}, "{auto,cpu,cuda[:N],hip[:N]}"},
      {"dtype", &LoadOptions::dtype, "compute",
       "the type of activations and caches", names_of(kActivationDTypes)},
      {"precision", &LoadOptions::precision, "compute",
       "quantised layers leave their input as it is, or round it to 8 or 4 bits", names_of(kPrecisions)},
      {"recipe", &LoadOptions::recipe, "compute",
       "how w4a8 rounds; implies --precision w4a8", names_of(kEightBitRecipes)},
      {"kernels", &LoadOptions::kernels, "compute",
       "from those tuned for this machine down to plain loops on the CPU; default: best", names_of(kKernelSets)},
      {"threads", &LoadOptions::threads, "compute",
       "CPU threads; default: every core", {}, "N", kMaxThreads},
      {"layout", &LoadOptions::layout, "checkpoint",
       "the byte order of NVFP4 in a checkpoint that does not say", names_of(io::kLayouts)},
      {"max_memory", &LoadOptions::max_memory, "memory",
       "such as 8G; H3's blocks and routed experts that do not fit are streamed", {}, "SIZE"},
      {"qkv_order", &LoadOptions::qkv_order, "video",
       "the order of the rows of H3's qkv_proj; default: from the file's evidence", names_of(io::kQkvOrders)},
      {"attention", &LoadOptions::attention, "video",
       "H3's 8-bit modes are faster and less exact; default: exact", attention_names()},
      {"fp8_cache", &LoadOptions::fp8_cache, "language",
       "keep DeepSeek-V4's KV cache in FP8, at about half the memory"},
  };
  // clang-format on
  return kTable;
}

io::Checkpoint open_checkpoint(const std::string& path, const LoadOptions& asked, io::Shards shards) {
  return io::Checkpoint(path, io::parse_layout(asked.layout.empty() ? "auto" : asked.layout), shards);
}

void require_applicable(const LoadOptions& asked, const io::Checkpoint& checkpoint) {
  for (const OptionSpec& option : option_table()) {
    const auto is_given = [&](auto member) { return asked.*member != LoadOptions{}.*member; };
    if (std::visit(is_given, option.member)) models::require_option(checkpoint, option.name);
  }
}

Options resolve_as_asked(const LoadOptions& asked, const models::Defaults& defaults) {
  Options options;
  options.kernels = parse_given(asked.kernels, parse_kernel_set).value_or(KernelSet::best);
  const std::string device = asked.device.empty() ? "auto" : asked.device;
  options.device = device == "auto" && options.kernels == KernelSet::reference ? Device::cpu() : parse_device(device);

  const models::Defaults::Numbers& usual = options.device.is_gpu() ? defaults.gpu : defaults.cpu;
  const std::optional<Recipe> recipe = parse_given(asked.recipe, parse_eight_bit_recipe);
  options.dtype = parse_given(asked.dtype, parse_activation_dtype).value_or(usual.dtype);
  options.eight_bit_recipe = recipe.value_or(usual.eight_bit_recipe);
  options.precision =
      parse_given(asked.precision, parse_precision).value_or(recipe ? Precision::w4a8 : usual.precision);
  require(!recipe || options.precision == Precision::w4a8, "--recipe ", asked.recipe,
          " says how w4a8 rounds, but the precision is ", asked.precision);

  options.attention = parse_given(asked.attention, parse_attention_mode).value_or(AttentionMode::exact);
  require(asked.threads >= 0 && asked.threads <= kMaxThreads, "--threads must be 1 to ", kMaxThreads,
          ", or 0 for every core, not ", asked.threads);
  options.threads = asked.threads;
  options.fp8_cache = asked.fp8_cache;
  options.max_memory_bytes = parse_given(asked.max_memory, parse_bytes).value_or(0);
  return options;
}

Options resolve(const LoadOptions& asked, const models::Defaults& defaults) {
  const Options unchecked = resolve_as_asked(asked, defaults);
  const Options checked = selftest::self_check(unchecked);
  if (checked.device == unchecked.device) return checked;
  // The GPU failed, so what was left open takes the CPU's defaults.
  LoadOptions on_cpu = asked;
  on_cpu.device = "cpu";
  on_cpu.kernels.clear();
  on_cpu.attention.clear();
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
  if (ctx.options().precision == Precision::w4a8) run.set("recipe", name_of(ctx.options().eight_bit_recipe));
  run.set("recipes", recipe_names);
  if (ctx.options().fp8_cache) run.set("fp8_cache", true);
  if (const int64_t bytes = nn::streamed_expert_bytes(ctx); bytes > 0) run.set("streamed_bytes", bytes);
  run.set("kernels", name_of(ctx.options().kernels));
  run.set("used", Json::Array(used.begin(), used.end()));
  return run;
}

}  // namespace halfbyte::runtime
