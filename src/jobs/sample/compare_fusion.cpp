#include "jobs/sample/compare_fusion.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/error.h"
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
  bool has_fp4 = false;
  bool has_adapter = false;
  for (int64_t index = 0; index < model.config().blocks; ++index) {
    for (const std::string_view layer : h3::kBlockLayers) {
      const std::string name = cat(h3::block_prefix(index), layer);
      const io::LayerInfo info = model.reader().infos(name)[0];
      has_fp4 |= is_fp4(info.format) && !info.full_precision;
      has_adapter |= !model.updates(name).pairs.empty();
    }
  }
  require(has_fp4, fusion, " cannot apply: no block of ", model.reader().checkpoint().path(),
          " has an FP4 layer that takes quantised activations");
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

Json checksums(const h3::Latents& latents) {
  return Json::Object{{"video", checksum(latents.video)}, {"audio", checksum(latents.audio)}};
}

/// Adds `STREAM_equal` and `STREAM_max_abs`, and returns the first.
bool compare_stream(std::string_view stream, const Tensor& reference, const Tensor& candidate, Json& report) {
  const bool is_equal = std::memcmp(reference.data(), candidate.data(), static_cast<size_t>(reference.bytes())) == 0;
  double largest = 0;
  for (int64_t i = 0, count = reference.size(); i < count; ++i)
    largest = std::max(largest, std::abs(double{reference.data<float>()[i]} - candidate.data<float>()[i]));
  report.set(cat(stream, "_equal"), is_equal);
  report.set(cat(stream, "_max_abs"), largest);
  return is_equal;
}

void add_comparison(const SampleResult& baseline, SampleResult& candidate) {
  Json& report = candidate.report;
  const double before = baseline.report["seconds"].number();
  const double after = report["seconds"].number();
  report.set("device", Json(report["run"]["card"].string_or(report["run"]["device"].string())));
  report.set("resolution", Json::Array{report["width"], report["height"]});
  report.set("baseline_seconds", before);
  report.set("candidate_seconds", after);
  report.set("improvement_percent", 100 * (before - after) / before);
  const bool is_video_equal = compare_stream("video", baseline.latents.video, candidate.latents.video, report);
  const bool is_audio_equal = compare_stream("audio", baseline.latents.audio, candidate.latents.audio, report);
  report.set("equal", is_video_equal && is_audio_equal);
  report.set("reference_checksums", checksums(baseline.latents));
  report.set("candidate_checksums", checksums(candidate.latents));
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
  const int64_t steps = std::ssize(job.levels) - 1;
  warmup_steps = std::min(warmup_steps, steps);
  int64_t steps_before = 0;
  const Progress report_progress = [&](int64_t done, int64_t /*total*/) {
    if (progress) progress(steps_before + done, 2 * (warmup_steps + steps));
  };
  const auto run = [&](const SampleJob& part, bool is_on) {
    const Switched setting(resident, fusion, is_on);
    SampleResult result = sample(resident, part, plan, report_progress);
    steps_before += std::ssize(part.levels) - 1;
    const std::vector<std::string> used = resident.ctx().uses();
    const bool was_used = std::find(used.begin(), used.end(), fusion) != used.end();
    HB_ASSERT(is_on || !was_used);
    require(was_used == is_on, fusion, " applied to no layer of this run, so there is nothing to compare");
    return result;
  };
  if (warmup_steps > 0) {
    SampleJob warmup = job;
    warmup.levels.resize(warmup_steps + 1);
    run(warmup, false);
    run(warmup, true);
  }
  const SampleResult baseline = run(job, false);
  SampleResult candidate = run(job, true);
  candidate.report.set("feature", fusion);
  candidate.report.set("warmup_steps", warmup_steps);
  add_comparison(baseline, candidate);
  return candidate;
}

}  // namespace halfbyte::jobs
