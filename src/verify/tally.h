// One stage's error beside its noise floor: in all, and by row, column, scale block and place.
#pragma once

#include <string>
#include <vector>

#include "core/json.h"
#include "core/tensor.h"

namespace halfbyte::jobs::compare {

/// The error that is honest. A row's share is spread half evenly and half in proportion to its elements' squares.
struct Floor {
  double relative = 0;
  std::vector<float> by_row{};  ///< where more; empty, or as `Tally::error_by_row` gives it
  /// Of the floor, `even` is spread so. The rest may gather in one place or column, to `tail` times its share.
  double even = 0;
  double tail = 1;
  /// A floor that is a guess needs a wide margin. Within that, a row or scale block off by one factor still counts.
  bool is_guess = false;

  /// By how much that raises the variance of such a place, in a row whose floor is `row_floor`.
  double gathering(double row_floor) const;
};

/// For each row, what it holds, such as "video"; empty if that is not known.
using Modalities = std::vector<std::string_view>;

/// Takes a stage some rows at a time, in memory that does not grow with their number beyond a million.
class Tally {
 public:
  Tally(int64_t rows, int64_t cols, Floor floor);
  /// Of whole host f32 matrices. `honest` is an honest run's result, if there is one, and sets the floor.
  static Tally of(const Tensor& actual, const Tensor& expected, const Tensor& honest, double least_floor = 0);
  static Tally of(const Tensor& actual, const Tensor& expected, Floor floor);

  /// The next rows, as host f32 matrices. Where `honest` errs by more than the floor, the floor follows it.
  void add(const Tensor& actual, const Tensor& expected, const Tensor& honest = {});

  double relative() const;
  double noise_floor() const;
  const Floor& floor() const { return floor_; }
  /// Relative, for each row, or each group of rows beyond a million.
  std::vector<float> error_by_row() const;
  int64_t worst_row() const { return worst_row_; }
  bool has_unmatched_non_finite() const { return unmatched_ > 0; }
  /// True if the whole, or any row, column or scale block, errs by more than its floor explains.
  bool diverges() const;

  /// `max_abs`, `mean_abs`, `relative`, `cosine`, `largest` (of the actual sizes), `noise_floor` and `non_finite`.
  Json statistics() const;
  Json where(const Modalities& modalities) const;
  Json heat_map() const;

 private:
  /// Sums of squares over some elements.
  struct Sums {
    double error = 0;
    double expected = 0;
    double noise = 0;
    double along = 0;    ///< of error times expected
    int64_t growth = 0;  ///< how many elements came out larger, less how many smaller

    void operator+=(const Sums& other);
    /// `count` elements make this group, which is one of `groups` alike.
    bool is_beyond(int64_t count, int64_t groups) const;
    bool is_beyond(double squared_limit) const { return error > squared_limit * noise; }
    /// True if the error is beyond the floor itself, and is one factor on nearly all of `count` elements.
    bool is_rescaled(int64_t count) const;
  };

  void add_row(const float* actual, const float* expected, const float* honest, double mean_square);
  void add_non_finite(float actual, float expected, int64_t col);
  std::vector<int64_t> bad_rows() const;
  std::vector<int64_t> bad_columns() const;
  std::vector<int64_t> bad_blocks() const;

  int64_t rows_;
  int64_t cols_;
  Floor floor_;
  int64_t rows_in_group_;
  int64_t rows_per_cell_;
  int64_t blocks_per_cell_;
  double place_limit_;
  int64_t next_row_ = 0;

  Sums total_;
  std::vector<Sums> by_row_;
  std::vector<Sums> by_column_;
  std::vector<Sums> cells_;
  std::vector<bool> row_has_bad_place_;  ///< a place is one scale block of one row
  std::vector<bool> block_has_bad_place_;
  double actual_squares_ = 0;
  double products_ = 0;
  double sum_abs_ = 0;
  double max_abs_ = 0;
  double largest_ = 0;
  int64_t worst_row_ = 0;
  int64_t worst_col_ = 0;
  int64_t actual_non_finite_ = 0;
  int64_t expected_non_finite_ = 0;
  int64_t unmatched_ = 0;
};

/// The mean square of a row's finite values.
double mean_square(const float* values, int64_t count);

}  // namespace halfbyte::jobs::compare
