// A mixture of experts. A pair is one row with one of its chosen experts: pair p is choice p % k of row p / k.
// `ops/experts.h` has the formulas.
#pragma once

#include <cfloat>
#include <cmath>
#include <vector>

#include "core/context.h"
#include "kernels/operands.h"
#include "kernels/recipes.h"

namespace halfbyte {

constexpr int kMostExperts = 4096;

/// What a router makes of its logits.
enum class Scoring : uint8_t { sqrt_softplus, softmax };

struct Router {
  int64_t count = 0;  ///< k, the experts of each row
  float scale = 1;
  Tensor bias{};   ///< f32 [experts], or absent: the choice is the top k of score + bias, the lower index first among
                   ///< equals
  Tensor table{};  ///< i32 [entries, k], in place of `bias`: the choice is the entry of the row's id
  Scoring scoring = Scoring::sqrt_softplus;
  bool renormalizes = true;  ///< scores are divided by the sum of the chosen ones, and else by the sum of all
};

/// g sigmoid(alpha g) * (u + shift), where g = min(gate, limit) and u = clamp(value, -limit, limit).
struct ExpertSwiglu {
  float limit = INFINITY;
  float alpha = 1;
  float shift = 0;
  bool interleaved = false;  ///< gates and values alternate, in place of [gate | value]
};

struct Routing {
  Tensor experts;  ///< i32 [rows, k]
  Tensor weights;  ///< f32 [rows, k]
};

/// At most `kMostPairs` pairs of one expert, which are `count` entries of `ExpertGroups::pairs` from `first`.
struct ExpertPiece {
  static constexpr int kMostPairs = 128;

  int32_t expert;
  int32_t first;
  int32_t count;  ///< 0 in a piece that was not needed
};

/// Pairs gathered by expert. The order is not fixed, and no result depends on it.
struct ExpertGroups {
  Tensor pairs;   ///< i32 [pairs]
  Tensor pieces;  ///< i32 [as many as any routing can need, 3], each an `ExpertPiece`
};

/// For each expert, `parts` matrices of one size that read the same input. They may lie anywhere on the device.
struct ExpertMatrices {
  int64_t parts = 1;
  int64_t rows = 0;
  int64_t cols = 0;
  Format format = Format::dense;        ///< FP4 only if all have that format
  std::vector<QuantMatrix> matrices{};  ///< [experts * parts]; an expert whose matrices are empty is passed over
  Tensor views{};                       ///< the `MatrixView` of each, on the device: see `ops::publish`
  Tensor biases{};                      ///< f32 [experts, parts * rows], or absent

  int64_t experts() const { return std::ssize(matrices) / parts; }
};

struct ExpertGemm {
  const Prepared& x;  ///< a row for each row that was routed, or for each pair
  const ExpertGroups& groups;
  const ExpertMatrices& w;
  const Tensor& out;  ///< [pairs, parts * rows], in x's dtype

  int64_t pairs_per_row() const { return out.rows() / x.rows; }
};

/// A whole mixture whose experts are all present and read x as it is.
struct ExpertMix {
  const Tensor& x;
  const Tensor& logits;  ///< f32 [rows, experts]. One more column gates the shared expert.
  const Router& router;
  const ExpertMatrices& gate_up;
  const ExpertMatrices& down;
  const QuantMatrix* shared_gate_up;  ///< null without a shared expert
  const QuantMatrix* shared_down;
  const ExpertSwiglu& rule;
  const Tensor& base;
  const Tensor& out;  ///< base plus the mixture
};

namespace kernels {

/// Before the division. `largest` is the row's largest logit.
HB_HD float expert_score(Scoring scoring, float logit, float largest) {
  if (scoring == Scoring::softmax) return expf(logit - largest);
  return sqrtf(logit > 20 ? logit : log1pf(expf(logit)));
}

/// What the choice compares. It is never NaN, so a choice is always an expert, and never minus infinity. A softmax
/// keeps the order of the logits, but may round small ones to the same 0.
HB_HD float expert_rank(Scoring scoring, float logit, float bias) {
  return fmaxf((scoring == Scoring::softmax ? logit : expert_score(scoring, logit, 0)) + bias, -FLT_MAX);
}

HB_HD float expert_weight(float score, float sum, float scale) { return score / (sum + 1e-20F) * scale; }

/// NaN passes through the clamps.
template <class Round>
HB_HD float clamped_swiglu(float gate, float value, const ExpertSwiglu& rule, Round round) {
  const float limit = rule.limit;
  const float activated = silu(rule.alpha * (gate > limit ? limit : gate)) / rule.alpha;
  return round(round(activated) * ((value > limit ? limit : value < -limit ? -limit : value) + rule.shift));
}

}  // namespace kernels
}  // namespace halfbyte
