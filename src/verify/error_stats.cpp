#include "verify/error_stats.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>
#include <utility>

#include "core/error.h"
#include "core/scalar.h"
#include "core/sums.h"
#include "verify/place.h"

namespace halfbyte::verify {
namespace {

constexpr int64_t kMaxRowGroups = 1 << 20;
constexpr int64_t kSlabRows = 1024;
constexpr int64_t kHeatRows = 32;
constexpr int64_t kHeatCols = 64;
constexpr size_t kMaxRanges = 16;
/// The mean square of a narrower row is too uncertain, so that of all rows is its lower bound.
constexpr int64_t kWideRow = 32;
/// Correct runtimes differ in how often they round, by up to six times as often as the floor supposes.
constexpr double kMargin = 2.5;

/// The RMS of n normal errors passes 1 + sqrt(2 ln m / n) of its mean in fewer than one of m groups.
double squared_limit(int64_t count, int64_t groups) {
  const double spread = std::sqrt(2 * std::log(static_cast<double>(std::max<int64_t>(groups, 1))) /
                                  static_cast<double>(std::max<int64_t>(count, 1)));
  return std::pow(kMargin * (1 + spread), 2);
}

/// `add_squares` without the terms that are not finite.
template <class Term>
double finite_squares(int64_t count, const Term& term) {
  const double all = add_squares(count, term);
  return std::isfinite(all) ? all : add_squares(count, [&](int64_t i) { return std::isfinite(term(i)) ? term(i) : 0; });
}

double ratio_of_roots(double top, double bottom) { return top == 0 ? 0 : std::sqrt(top / bottom); }

float row_error(double errors, double sizes) {
  return sizes > 0 ? static_cast<float>(ratio_of_roots(errors, sizes)) : 0;
}

int64_t rows_in_group(int64_t rows) { return std::max<int64_t>(ceil_div(rows, kMaxRowGroups), 1); }

/// The relative error of `noisy`, in all and for each row or group of rows, where both sides are finite.
NoiseFloor floor_of(const Tensor& noisy, const Tensor& expected, double least, ThreadPool& threads) {
  const int64_t rows = expected.rows(), cols = expected.cols(), group_rows = rows_in_group(rows);
  std::vector<std::pair<double, double>> squares(ceil_div(rows, group_rows));
  threads.run(std::ssize(squares), [&](int64_t group, int /*worker*/) {
    double errors = 0, sizes = 0;
    for (int64_t row = group * group_rows; row < std::min((group + 1) * group_rows, rows); ++row) {
      const float *got = noisy.row<float>(row), *wanted = expected.row<float>(row);
      errors += finite_squares(cols, [=](int64_t col) { return double{got[col]} - wanted[col]; });
      // The product is NaN where the other side is not finite.
      sizes += finite_squares(cols, [=](int64_t col) { return double{wanted[col] + 0 * got[col]}; });
    }
    squares[group] = {errors, sizes};
  });
  NoiseFloor floor;
  double all_errors = 0, all_sizes = 0;
  for (const auto& [errors, sizes] : squares) {
    floor.by_row.push_back(row_error(errors, sizes));
    all_errors += errors, all_sizes += sizes;
  }
  floor.relative = std::max(ratio_of_roots(all_errors, all_sizes), least);
  return floor;
}

struct Ranges {
  int64_t count = 0;
  std::vector<std::pair<int64_t, int64_t>> runs;

  /// Each index stands for `width` of `total` things.
  Ranges(const std::vector<int64_t>& indices, int64_t width, int64_t total) {
    for (const int64_t index : indices) {
      const int64_t end = std::min((index + 1) * width, total);
      count += end - index * width;
      if (runs.empty() || runs.back().second != index * width) runs.emplace_back(index * width, end);
      runs.back().second = end;
    }
  }

  Json json() const {
    Json::Array ranges;
    for (size_t i = 0; i < std::min(runs.size(), kMaxRanges); ++i)
      ranges.emplace_back(Json::Array{runs[i].first, runs[i].second});
    return Json::Object{{"count", count}, {"ranges", ranges}};
  }

