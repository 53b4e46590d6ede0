#include "verify/gap.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace halfbyte::jobs::compare {

void Gap::add(const Tensor& actual, const Tensor& expected, ThreadPool& threads) {
  HB_ASSERT(actual.shape() == expected.shape());
  std::vector<Gap> by_row(actual.rows());
  threads.run(actual.rows(), [&](int64_t row, int /*worker*/) {
    const auto values = [&](const Tensor& matrix) { return matrix.slice_rows(row, row + 1).to(DType::f32); };
    by_row[row].add(values(actual).data<float>(), values(expected).data<float>(), actual.cols());
  });
  for (const Gap& row : by_row) add(row);
}

void Gap::add(const float* actual, const float* expected, int64_t count) {
  elements_ += count;
  for (int64_t i = 0; i < count; ++i) {
    actual_squares_ += double{actual[i]} * actual[i];
    expected_squares_ += double{expected[i]} * expected[i];
    if (actual[i] == expected[i]) continue;
    const double distance = std::fabs(double{actual[i]} - expected[i]);
    ++differing_;
    largest_ = distance > largest_ ? distance : largest_;
    sum_ += distance;
    squares_ += distance * distance;
  }
}

void Gap::add(const Gap& other) {
  elements_ += other.elements_;
  differing_ += other.differing_;
  largest_ = std::max(largest_, other.largest_);
  sum_ += other.sum_;
  squares_ += other.squares_;
  actual_squares_ += other.actual_squares_;
  expected_squares_ += other.expected_squares_;
}

double Gap::relative() const {
  const double ratio = squares_ == 0 ? 0 : std::sqrt(squares_ / expected_squares_);
  return std::isnan(ratio) ? INFINITY : ratio;
}

Json Gap::json(const std::string& name) const {
  const auto figure = [](double value) { return std::isfinite(value) ? Json(value) : Json(); };
  const double dot = (actual_squares_ + expected_squares_ - squares_) / 2;
  return Json::Object{{"name", name},
                      {"max_abs", std::isfinite(sum_) ? Json(largest_) : Json()},
                      {"mean_abs", figure(sum_ / static_cast<double>(elements_))},
                      {"relative", figure(relative())},
                      {"cosine", figure(squares_ == 0 ? 1 : dot / std::sqrt(actual_squares_ * expected_squares_))},
                      {"differing", differing_}};
}

}  // namespace halfbyte::jobs::compare
