#include "selftest/self_check.h"

#include <mutex>

#include "core/out_of_memory.h"
#include "kernels/backend.h"
#include "kernels/borrowed_stream.h"
#include "selftest/trial.h"

namespace halfbyte::selftest {
namespace {

using kernels::Tier;
using kernels::tier_of;

// Another GPU adds in another order, and in a small result one value that rounds the other way can exceed a bound.
// A wrong kernel misses by far more, and a false alarm would cost the user all the GPU's speed.
constexpr double kAllowance = 4;

std::string_view describe(Tier tier) {
  if (tier == Tier::sm100) return "the Blackwell kernels";
  if (tier == Tier::hip) return "the kernels with hipBLAS";
  if (tier == Tier::sm80) return "the portable kernels";
  return tier == Tier::generic ? "the generic kernels" : "the tuned kernels";
}

/// The next set that runs other kernels than `set`, which is not the generic one.
KernelSet plainer(KernelSet set, const gpu::Properties& gpu) {
  return tier_of(set, gpu) == tier_of(KernelSet::portable, gpu) ? KernelSet::generic : KernelSet::portable;
}

/// Empty if the trial passes.
std::string failure_of(const Trial& trial, const Side& side) {
  side.ctx.forget_uses();
  std::string failure;
  try {
    const double error = error_of(trial, trial.setup(side), side);
    if (error <= kAllowance * trial.bound) return {};
    failure = cat("an error of ", error, " against the reference, where ", kAllowance * trial.bound, " is allowed");
  } catch (const OutOfMemory&) {
    throw;  // says nothing about the kernels
  } catch (const std::exception& error) {
    failure = error.what();
  }
  std::string place = cat("'", trial.name, "'");
  for (const std::string& kernel : side.ctx.uses()) place += cat(", ", kernel);
  return cat(place, ": ", failure);
}

}  // namespace

bool has_been_run(const gpu::Properties& gpu) { return tier_of(KernelSet::best, gpu) == Tier::sm90; }

Options self_check(const Options& asked, const gpu::Stream& borrowed) {
  if (!asked.device.is_gpu()) return asked;
  // Facts about the machine, which no job's options or inputs change.
  static std::mutex mutex;
  static std::map<int, SelfCheck> gpus;
  const std::scoped_lock lock(mutex);
  const int index = asked.device.gpu_index;
  if (!gpus.contains(index)) gpus.emplace(index, SelfCheck(gpu::properties(index)));
  return gpus.at(index).settle(asked, borrowed);
}

Options SelfCheck::settle(const Options& asked, const gpu::Stream& borrowed) {
  if (has_been_run(gpu_) || asked.kernels == KernelSet::reference) return asked;
  Options options = settle_kernels(asked, borrowed);
  if (asked.attention == AttentionMode::exact || asked.kernels == KernelSet::generic) return options;

  const bool keeps_tuned_kernels = options.kernels != KernelSet::generic;
  if (!keeps_tuned_kernels)
    verdicts_.try_emplace({Tier::generic, asked.attention}, Verdict{"it needs the kernels that have failed"});
  Verdict& verdict = verdict_on(options, asked.attention, borrowed);
  if (verdict.failure.empty()) return options;
  tell(verdict, cat(name_of(asked.attention), " attention"), "exact attention");
  options.attention = AttentionMode::exact;
  return options;
}

Options SelfCheck::settle_kernels(Options options, const gpu::Stream& borrowed) {
  Verdict& verdict = verdict_on(options, AttentionMode::exact, borrowed);
  if (verdict.failure.empty()) return options;
  const std::string_view what = describe(tier_of(options.kernels, gpu_));
  if (options.kernels != KernelSet::generic) {
    options.kernels = plainer(options.kernels, gpu_);
    tell(verdict, what, describe(tier_of(options.kernels, gpu_)));
    return settle_kernels(options, borrowed);
  }
  require(!borrowed, "no GPU kernels work on ", gpu_.name, " (", verdict.failure,
          "). Move the model to the CPU, and please send us the report of `halfbyte doctor`");
  tell(verdict, what, "the CPU");
  options.device = Device::cpu();
  return options;
}

SelfCheck::Verdict& SelfCheck::verdict_on(const Options& options, AttentionMode mode, const gpu::Stream& borrowed) {
  const std::pair key{tier_of(options.kernels, gpu_), mode};
  if (const auto known = verdicts_.find(key); known != verdicts_.end()) return known->second;
  require(!borrowed || !kernels::is_recording(borrowed), "halfbyte checks its kernels on ", gpu_.name,
          " when they are first used, which it cannot do while a graph is recorded: run the model once before that");
  return verdicts_.emplace(key, Verdict{first_failure(options, mode)}).first->second;
}

std::string SelfCheck::first_failure(const Options& options, AttentionMode mode) const try {
  // The tuned kernels take bf16, and some of these trials are in f32 all the same.
  Context ctx({.device = options.device, .dtype = DType::bf16, .kernels = options.kernels, .threads = 1});
  Context reference({.dtype = DType::bf16, .kernels = KernelSet::reference, .threads = options.threads});
  kernels::forbid_fallbacks(ctx);
  if (plant_) plant_(ctx);
  Plan plan{ctx,
            {Recipe::wide, Recipe::int8_block, Recipe::int8_hadamard, Recipe::e4m3_token, Recipe::nvfp4, Recipe::mxfp4},
            false};
  mode == AttentionMode::exact ? add_all_trials(plan) : add_quantized_attention_trial(plan, mode);
  for (const Trial& trial : plan.trials) {
    if (std::string failure = failure_of(trial, {ctx, reference}); !failure.empty()) return failure;
  }
  return {};
} catch (const OutOfMemory&) {
  throw;
} catch (const Error& error) {
  // After a fault such as an illegal address, the GPU cannot even make a context for the next set of kernels.
  return error.what();
}

void SelfCheck::tell(Verdict& verdict, std::string_view what, std::string_view instead) const {
  if (!std::exchange(verdict.is_told, true)) kernels::announce_fallback(gpu_.name, what, verdict.failure, instead);
}

}  // namespace halfbyte::selftest
