// A trial runs an operation twice on equal operands: on the kernels in question, and on the reference's.
//
// Bounds are on the relative L2 error of each result. They are those of tests/cpp/ops, which derives them.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/context.h"
#include "core/error.h"
#include "selftest/operands.h"

namespace halfbyte::selftest {

/// Where one side of a trial runs. It makes operands on that side's device.
struct Side {
  Context& ctx;
  Context& reference;
  bool widens = false;  ///< activations keep their values but are held in f32, so that no result is rounded

  Tensor put(const Tensor& host) const { return host.to(ctx.device()); }
  QuantMatrix put(const QuantMatrix& host) const { return host.to(ctx.device()); }
  /// Normal values in the context's dtype.
  Tensor activations(const Shape& shape, uint64_t seed = 0, float mean = 0) const;
  /// Normal values in f32.
  Tensor floats(const Shape& shape, uint64_t seed = 0, float mean = 0) const;
  /// i32 [count]: first, first + step, ...
  Tensor counting(int64_t first, int64_t count, int64_t step = 1) const;
  /// Consecutive positions of sequence 0.
  TokenPositions run_of(int64_t first, int64_t rows) const;
};

using Results = std::vector<Tensor>;
/// The work that is checked, and then run once more to be timed.
using Step = std::function<Results(Context& ctx)>;
using Setup = std::function<Step(const Side& side)>;
/// Gets the side in question.
using Expect = std::function<Results(const Side& side)>;

struct Trial {
  std::string name;
  double bound;
  Setup setup;
  Expect expect{};  ///< the same setup on the reference, if absent
};

/// A trial against a reference that does not round its results to bf16.
Trial against_unrounded(std::string name, double bound, const Setup& setup);

/// Runs `step`, which is the trial's on `side`, and gives the largest error of its results; NaN if any is.
double error_of(const Trial& trial, const Step& step, const Side& side);

/// What decides which trials there are, and their sizes.
struct Plan {
  Context& ctx;
  std::vector<Recipe> recipes;  ///< `wide` first
  bool is_large;                ///< sizes that fill a GPU, and reach more of its tile shapes
  std::vector<Trial> trials{};

  double bound(double in_f32, double in_bf16) const { return ctx.dtype() == DType::f32 ? in_f32 : in_bf16; }
  void add(Trial trial) { trials.push_back(std::move(trial)); }
};

/// Every family below. The 8-bit modes of attention come apart, since they have a fallback of their own.
void add_all_trials(Plan& plan);
void add_linear_trials(Plan& plan);
void add_prepare_trials(Plan& plan);
void add_elementwise_trials(Plan& plan);
void add_sampling_trials(Plan& plan);
void add_attention_trials(Plan& plan);
/// One trial, if the context offers the 8-bit `mode`.
void add_quantized_attention_trial(Plan& plan, AttentionMode mode);
void add_delta_net_trials(Plan& plan);
void add_indexed_attention_trials(Plan& plan);
void add_expert_trials(Plan& plan);
void add_hyper_connection_trials(Plan& plan);
void add_vae_trials(Plan& plan);
void add_backward_trials(Plan& plan);
void add_solver_trials(Plan& plan);

}  // namespace halfbyte::selftest
