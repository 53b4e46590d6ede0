#include "jobs/h3/sample/suspect_rows.h"

#include <algorithm>

namespace halfbyte::jobs {

std::vector<int64_t> SuspectRows::take(std::span<const float> coarseness) {
  constexpr float kClearly = 1.25F;
  std::vector<int64_t> rows;
  // The device waits for this, and the compiler vectorises a count.
  if (std::ranges::count_if(coarseness, [bar = bar_](float value) { return value > bar; }) == 0) return rows;
  for (int64_t row = 0; row < std::ssize(coarseness); ++row) {
    if (coarseness[row] > bar_ && (!own_bars_.contains(row) || coarseness[row] > own_bars_.at(row)))
      rows.push_back(row);
  }
  if (rows.size() > kMost) {
    std::ranges::partial_sort(rows, rows.begin() + kMost, std::greater{}, [&](int64_t row) { return coarseness[row]; });
    rows.resize(kMost);
    bar_ = kClearly * coarseness[rows.back()];
  }
  for (const int64_t row : rows) own_bars_[row] = kClearly * coarseness[row];
  return rows;
}

}  // namespace halfbyte::jobs
