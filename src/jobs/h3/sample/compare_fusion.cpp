// The acceptance test of a fusion: one resident model samples with it off and on, and the latents must be bit-equal.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/error.h"
#include "jobs/h3/sample/sample.h"
#include "nn/fusion.h"

namespace halfbyte::jobs {
namespace {

/// Sets one fusion for as long as it lives.
class Switched {
 public:
  Switched(ResidentDenoiser& resident, std::string_view fusion, bool is_on)
      : ctx_(resident.ctx()), before_(ctx_.options().fusions) {
    resident.set_fusion(fusion, is_on);
  }
  ~Switched() { ctx_.set_fusions(before_); }
  Switched(const Switched&) = delete;
  Switched& operator=(const Switched&) = delete;

 private:
  Context& ctx_;
  Fusions before_;
};

void require_applicable(ResidentDenoiser& resident, std::string_view fusion) {
  const h3::Model& model = resident.model();
  require(resident.ctx().options().precision != Precision::w4a16, fusion,
          " cannot apply in w4a16, which quantises no activations: use --precision w4a8 or w4a4");
  bool quantises = false;
  bool has_adapter = false;
  for (int64_t index = 0; index < model.config().blocks; ++index) {
    for (const std::string_view layer : h3::kBlockLayers) {
      const std::string name = cat(h3::block_prefix(index), layer);
      const io::LayerInfo info = model.reader().infos(name)[0];
      const QuantMatrix w{.format = info.format, .cols = info.cols, .rotation_group = info.rotation_group};
      quantises |= nn::recipe_for(resident.ctx().options(), w, info.full_precision) != Recipe::wide;
      has_adapter |= !model.updates(name).pairs.empty();
    }
  }
  require(quantises, fusion, " cannot apply: no block of ", model.reader().checkpoint().path(),
          " has a layer that takes quantised activations");
  require(has_adapter || fusion != nn::kLoraProducerFusion, fusion,
          " cannot apply without an active adapter on the blocks' layers: give one with --lora");
}

/// FNV-1a of the bytes, in hexadecimal.
std::string checksum(const Tensor& tensor) {
  uint64_t hash = 0xCBF29CE484222325ULL;
  const auto* bytes = tensor.data<uint8_t>();
  for (int64_t i = 0, count = tensor.bytes(); i < count; ++i) hash = (hash ^ bytes[i]) * 0x100000001B3ULL;
  std::string digits;
  for (int shift = 60; shift >= 0; shift -= 4) digits += "0123456789abcdef"[hash >> shift & 15];
  return digits;
}

FusionComparison::Stream compare_stream(const Tensor& reference, const Tensor& candidate) {
  double largest = 0;
  for (int64_t i = 0, count = reference.size(); i < count; ++i)
    largest = std::max(largest, std::abs(double{reference.data<float>()[i]} - candidate.data<float>()[i]));
  return {std::memcmp(reference.data(), candidate.data(), static_cast<size_t>(reference.bytes())) == 0, largest,
          checksum(reference), checksum(candidate)};
}

}  // namespace

MemoryPlan plan_comparison(ResidentDenoiser& resident, const SampleJob& job, std::string_view fusion) {
  const Switched off(resident, fusion, false);
  const MemoryPlan plan = plan_job(resident, job);
  require_applicable(resident, fusion);
  return plan;
}

SampleResult compare_fusion(ResidentDenoiser& resident, const SampleJob& job, std::string_view fusion,
                            int64_t warmup_steps, const Progress& progress) {
  require(warmup_steps >= 0, "the number of warm-up steps cannot be ", warmup_steps);
  const MemoryPlan plan = plan_comparison(resident, job, fusion);
  const int64_t steps = job.sampling.steps();
  warmup_steps = std::min(warmup_steps, steps);
  int64_t steps_before = 0;
  const Progress report_progress = [&](int64_t done, int64_t /*total*/) {
    if (progress) progress(steps_before + done, 2 * (warmup_steps + steps));
  };
  const auto run = [&](const SampleJob& part, bool is_on) {
    const Switched setting(resident, fusion, is_on);
    SampleResult result = sample(resident, part, plan, report_progress);
    steps_before += part.sampling.steps();
    const std::vector<std::string> used = resident.ctx().uses();
    const bool was_used = std::find(used.begin(), used.end(), fusion) != used.end();
    HB_ASSERT(is_on || !was_used);
    require(was_used == is_on, fusion, " applied to no layer of this run, so there is nothing to compare");
    return result;
  };
  if (warmup_steps > 0) {
    SampleJob warmup = job;
    warmup.sampling.levels.resize(warmup_steps);
    run(warmup, false);
    run(warmup, true);
  }
  const SampleResult baseline = run(job, false);
  SampleResult candidate = run(job, true);
  const Context& ctx = resident.ctx();
  candidate.report.comparison = {std::string(fusion),
                                 ctx.device().is_gpu() ? ctx.gpu().name : name_of(ctx.device()),
                                 warmup_steps,
                                 baseline.report.seconds(),
                                 compare_stream(baseline.latents.video, candidate.latents.video),
                                 compare_stream(baseline.latents.audio, candidate.latents.audio)};
  return candidate;
}

}  // namespace halfbyte::jobs
