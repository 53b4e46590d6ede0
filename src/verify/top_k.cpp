#include "verify/top_k.h"

#include <algorithm>
#include <cmath>
#include <iterator>

#include "core/error.h"

namespace halfbyte::verify {

std::vector<Chosen> read_choices(const models::Stage& stage, const Tensor& values) {
  constexpr float kLargestIndex = 1 << 24;
  const bool is_list = stage.kind == models::Stage::Kind::indices;
  std::vector<Chosen> rows(static_cast<size_t>(values.rows()));
  for (int64_t row = 0; row < values.rows(); ++row) {
    Chosen& chosen = rows[row];
    for (int64_t col = 0; col < values.cols(); ++col) {
      const float value = values.row<float>(row)[col];
      if (is_list && value >= 0) chosen.push_back(static_cast<int32_t>(std::min(value, kLargestIndex)));
      if (!is_list && value != 0) chosen.push_back(static_cast<int32_t>(col));
    }
    std::ranges::sort(chosen);
    chosen.erase(std::unique(chosen.begin(), chosen.end()), chosen.end());
  }
  return rows;
}

void Agreement::add(const Chosen& actual, const Chosen& expected) {
  Chosen both;
  std::ranges::set_intersection(actual, expected, std::back_inserter(both));
  choices += std::max(std::ssize(actual), std::ssize(expected));
  shared += std::ssize(both);
  differing_rows += actual == expected ? 0 : 1;
}

// Among normal scores, a relative error e changes at most about e of the choices. A router's scores spread by less than
// their size, hence the factor. The count of changes is Poisson, so four of its deviations are allowed too.
bool Agreement::is_beyond(double score_noise) const {
  constexpr double kFactor = 3;
  const double usual = kFactor * score_noise * static_cast<double>(choices);
  return static_cast<double>(choices - shared) > usual + 4 * std::sqrt(usual) + (usual > 0 ? 1 : 0);
}

Cause Agreement::cause() const {
  return {"choices", cat(choices - shared, " of ", choices, " top-k choices differ, more than rounding explains")};
}

Tensor with_score_noise(const Tensor& scores, double relative) {
  std::vector<float> values = scores.floats();
  double squares = 0;
  double count = 0;
  for (const float value : values) {
    if (value == 0 || !std::isfinite(value)) continue;
    squares += static_cast<double>(value) * value;
    ++count;
  }
  const auto error = static_cast<float>(relative * std::sqrt(squares / std::max(count, 1.0)));
  // ReLU makes exact zeros of scores that another run may leave just above it, so those get the error too.
  for (float& value : values) value += error;
  return Tensor::from(values, scores.shape());
}

}  // namespace halfbyte::verify
