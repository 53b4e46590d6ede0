// On a GPU that we have never run, kernels pass doctor's trials at small sizes before a job may use them.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <utility>

#include "kernels/backend.h"

namespace halfbyte::selftest {

/// True for the GPUs that our own tests have run on. They check nothing.
bool has_been_run(const gpu::Properties& gpu);

/// `asked`, less what fails on its GPU. The kernels step down from `best` to `portable` and `generic`, and then the
/// device becomes the CPU; an 8-bit attention becomes exact. Each is tried once in a process, and a failure is told on
/// stderr.
///
/// A caller on another library's stream passes it. Its tensors cannot leave the GPU, so it gets an error in place of
/// the CPU. It also gets one if a trial is due while that stream records a graph.
Options self_check(const Options& asked, const gpu::Stream& borrowed = {});

/// What `self_check` keeps for one GPU. Tests make their own, to pose as any GPU on any device.
class SelfCheck {
 public:
  /// Sees each context before its trials, and may plant a fault there.
  using Plant = std::function<void(Context& ctx)>;

  explicit SelfCheck(gpu::Properties gpu, Plant plant = {}) : gpu_(std::move(gpu)), plant_(std::move(plant)) {}

  Options settle(const Options& asked, const gpu::Stream& borrowed = {});

 private:
  struct Verdict {
    std::string failure;  ///< empty for a pass
    bool is_told = false;
  };

  /// On all of a tier's kernels for `exact`, and otherwise on that mode of attention alone.
  Verdict& verdict_on(const Options& options, AttentionMode mode, const gpu::Stream& borrowed);
  std::string first_failure(const Options& options, AttentionMode mode) const;
  void tell(Verdict& verdict, std::string_view what, std::string_view instead) const;
  Options settle_kernels(Options options, const gpu::Stream& borrowed);

  gpu::Properties gpu_;
  Plant plant_;
  std::map<std::pair<kernels::Tier, AttentionMode>, Verdict> verdicts_;
};

}  // namespace halfbyte::selftest
