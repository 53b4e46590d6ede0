#pragma once

#include <vector>

#include "jobs/convert/convert.h"
#include "runtime/language/resident_model.h"

namespace halfbyte::jobs {

/// `passages` of `length` tokens each, one after another, sampled with no token left out. Half go on
/// from the `openers` of `text` in turn. The others hold two documents, each from a random common token.
std::vector<int32_t> write_own_text(runtime::ResidentModel& writer, const CalibrationText& text, int64_t passages,
                                    int64_t length, const Progress& progress);

}  // namespace halfbyte::jobs
