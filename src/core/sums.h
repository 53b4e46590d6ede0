#pragma once

#include <array>
#include <cstdint>
#include <numeric>

namespace halfbyte {

/// The sum of `term(i)` squared, in several running sums so that it vectorises.
template <class Term>
double add_squares(int64_t count, const Term& term) {
  std::array<double, 8> sums{};
  int64_t done = 0;
  for (; done + std::ssize(sums) <= count; done += std::ssize(sums)) {
    for (int64_t lane = 0; lane < std::ssize(sums); ++lane) sums[lane] += term(done + lane) * term(done + lane);
  }
  for (; done < count; ++done) sums[0] += term(done) * term(done);
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace halfbyte
