// The machine, and each kernel that it would use against its reference.
#pragma once

#include "core/progress.h"
#include "runtime/options.h"

namespace halfbyte::jobs {

/// Runs every trial on `ctx`, in its dtype. `recipes` are those of FP4 layers to try beside `wide`.
///
/// The report has `ok`, `seconds`, `run`, `versions`, `machine` and `kernels`. Each of those has `name`, `ok`, `bound`
/// and `used`, and then `error` (null unless finite) and `seconds`, or the `message` of what it threw.
Json examine(Context& ctx, const std::vector<Recipe>& recipes, const Progress& progress = {});

/// `examine` with every recipe, unless the options name a precision or a recipe. It runs the kernels that were
/// asked for, even those that the self-check would keep from other jobs.
Json examine(const LoadOptions& asked, const Progress& progress = {});

}  // namespace halfbyte::jobs
