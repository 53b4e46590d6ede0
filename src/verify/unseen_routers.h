// Rounding sends a few tokens to other experts. Traces that leave out the choices show only those tokens' large errors.
#pragma once

#include <optional>
#include <string_view>

#include "io/trace_source.h"
#include "verify/error_stats.h"

namespace halfbyte::verify {

class UnseenRouters {
 public:
  /// A model has experts if either trace holds one of their stages, or has `experts` in its metadata's `run`.
  UnseenRouters(const models::StageTable& table, const io::TraceSource& actual, const io::TraceSource& expected);

  /// How many lie between this stage and the one before. Each compared stage is asked about once, in order.
  int64_t before(std::string_view stage);

 private:
  const models::StageTable& table_;
  bool has_experts_ = false;
  int64_t passed_ = 0;
};

/// The floor of `stats`, raised to their own error for the rows that stand out. Nothing if those are more than
/// `routers` explain, or half of all.
std::optional<NoiseFloor> excusing_other_experts(const ErrorStats& stats, int64_t routers);

}  // namespace halfbyte::verify
