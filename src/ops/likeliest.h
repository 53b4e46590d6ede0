#pragma once

#include "core/context.h"

namespace halfbyte::ops {

/// Writes the index of each row's largest logit, the lowest of equals, or -1 for a row that is not all finite.
/// logits: f32 [rows, vocabulary]  ids: i32 [rows]
void find_likeliest(Context& ctx, const Tensor& logits, const Tensor& ids);

}  // namespace halfbyte::ops
