#pragma once

#include <cstdint>
#include <vector>

#include "core/tensor.h"
#include "core/thread_pool.h"

namespace halfbyte::nn {

struct AdamWSettings {
  double learning_rate = 1e-3;  ///< at its peak
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  double max_gradient_norm = 0;  ///< over all gradients together, which are scaled down to it; 0 for no clipping
  int64_t warmup_steps = 0;      ///< the rate rises in equal steps, and the last of these has the peak
  int64_t total_steps = 0;       ///< half a cosine then brings it down by the end of these; 0 to stay at the peak
  double final_fraction = 0;     ///< of the peak, where the cosine ends
};

/// The rate of the step that follows `done` others.
double learning_rate_at(const AdamWSettings& settings, int64_t done);

/// Adam with decoupled weight decay, on contiguous host f32 tensors. With c the clipping factor and t counted from 1:
///
///   m = beta1 m + (1 - beta1) c g        v = beta2 v + (1 - beta2) (c g)^2
///   p = p (1 - rate decay) - rate (m / (1 - beta1^t)) / (sqrt(v / (1 - beta2^t)) + eps)
class AdamW {
 public:
  /// All that a run needs, beside its parameters, to resume.
  struct State {
    int64_t steps = 0;
    std::vector<Tensor> first_moments{};
    std::vector<Tensor> second_moments{};
  };

  /// `parameters` are shared, and changed in place.
  AdamW(std::vector<Tensor> parameters, const AdamWSettings& settings, ThreadPool* threads = nullptr);

  /// Takes one gradient for each parameter, and returns their norm before clipping. If that is not finite, nothing
  /// changes and the step does not count. `threads` share the parameters out, and change no bit.
  double step(const std::vector<Tensor>& gradients, ThreadPool* threads = nullptr);

  const State& state() const { return state_; }
  /// Copies `saved`, which must fit the parameters.
  void restore(const State& saved);

 private:
  void check_fit(const char* what, const std::vector<Tensor>& tensors) const;

  std::vector<Tensor> parameters_;
  AdamWSettings settings_;
  State state_;
};

}  // namespace halfbyte::nn
