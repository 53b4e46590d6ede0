// Rounding sends a few tokens to other experts. Traces that leave out the choices show only those tokens' large errors.
#pragma once

#include <string_view>

#include "io/trace_source.h"
#include "verify/error_stats.h"

namespace halfbyte::verify {

class UnseenRouters {
 public:
  /// A model has experts if either trace holds one of their stages, or counts `layers_with_experts` in its `run`.
  UnseenRouters(const models::StageTable& table, const io::TraceSource& actual, const io::TraceSource& expected);

  /// How many lie between this stage and the one before. Each compared stage is asked about once, in order.
  int64_t before(std::string_view stage);

 private:
  const models::StageTable& table_;
  bool has_experts_ = false;
  int64_t layers_ = 0;
  int64_t passed_ = 0;
};

struct Excuse {
  NoiseFloor floor{};  ///< raised to their own error for the rows
  int64_t rows = 0;
};

/// For the rows of `stats` that stand out, if other experts at `routers` explain how many they are and how far off.
Excuse excuse_other_experts(const ErrorStats& stats, int64_t routers);

}  // namespace halfbyte::verify
