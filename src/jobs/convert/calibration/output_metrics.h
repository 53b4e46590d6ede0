// The G of `feedback.h`, for the layers where it has a closed form. These are also the layers where it pays: measured
// with true gradients on SmolLM2, it halves the loss of queries and keys, takes a third off that of the last layer, and
// gains little elsewhere. All tensors are f32 on the device.
#pragma once

#include <span>

#include "models/family.h"

namespace halfbyte::jobs {

/// Closed forms are only estimates, so what lies off their diagonal is scaled by this.
constexpr float kUsualTrust = 0.7F;

/// `metric` with a mean diagonal of 1, and shrunk towards that diagonal; the identity if it says nothing.
Tensor tempered(Context& ctx, const Tensor& metric, float trust = kUsualTrust);

struct ScoreMetrics {
  Tensor queries;
  Tensor keys;
};

/// An error in a query counts as far as the keys of its head point that way, and the reverse. RoPE is left out.
/// `gram` is the H of both layers.
ScoreMetrics score_metrics(Context& ctx, const models::ScoreLayers& layers, const Tensor& queries, const Tensor& keys,
                           const Tensor& gram);

/// An error in the last layer's output counts as far as it moves the logits of the tokens in `text` against each other.
/// `model` has its head.
Tensor head_metric(Context& ctx, const models::LanguageModel& model, std::span<const int32_t> text);

}  // namespace halfbyte::jobs
