#include "verify/patterns.h"

#include <cmath>

#include "core/error.h"

namespace halfbyte::jobs::compare {
namespace {

/// Multiplies `fitted` by the factor that brings it nearest to `actual`, and returns that.
double fit_factor(const Tensor& actual, const Tensor& fitted) {
  double products = 0;
  double squares = 0;
  for (int64_t row = 0; row < actual.rows(); ++row) {
    for (int64_t col = 0; col < actual.cols(); ++col) {
      const double value = fitted.row<float>(row)[col];
      if (!std::isfinite(value)) continue;
      products += value * actual.row<float>(row)[col];
      squares += value * value;
    }
  }
  const double factor = squares > 0 ? products / squares : 1;
  for (int64_t row = 0; row < actual.rows(); ++row) {
    for (int64_t col = 0; col < actual.cols(); ++col) fitted.row<float>(row)[col] *= static_cast<float>(factor);
  }
  return factor;
}

/// What `mistake` would make of the stage; absent if the values at hand cannot show that.
Tensor suppose(Mistake mistake, std::string_view role, const Tensor& expected, const Tensor& fc1, int64_t head_dim) {
  if (role == "fc1" && mistake == Mistake::halves_swapped && expected.cols() % 2 == 0) return swap_halves(expected);
  if (fc1 && is_activation_mistake(mistake)) return activate(mistake, fc1);
  const bool is_order = mistake == Mistake::qkv_read_as_banded || mistake == Mistake::qkv_read_as_interleaved;
  if (role == "qkv" && is_order && expected.cols() % (3 * head_dim) == 0)
    return misorder_heads(mistake, expected, head_dim);
  return {};
}

}  // namespace

std::string_view role_of(std::string_view stage) { return stage.substr(stage.rfind('.') + 1); }

// Quantised activations that were not captured leave much of their error even to the right guess.
bool explains(const Tally& left, double error) {
  return error > 0 && !left.diverges() && left.relative() <= 0.75 * error;
}

Cause find_pattern(std::string_view stage, const Tensor& actual, const Tensor& expected, const Tensor& fc1,
                   const Floor& floor) {
  const Tally before = Tally::of(actual, expected, floor);
  if (before.has_unmatched_non_finite()) return {"non_finite", "non-finite values"};
  const std::string_view role = role_of(stage);
  Cause best;
  double least = before.relative();
  for (const KnownMistake& known : known_mistakes()) {
    for (int64_t head_dim = 128; head_dim >= (role == "qkv" ? 16 : 128); head_dim /= 2) {
      const Tensor supposed = suppose(known.mistake, role, expected, fc1, head_dim);
      if (!supposed) continue;
      const Tally left = Tally::of(actual, supposed, floor);
      if (!explains(left, before.relative()) || left.relative() >= least) continue;
      least = left.relative();
      best = known.cause();
    }
  }
  if (least < before.relative()) return best;

  const Tensor fitted = expected.clone();
  const auto fits = [&] { return explains(Tally::of(actual, fitted, floor), before.relative()); };
  const double factor = fit_factor(actual, fitted);
  if (fits()) return {"constant_factor", cat("a constant factor of ", factor)};
  if (role != "fc1" || expected.cols() % 2 != 0) return {};
  copy(expected, fitted);
  const int64_t half = expected.cols() / 2;
  const double gate = fit_factor(actual.slice_cols(0, half), fitted.slice_cols(0, half));
  const double value = fit_factor(actual.slice_cols(half, 2 * half), fitted.slice_cols(half, 2 * half));
  if (!fits() || std::min(std::abs(gate - 1), std::abs(value - 1)) > before.noise_floor()) return {};
  return {"shared_global_scale", cat("shared global scale: the gate is off by ", gate, " and the value by ", value)};
}

}  // namespace halfbyte::jobs::compare