  /// Empty unless they are few enough to tell something.
  std::string phrase(std::string_view noun, int64_t total) const {
    constexpr size_t kMaxNamed = 4;
    if (count == 0 || 4 * count > 3 * total) return "";
    std::string text = cat(noun, count == 1 ? " " : "s ");
    for (size_t i = 0; i < std::min(runs.size(), kMaxNamed); ++i) {
      const auto [begin, end] = runs[i];
      text += cat(i == 0 ? "" : ", ", begin, end - begin > 1 ? cat("-", end - 1) : "");
    }
    return runs.size() > kMaxNamed ? cat(text, " and more (", count, " of ", total, ")") : text;
  }
};

}  // namespace

Json finite_or_null(double value) { return std::isfinite(value) ? Json(value) : Json(); }

double mean_square(const float* values, int64_t count) {
  const double sum = finite_squares(count, [=](int64_t i) { return double{values[i]}; });
  return sum / static_cast<double>(std::max<int64_t>(count, 1));
}

double NoiseFloor::tail_variance(double row_floor) const {
  return row_floor > even ? 1 + (tail * tail - 1) * (1 - std::pow(even / row_floor, 2)) : 1;
}

// An outlier alone can make an error look like a factor, so the signs of the other elements must agree as well.
bool ErrorStats::Sums::is_rescaled(int64_t count) const {
  constexpr int64_t kEnough = 64;
  constexpr double kAgreement = 0.75;
  constexpr double kExplained = 0.85;
  constexpr double kSquaredLimit = 2;
  return count >= kEnough && is_beyond(kSquaredLimit) && along * along >= kExplained * error * expected &&
         std::copysign(1.0, along) * static_cast<double>(growth) >= kAgreement * static_cast<double>(count);
}

bool ErrorStats::Sums::is_beyond(int64_t count, int64_t groups) const {
  return is_beyond(squared_limit(count, groups));
}

ErrorStats::ErrorStats(int64_t rows, int64_t cols, NoiseFloor floor)
    : rows_(rows),
      cols_(cols),
      floor_(std::move(floor)),
      rows_in_group_(rows_in_group(rows)),
      rows_per_cell_(std::max<int64_t>(ceil_div(rows, kHeatRows), 1)),
      blocks_per_cell_(std::max<int64_t>(ceil_div(cols, kBlock * kHeatCols), 1)),
      place_limit_(squared_limit(std::min(kBlock, cols), rows * ceil_div(cols, kBlock))),
      by_row_(ceil_div(rows, rows_in_group_)),
      by_column_(cols),
      cells_(kHeatRows * kHeatCols),
      row_has_bad_place_(by_row_.size()),
      block_has_bad_place_(ceil_div(cols, kBlock)) {
  if (floor_.by_row.size() != by_row_.size()) floor_.by_row.clear();
}

ErrorStats ErrorStats::of(const Tensor& actual, const Tensor& expected, NoiseFloor floor) {
  ErrorStats stats(expected.rows(), expected.cols(), std::move(floor));
  ThreadPool calling_thread(1);
  stats.add(actual, expected, {}, calling_thread);
  return stats;
}

ErrorStats ErrorStats::of(const Tensor& actual, const Tensor& expected, const Tensor& noisy, double least_floor,
                          ThreadPool& threads) {
  ErrorStats stats(expected.rows(), expected.cols(), floor_of(noisy, expected, least_floor, threads));
  stats.add(actual, expected, noisy, threads);
  return stats;
}

void ErrorStats::add(const Tensor& actual, const Tensor& expected, const Tensor& noisy, ThreadPool& threads) {
  HB_ASSERT(actual.shape() == expected.shape() && expected.cols() == cols_ && next_row_ + expected.rows() <= rows_);
  double least = 0;
  for (int64_t row = 0; cols_ < kWideRow && row < expected.rows(); ++row)
    least += mean_square(expected.row<float>(row), cols_) / static_cast<double>(expected.rows());
  for (int64_t begin = 0; begin < expected.rows(); begin += kSlabRows) {
    const int64_t end = std::min(begin + kSlabRows, expected.rows());
    Slab slab{actual.slice_rows(begin, end), expected.slice_rows(begin, end),
              (noisy ? noisy : expected).slice_rows(begin, end), std::vector<double>(end - begin)};
    threads.run(end - begin, [&](int64_t row, int /*worker*/) {
      slab.mean_squares[row] = std::max(least, mean_square(slab.expected.row<float>(row), cols_));
    });
    add_slab(slab, threads);
  }
}

void ErrorStats::add_slab(const Slab& slab, ThreadPool& threads) {
  std::vector<Strip> strips(ceil_div(cols_, kBlock * blocks_per_cell_));
  threads.run(std::ssize(strips), [&](int64_t cell, int /*worker*/) { strips[cell] = add_strip(slab, cell); });
  for (const Strip& strip : strips) {
    tally_ += strip.tally;
    for (int64_t row = 0; row < std::ssize(strip.by_row); ++row) {
      total_ += strip.by_row[row];
      by_row_[(next_row_ + row) / rows_in_group_] += strip.by_row[row];
    }
    for (const int64_t row : strip.rows_with_bad_place) row_has_bad_place_[row / rows_in_group_] = 1;
  }
  next_row_ += slab.expected.rows();
}

/// Sums over the rows of one scale block's columns, two columns to a vector.
struct ErrorStats::Columns {
  using Pair = double __attribute__((vector_size(16)));
  using Pairs = std::array<Pair, kBlock / 2>;

