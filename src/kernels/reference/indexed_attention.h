#pragma once

#include <vector>

#include "kernels/indexed_formulas.h"
#include "kernels/reference/reference.h"

namespace halfbyte::kernels::reference {

/// Turns the last `2 * pairs` of `width` values by the (cos, sin) in `rotation`.
void apply_givens(float* head, int64_t width, const float* rotation, int64_t pairs, bool inverse);

/// Applies `turn`, as it is for `row`, to each head of `values`.
void turn_row(std::vector<float>& values, int64_t width, const HeadTurn& turn, int64_t row);

/// Appends the rows that `list` names for `query` to `values`.
void gather_keys(const ListView& list, int64_t query, std::vector<float>& values);

}  // namespace halfbyte::kernels::reference
