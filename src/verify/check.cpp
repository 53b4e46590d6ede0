#include "verify/check.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>
#include <memory>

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

struct Task {
  const io::Checkpoint& checkpoint;
  const models::Family& family;
  const LoadOptions& asked;
  const CheckOptions& options;
  Options how;
  Numbers assumed;
  ReusedHostMemory memory{};
  mutable std::atomic<bool> is_abandoned = false;
};

/// Holds one layer after another against the reference, on threads of its own, while the caller runs later layers.
class Judge {
 public:
  // The verdict never rests on the kernels under test; the figures beside it may take the fastest.
  Judge(const Task& task, int threads)
      : task_(task),
        exact_({.kernels = other_kernels(task.how), .threads = threads}),
        figures_({.threads = threads}),
        runner_(open_runner(task.family, {exact_, task.checkpoint, task.asked, task.options.token_ids,
                                          task.options.sparse, task.options.loras})) {}
  ~Judge() {
    if (work_.valid()) task_.is_abandoned = true;
  }
  Judge(const Judge&) = delete;
  Judge& operator=(const Judge&) = delete;

  /// These are the caller's between `finish` and `start`.
  models::LayerRunner& runner() const { return *runner_; }
  const models::LayerInput& input() const { return input_; }

  /// Judges the run of `input`, and then makes the input of the layer `next`. A lone judge works in `finish`, as does
  /// one for which the system has no thread.
  void start(std::optional<RecordedLayer> recorded, std::optional<int64_t> next, const Report& so_far, bool is_alone) {
    recorded_ = std::move(recorded);
    found_ = {};
    found_.first_divergence = so_far.first_divergence;  // no cause is sought for a later one
    poll_ = [this] { require(!task_.is_abandoned, "stopped"); };
    work_ = std::async(is_alone ? std::launch::deferred : std::launch::async | std::launch::deferred, [this, next] {
      if (recorded_) judge(*std::exchange(recorded_, {}), found_);
      if (next) input_ = runner_->random_input(*next, task_.options.rows, task_.how.dtype);
    });
  }

  const Report& finish(const std::function<void()>& poll) {
    poll();
    if (work_.wait_for(std::chrono::seconds(0)) == std::future_status::deferred) poll_ = poll;
    while (work_.wait_for(std::chrono::milliseconds(50)) == std::future_status::timeout) poll();
    work_.get();
    return found_;
  }

 private:
  void judge(RecordedLayer recorded, Report& report) {
    const ReusedHostMemory reuse(&task_.memory);
    const models::StageTable& table = task_.family.stages;
    const auto stages = io::trace_in_memory("the fast path", std::exchange(recorded.stages, {})());
    if (table.modalities != nullptr) report.modalities = table.modalities(*stages);
    Replay replay{table, *stages, exact_, figures_, {task_.assumed}};
    replay.applies_limits = true;
    replay.poll = poll_;
    replay_layer(*runner_, input_, replay, report);

    // Fusions change no bit, so their floor is that of one step.
    const std::string prefix = table.prefix(input_.layer);
    const Tensor fused = recorded.fused_out();
    const auto stats = ErrorStats::of(fused, stages->tensor(prefix + "out"), NoiseFloor{step_noise(task_.how.dtype)});
    report.add(prefix + "fused", fused.shape(), stats, nullptr, stats.diverges(), [] {
      return Cause{"fusion", "a fused kernel differs from its unfused parts"};
    });
  }

  const Task& task_;
  Context exact_;
  Context figures_;
  std::unique_ptr<models::LayerRunner> runner_;
  models::LayerInput input_;
  std::optional<RecordedLayer> recorded_;
  Report found_;
  std::function<void()> poll_;
  std::future<void> work_;  ///< last, as its destructor waits for the work
};

/// The steps of one layer are too short to keep many threads busy.
int64_t most_judges(const models::LayerRunner& runner, const std::vector<int64_t>& layers, const Task& task,
                    int threads) {
  constexpr int64_t kMostJudges = 8;
  constexpr int64_t kMostBytes = 3'000'000'000;
  int64_t room = std::min(kMostBytes, reclaimable_host_bytes() / 4);
  if (task.how.max_memory_bytes > 0) room = std::min(room, task.how.max_memory_bytes);
  int64_t count = std::min<int64_t>(threads / 2, kMostJudges);
  for (const int64_t layer : layers)
    count = std::min(count, room / runner.host_bytes(layer, task.options.rows).value_or(INT64_MAX));
  return std::max<int64_t>(count, 1);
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
  Report report{cat(checkpoint.path(), " on ", name_of(how.device)),
                "the f32 reference",
                {how.dtype, how.precision, how.eight_bit_recipe, how.attention, how.fp8_cache}};
  const Task task{checkpoint, family, asked, options, how, report.assumed};
  const int threads = how.threads > 0 ? how.threads : available_cores();
  std::vector<std::unique_ptr<Judge>> judges;
  judges.push_back(std::make_unique<Judge>(task, threads));
  report.layers = chosen_layers(judges[0]->runner().stored_layers(), options, checkpoint.path());
  const int64_t layers = std::ssize(report.layers);
  const int64_t count = std::min(layers, most_judges(judges[0]->runner(), report.layers, task, threads));
  if (count > 1) {
    judges.resize(count);
    ThreadPool(static_cast<int>(count)).run(count, [&](int64_t index, int /*worker*/) {
      judges[index] = std::make_unique<Judge>(task, static_cast<int>((threads + index) / count));
    });
  }
  const auto layer_at = [&](int64_t index) {
    return index < layers ? std::optional(report.layers[index]) : std::nullopt;
  };
  for (int64_t index = 0; index < count; ++index) judges[index]->start({}, layer_at(index), report, count == 1);

  Context fast(how);
  if (options.kernels != nullptr) kernels::substitute(fast, *options.kernels);
  std::vector<Recipe> recipes;
  // On the CPU the fast path takes every thread, so it takes turns with all judges at once.
  const int64_t wave = how.device.is_gpu() ? 1 : count;
  for (int64_t first = 0; first < layers + count; first += wave) {
    for (int64_t index = first; index < std::min(first + wave, layers + count); ++index) {
      report.append(judges[index % count]->finish([&] {
        if (progress) progress(std::max<int64_t>(index - count, 0), layers);
      }));
    }
    std::vector<RecordedLayer> runs;
    for (int64_t index = first; index < std::min(first + wave, layers); ++index) {
      const Judge& judge = *judges[index % count];
      runs.push_back(record_layer(fast, judge.runner(), family.stages, judge.input()));
      recipes.insert(recipes.end(), runs.back().recipes.begin(), runs.back().recipes.end());
      if (progress) progress(std::max<int64_t>(first + wave - count, 0), layers);
    }
    for (int64_t index = first; RecordedLayer & run : runs) {
      judges[index % count]->start(std::move(run), layer_at(index + count), report, count == 1);
      ++index;
    }
  }
  report.run = runtime::describe_run(fast, recipes);
  judges[0]->runner().describe(how, report.run);
  return report;
} catch (const OutOfMemory& shortage) {
  shortage.advise("Lower --rows");
}

}  // namespace halfbyte::verify
