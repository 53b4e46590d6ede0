// Rounds a matrix W to FP4 values Q so that trace(G E H E^T) is small, where E = W - Q. H says how errors in different
// columns add up in an output, and G how errors in different outputs add up in whatever reads them.
//
// With H = L L^T and G = M M^T that loss is |M^T E L|^2. Columns are rounded from last to first, and groups of rows
// likewise, each aiming to cancel the errors so far (GPTQ, and YAQA for the rows). Both are sorted by their diagonal
// first, so that the weights which matter most have the most others to make up for them.
#pragma once

#include "formats/quant_matrix.h"
#include "jobs/convert/calibration/cholesky.h"

namespace halfbyte::jobs {

/// Of H, in an order that keeps the format's blocks together.
Cholesky factor_inputs(Context& ctx, const Tensor& metric, Format format);
/// Of G. Its tiles are the groups of rows.
Cholesky factor_outputs(Context& ctx, const Tensor& metric);

/// `weights` are f32 on the device, and the result is on the host. Without `outputs`, G is the identity.
Fp4Rows round_with_feedback(Context& ctx, const Tensor& weights, Format format, float global_scale,
                            const Cholesky& inputs, const Cholesky* outputs = nullptr);

}  // namespace halfbyte::jobs
