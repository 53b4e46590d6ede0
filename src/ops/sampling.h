#pragma once

#include "core/context.h"
#include "kernels/sampling.h"

namespace halfbyte::ops {

/// Chooses a token for each row of logits, by settings that are read on the device. In this order:
///
///   edits        the bias, the repetition penalty, then the presence and frequency penalties (`edited_logit`)
///   temperature  without one the largest logit is taken, the lowest id of equals
///   top-k        keeps the k largest
///   top-p        keeps the fewest that reach this share of what is left
///   min-p        drops those less likely than this share of the likeliest
///   the draw     depends only on the row's key and logits (`score_of`)
///
/// Tokens that tie with the last that is kept stay too. Those 2^39 times rarer than the likeliest are never drawn.
void choose_tokens(Context& ctx, const TokenChoice& choice);

/// A `RowScore` for each row of logits, as f32 [rows, `kRowScoreFloats`].
Tensor score_rows(Context& ctx, const ScoredRows& scoring);

}  // namespace halfbyte::ops
