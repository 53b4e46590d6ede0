// One stage's error beside its noise floor: in all, and by row, column, scale block and place.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "core/json.h"
#include "core/tensor.h"
#include "core/thread_pool.h"
#include "models/stages.h"

namespace halfbyte::verify {

/// The error that rounding explains. An element x of a row with mean square m and floor f has the variance
/// f^2 (x^2 + m) / 2.
struct NoiseFloor {
  double relative = 0;
  std::vector<float> by_row{};  ///< raises the floor of single rows; empty, or as `ErrorStats::error_by_row` gives it
  /// The part `even` of the floor follows that formula. The rest may be `tail` times larger in one column or place.
  double even = 0;
  double tail = 1;
  /// An estimated floor is generous, so a row or scale block that is off by one factor diverges sooner than noise does.
  bool is_estimate = false;

  /// The factor that `tail` puts on the variance of one place, in a row whose floor is `row_floor`.
  double tail_variance(double row_floor) const;
};

/// Over the values that are finite on both sides.
struct Statistics {
  double max_abs = 0;
  double mean_abs = 0;
  double relative = 0;  ///< |actual - expected| / |expected| in L2
  double cosine = 1;
  double largest = 0;  ///< of the actual sizes
  double noise_floor = 0;
  int64_t actual_non_finite = 0;
  int64_t expected_non_finite = 0;
  int64_t unmatched_non_finite = 0;
};

/// Takes a stage some rows at a time, in memory that does not grow with their number beyond a million.
class ErrorStats {
 public:
  ErrorStats(int64_t rows, int64_t cols, NoiseFloor floor);
  /// Of whole host f32 matrices. `noisy` is `expected` with the error that rounding explains, and sets the floor.
  static ErrorStats of(const Tensor& actual, const Tensor& expected, const Tensor& noisy, double least_floor,
                       ThreadPool& threads);
  static ErrorStats of(const Tensor& actual, const Tensor& expected, NoiseFloor floor);

  /// The next rows, as host f32 matrices. Where `noisy` errs by more than the floor, the floor follows it.
  /// The results do not depend on the number of threads.
  void add(const Tensor& actual, const Tensor& expected, const Tensor& noisy, ThreadPool& threads);

  double relative() const;
  double noise_floor() const;
  const NoiseFloor& floor() const { return floor_; }
  /// Relative, for each row, or each group of rows beyond a million.
  std::vector<float> error_by_row() const;
  int64_t worst_row() const { return tally_.worst.first; }
  /// True if the whole, or any row, column or scale block, errs by more than its floor explains.
  bool diverges() const;

  Statistics statistics() const;
  Json where(const models::Modalities& modalities) const;
  Json heat_map() const;

 private:
  /// Sums of squares over some elements.
  struct Sums {
    double error = 0;
    double expected = 0;
    double noise = 0;
    double along = 0;    ///< of error times expected
    int64_t growth = 0;  ///< how many elements came out larger, less how many smaller

    void operator+=(const Sums& other) {
      error += other.error, expected += other.expected, noise += other.noise;
      along += other.along, growth += other.growth;
    }
    /// `count` elements make this group, which is one of `groups` alike.
    bool is_beyond(int64_t count, int64_t groups) const;
    bool is_beyond(double squared_limit) const { return error > squared_limit * noise; }
    /// True if the error is beyond the floor itself, and is one factor on nearly all of `count` elements.
    bool is_rescaled(int64_t count) const;
  };

  /// What is not kept by row or column.
  struct Tally {
    double actual_squares = 0;
    double products = 0;
    double sum_abs = 0;
    Statistics found;  ///< the extremes and the counts
    /// The first value that is not finite on one side alone, or else the first of the largest errors.
    std::pair<int64_t, int64_t> worst{};

    void add_non_finite(float actual, float expected, std::pair<int64_t, int64_t> place);
    void operator+=(const Tally& other);
  };
  /// The same rows of the three matrices, with the mean square that stands for each expected one.
  struct Slab {
    Tensor actual, expected, noisy;
    std::vector<double> mean_squares;
  };
  /// What a slab adds in the columns of one cell of the heat map, which one thread takes.
  struct Strip {
    Tally tally;
    std::vector<Sums> by_row;
    std::vector<int64_t> rows_with_bad_place;
  };

  struct Columns;

  void add_slab(const Slab& slab, ThreadPool& threads);
  Strip add_strip(const Slab& slab, int64_t cell);
  std::vector<int64_t> bad_rows() const;
  std::vector<int64_t> bad_columns() const;
  std::vector<int64_t> bad_blocks() const;

  int64_t rows_;
  int64_t cols_;
  NoiseFloor floor_;
  int64_t rows_in_group_;
  int64_t rows_per_cell_;
  int64_t blocks_per_cell_;
  double place_limit_;
  int64_t next_row_ = 0;

  Sums total_;
  std::vector<Sums> by_row_;
  std::vector<Sums> by_column_;
  std::vector<Sums> cells_;
  std::vector<uint8_t> row_has_bad_place_;  ///< a place is one scale block of one row
  std::vector<uint8_t> block_has_bad_place_;
  Tally tally_;
};

/// The mean square of a row's finite values.
double mean_square(const float* values, int64_t count);

/// Null for NaN and infinity.
Json finite_or_null(double value);

}  // namespace halfbyte::verify
