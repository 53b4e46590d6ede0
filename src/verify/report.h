// What `diff` and `check` return. docs/reference/reports.md lists its keys.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "verify/noise.h"
#include "verify/top_k.h"

namespace halfbyte::verify {

struct StageReport {
  std::string name;
  Shape shape;
  Statistics statistics;
  std::optional<Statistics> own;  ///< from its captured inputs
  bool diverges;
  Json where;
  int64_t excused_rows = 0;  ///< taken to have gone to other experts
};

struct TopKReport {
  std::string name;
  Agreement agreement;
  std::optional<Agreement> own{};  ///< from equal inputs
};

struct Divergence {
  std::string stage;
  Cause cause;
  Json heat_map;
};

struct Report {
  std::string actual;
  std::string expected;
  Numbers assumed;
  models::Modalities modalities{};  ///< of the rows of the stages that are added next

  std::vector<StageReport> stages{};
  std::optional<Divergence> first_divergence{};
  std::vector<TopKReport> choices{};
  std::vector<std::string> skipped{};
  std::optional<int64_t> block{};  ///< the only one, whose stages have no prefix
  std::vector<int64_t> layers{};
  Json::Array trials{};
  Json run{};

  /// `own` is what the verdict came from, if not from what is `shown`. `find_cause` runs for the first divergence.
  void add(const std::string& name, const Shape& shape, const ErrorStats& shown, const ErrorStats* own, bool diverges,
           const std::function<Cause()>& find_cause);
  /// Adds what was found in a later layer.
  void append(const Report& later);
  Json to_json() const;
};

/// Of two contiguous host tensors of one size.
bool has_same_bits(const Tensor& first, const Tensor& second);

}  // namespace halfbyte::verify
