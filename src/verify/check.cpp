#include "verify/check.h"

#include <algorithm>

#include "core/error.h"
#include "core/host_memory.h"
#include "core/out_of_memory.h"
#include "kernels/backend.h"
#include "runtime/options.h"
#include "verify/replay.h"

namespace halfbyte::verify {
namespace {

std::vector<int64_t> chosen_layers(const std::vector<int64_t>& stored, const CheckOptions& options,
                                   const std::string& path) {
  require(!stored.empty(), path, " holds no whole layer");
  if (!options.first_layer) return stored;
  const int64_t last = options.last_layer.value_or(*options.first_layer);
  require(*options.first_layer <= last, "--layers ", *options.first_layer, "-", last, " runs backwards");
  std::vector<int64_t> chosen;
  for (int64_t index = *options.first_layer; index <= last; ++index) {
    require(std::ranges::binary_search(stored, index), path, " does not hold all of layer ", index, ": it has ",
            stored.size(), " whole, from ", stored.front(), " to ", stored.back(), ". A shard may be missing");
    chosen.push_back(index);
  }
  return chosen;
}

}  // namespace

KernelSet other_kernels(const Options& tested) {
  if (tested.device.is_gpu()) return KernelSet::best;
  return tested.kernels == KernelSet::best ? KernelSet::portable : KernelSet::reference;
}

Report check(const io::Checkpoint& checkpoint, const LoadOptions& asked, const CheckOptions& options,
             const Progress& progress) try {
  require(options.rows > 0, "--rows must be 1 or more");
  const models::Family& family = options.family != nullptr ? *options.family : models::family_of(checkpoint);
  runtime::require_applicable(asked, checkpoint);
  const Options how = runtime::resolve(asked, models::defaults_for(checkpoint));
  Context fast(how);
  if (options.kernels != nullptr) kernels::substitute(fast, *options.kernels);
  // The verdict never rests on the kernels under test; the figures beside it may take the fastest.
  Context exact({.kernels = other_kernels(how), .threads = how.threads});
  Context figures({.threads = how.threads});
  const auto runner = open_runner(family, {exact, checkpoint, asked, options.token_ids, options.sparse, options.loras});
  const models::StageTable& table = family.stages;

  Report report{cat(checkpoint.path(), " on ", name_of(how.device)),
                "the f32 reference",
                {how.dtype, how.precision, how.eight_bit_recipe, how.attention, how.fp8_cache}};
  report.layers = chosen_layers(runner->stored_layers(), options, checkpoint.path());
  std::vector<Recipe> recipes;
  const ReusedHostMemory reuse;
  for (int64_t done = 0; const int64_t layer : report.layers) {
    const models::LayerInput input = runner->random_input(layer, options.rows, how.dtype);
    const auto [recorded, fused, used] = record_layer(fast, *runner, table, input);
    recipes.insert(recipes.end(), used.begin(), used.end());
    const auto stages = io::trace_in_memory("the fast path", recorded);
    if (table.modalities != nullptr) report.modalities = table.modalities(*stages);
    Replay replay{table, *stages, exact, figures, {report.assumed}};
    replay.applies_limits = true;
    if (progress) replay.poll = [&] { progress(done, std::ssize(report.layers)); };
    replay_layer(*runner, input, replay, report);

    // Fusions change no bit, so their floor is that of one step.
    const auto stats =
        ErrorStats::of(fused, stages->tensor(table.prefix(layer) + "out"), NoiseFloor{step_noise(how.dtype)});
    report.add(table.prefix(layer) + "fused", fused.shape(), stats, nullptr, stats.diverges(), [] {
      return Cause{"fusion", "a fused kernel differs from its unfused parts"};
    });
    ++done;
  }
  report.run = runtime::describe_run(fast, recipes);
  runner->describe(how, report.run);
  return report;
} catch (const OutOfMemory& shortage) {
  shortage.advise("Lower --rows");
}

}  // namespace halfbyte::verify