  Pairs error{}, expected{}, noise{}, along{}, growth{};
  Pair actual_squares{}, products{}, sum_abs{}, largest{};

  static Pair most(Pair a, Pair b) { return a > b ? a : b; }

  /// Returns the sums over `place`, and its largest error.
  std::pair<Sums, double> add(const Place& place, double half_variance) {
    Pair errors{}, squares{}, noises{}, alongs{}, signs{}, worst{};
    for (int i = 0; i < kBlock / 2; ++i) {
      const auto pair_of = [i](const auto* values) { return Pair{values[2 * i], values[2 * i + 1]}; };
      const Pair got = pair_of(place.actual), wanted = pair_of(place.expected), seen = pair_of(place.noisy) - wanted;
      const Pair off = got - wanted, size = most(off, -off), toward = off * wanted;
      const Pair explained = most(half_variance * (wanted * wanted + pair_of(place.usual)), seen * seen);
      const Pair sign = (toward > 0 ? Pair{1, 1} : Pair{}) - (toward < 0 ? Pair{1, 1} : Pair{});
      errors += off * off, error[i] += off * off;
      squares += wanted * wanted, expected[i] += wanted * wanted;
      noises += explained, noise[i] += explained;
      alongs += toward, along[i] += toward;
      signs += sign, growth[i] += sign;
      actual_squares += got * got, products += got * wanted, sum_abs += size;
      largest = most(largest, most(got, -got)), worst = most(worst, size);
    }
    const auto sum = [](Pair pair) { return pair[0] + pair[1]; };
    return {{sum(errors), sum(squares), sum(noises), sum(alongs), static_cast<int64_t>(sum(signs))},
            std::max(worst[0], worst[1])};
  }

  Sums of(int64_t col) const {
    const auto in = [col](const Pairs& sums) { return sums[col / 2][col % 2]; };
    return {in(error), in(expected), in(noise), in(along), static_cast<int64_t>(in(growth))};
  }

