#pragma once

#include "core/context.h"
#include "kernels/operands.h"

namespace halfbyte::ops {

class Checks;

void check_source(const Checks& check, const RowSource& source);

/// Computes the rows of `source` and puts them in `form`, in one pass. The bits equal those of `materialize` followed
/// by `prepare` of the plain rows. Rows that need no work are not copied.
///
/// Rotations give one copy for each partition. With a recipe other than wide or e4m3-token they are a pass of their
/// own, whose result is rounded to the rows' dtype.
Prepared prepare(Context& ctx, const RowSource& source, const InputForm& form = {});

/// The rows of `source` in its own dtype.
Tensor materialize(Context& ctx, const RowSource& source);

}  // namespace halfbyte::ops