  void add_to(Tally& tally) const {
    tally.actual_squares += actual_squares[0] + actual_squares[1];
    tally.products += products[0] + products[1];
    tally.sum_abs += sum_abs[0] + sum_abs[1];
    tally.found.largest = std::max({tally.found.largest, largest[0], largest[1]});
  }
};

ErrorStats::Strip ErrorStats::add_strip(const Slab& slab, int64_t cell) {
  constexpr int64_t kRowsAhead = 4;  // a strip is too narrow for the processor to foresee
  const int64_t first_col = cell * blocks_per_cell_ * kBlock;
  const int64_t end_col = std::min(first_col + blocks_per_cell_ * kBlock, cols_);
  const int64_t rows = slab.expected.rows();
  const auto row_of = [&](int64_t index) {
    return Place{slab.actual.row<float>(index), slab.expected.row<float>(index), slab.noisy.row<float>(index)};
  };
  std::vector<Columns> blocks(ceil_div(end_col - first_col, kBlock));
  Strip strip;
  Tally& tally = strip.tally;
  std::array<double, kBlock> usual{};
  PlaceCopy copy;
  for (int64_t index = 0; index < rows; ++index) {
    const int64_t row = next_row_ + index, group = row / rows_in_group_;
    const Place whole = row_of(index), ahead = row_of(std::min(index + kRowsAhead, rows - 1));
    const double relative = std::max<double>(floor_.relative, floor_.by_row.empty() ? 0 : floor_.by_row[group]);
    const double place_limit = floor_.tail_variance(relative) * place_limit_;
    usual.fill(slab.mean_squares[index]);
    Sums line;
    for (int64_t first = first_col; first < end_col; first += kBlock) {
      for (const float* values : {ahead.actual, ahead.expected, ahead.noisy}) __builtin_prefetch(values + first);
      const int64_t unmatched_before = tally.found.unmatched_non_finite, count = std::min(kBlock, end_col - first);
      Place place{whole.actual + first, whole.expected + first, whole.noisy + first, usual.data()};
      if (count < kBlock || !place.is_finite()) [[unlikely]] {
        for (int64_t i = 0; i < count; ++i) {
          if (!place.counts(i)) tally.add_non_finite(place.actual[i], place.expected[i], {row, first + i});
        }
        place = copy.of(place, count);
      }
      const auto [sums, worst] = blocks[(first - first_col) / kBlock].add(place, relative * relative / 2);
      if (worst > tally.found.max_abs) {
        tally.found.max_abs = worst;
        if (tally.found.unmatched_non_finite == 0) tally.worst = {row, first + place.first_with_error(worst)};
      }
      line += sums;
      if (!sums.is_beyond(place_limit) && tally.found.unmatched_non_finite == unmatched_before) continue;
      block_has_bad_place_[first / kBlock] = 1;
      strip.rows_with_bad_place.push_back(row);
    }
    cells_[row / rows_per_cell_ * kHeatCols + cell] += line;
    strip.by_row.push_back(line);
  }
  for (int64_t col = first_col; col < end_col; ++col)
    by_column_[col] += blocks[(col - first_col) / kBlock].of(col % kBlock);
  for (const Columns& block : blocks) block.add_to(tally);
  return strip;
}

void ErrorStats::Tally::add_non_finite(float actual, float expected, std::pair<int64_t, int64_t> place) {
  found.actual_non_finite += std::isfinite(actual) ? 0 : 1;
  found.expected_non_finite += std::isfinite(expected) ? 0 : 1;
  if (actual == expected || (std::isnan(actual) && std::isnan(expected))) return;
  if (found.unmatched_non_finite++ == 0) worst = place;
}

void ErrorStats::Tally::operator+=(const Tally& other) {
  const auto badness = [](const Tally& tally) {
    return tally.found.unmatched_non_finite > 0 ? HUGE_VAL : tally.found.max_abs;
  };
  if (badness(other) > badness(*this) || (badness(other) == badness(*this) && other.worst < worst)) worst = other.worst;
  actual_squares += other.actual_squares;
  products += other.products;
  sum_abs += other.sum_abs;
  found.max_abs = std::max(found.max_abs, other.found.max_abs);
  found.largest = std::max(found.largest, other.found.largest);
  found.actual_non_finite += other.found.actual_non_finite;
  found.expected_non_finite += other.found.expected_non_finite;
  found.unmatched_non_finite += other.found.unmatched_non_finite;
}

double ErrorStats::relative() const { return ratio_of_roots(total_.error, total_.expected); }

double ErrorStats::noise_floor() const { return ratio_of_roots(total_.noise, total_.expected); }

std::vector<float> ErrorStats::error_by_row() const {
  std::vector<float> errors;
  errors.reserve(by_row_.size());
  for (const Sums& row : by_row_) errors.push_back(row_error(row.error, row.expected));
  return errors;
}

std::vector<int64_t> ErrorStats::bad_rows() const {
  const double limit = squared_limit(cols_ * rows_in_group_, std::ssize(by_row_));
  std::vector<int64_t> found;
  for (int64_t row = 0; row < std::ssize(by_row_); ++row) {
    const bool is_rescaled = floor_.is_estimate && by_row_[row].is_rescaled(cols_ * rows_in_group_);
    if (row_has_bad_place_[row] != 0 || by_row_[row].is_beyond(limit) || is_rescaled) found.push_back(row);
  }
  return found;
}

// A weight's rounding is the same in every row, so a column's errors count as few draws however many rows there are.
std::vector<int64_t> ErrorStats::bad_columns() const {
  const double limit = std::sqrt(floor_.tail_variance(floor_.relative)) * squared_limit(std::min(rows_, kBlock), cols_);
  std::vector<int64_t> found;
  for (int64_t col = 0; col < cols_; ++col) {
    if (by_column_[col].is_beyond(limit)) found.push_back(col);
  }
  return found;
}

std::vector<int64_t> ErrorStats::bad_blocks() const {
  const int64_t blocks = std::ssize(block_has_bad_place_);
  std::vector<int64_t> found;
  for (int64_t block = 0; block < blocks; ++block) {
    Sums sums;
    for (int64_t col = block * kBlock; col < std::min((block + 1) * kBlock, cols_); ++col) sums += by_column_[col];
    const bool is_rescaled = floor_.is_estimate && cols_ >= kBlock && sums.is_rescaled(rows_ * kBlock);
    if (block_has_bad_place_[block] != 0 || is_rescaled ||
        sums.is_beyond(std::min(rows_, kBlock) * std::min(cols_, kBlock), blocks))
      found.push_back(block);
  }
  return found;
}

bool ErrorStats::diverges() const {
  return total_.is_beyond(rows_ * cols_, 1) || !bad_rows().empty() || !bad_columns().empty() || !bad_blocks().empty();
}

Statistics ErrorStats::statistics() const {
  const double lengths = std::sqrt(tally_.actual_squares) * std::sqrt(total_.expected);
  Statistics all = tally_.found;
  all.mean_abs = tally_.sum_abs / static_cast<double>(std::max<int64_t>(rows_ * cols_, 1));
  all.relative = relative();
  all.cosine = lengths > 0 ? std::clamp(tally_.products / lengths, -1.0, 1.0) : total_.error == 0 ? 1 : 0;
  all.noise_floor = noise_floor();
  return all;
}

Json ErrorStats::where(const models::Modalities& modalities) const {
  const int64_t block_count = std::ssize(block_has_bad_place_);
  const Ranges rows(bad_rows(), rows_in_group_, rows_);
  const Ranges columns(bad_columns(), 1, cols_);
  const Ranges blocks(bad_blocks(), 1, block_count);
  std::set<std::string_view> held;
  for (const auto& [begin, end] : rows.runs) {
    if (std::ssize(modalities) == rows_) held.insert(modalities.begin() + begin, modalities.begin() + end);
  }
  std::string summary = rows.phrase("row", rows_);
  if (held.size() == 1 && !summary.empty()) summary += cat(" (", *held.begin(), ")");
  for (const std::string& part : {columns.phrase("column", cols_), blocks.phrase("scale block", block_count)}) {
    if (!part.empty()) summary += cat(summary.empty() ? "" : "; ", part);
  }
  return Json::Object{{"summary", summary.empty() ? "throughout" : summary},
                      {"rows", rows.json()},
                      {"columns", columns.json()},
                      {"scale_blocks", blocks.json()},
                      {"modalities", Json::Array(held.begin(), held.end())},
                      {"worst", Json::Object{{"row", tally_.worst.first}, {"column", tally_.worst.second}}}};
}

Json ErrorStats::heat_map() const {
  Json::Array values;
  for (int64_t row = 0; row < ceil_div(rows_, rows_per_cell_); ++row) {
    Json::Array line;
    for (int64_t col = 0; col < ceil_div(cols_, kBlock * blocks_per_cell_); ++col) {
      const Sums& cell = cells_[row * kHeatCols + col];
      line.push_back(finite_or_null(ratio_of_roots(cell.error, cell.expected)));
    }
    values.emplace_back(line);
  }
  return Json::Object{
      {"rows_per_cell", rows_per_cell_}, {"columns_per_cell", kBlock * blocks_per_cell_}, {"values", values}};
}

}  // namespace halfbyte::verify
