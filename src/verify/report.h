#pragma once

#include <string>

#include "verify/mistakes.h"
#include "verify/noise.h"
#include "verify/tally.h"

namespace halfbyte::jobs::compare {

/// What `diff` and `check` return, a stage at a time. docs/verifying.md lists its keys.
class Report {
 public:
  Report(std::string actual, std::string expected);

  /// `judged` is the tally that the verdict came from, if that is not the one `shown`.
  void add(const std::string& name, const Shape& shape, const Tally& shown, const Tally* judged, bool diverges,
           const Modalities& modalities);
  /// The same stage of a run with fusions and of one without. Fusions change no bit, so the floor is that of one step.
  void add_fused(const std::string& name, const Tensor& fused, const Tensor& unfused, DType dtype,
                 const Modalities& modalities);
  /// How far the top-k choices of one stage agree.
  void add_choices(Json agreement) { choices_.push_back(std::move(agreement)); }
  void skip(const std::string& name) { skipped_.emplace_back(name); }
  /// True from the first stage that diverges until `set_cause`.
  bool wants_cause() const { return !first_divergence_.is_null() && cause_.is_null(); }
  void set_cause(const Cause& cause);
  bool is_empty() const { return stages_.empty(); }

  Json json(const Numbers& assumed) const;

 private:
  std::string actual_;
  std::string expected_;
  Json::Array stages_;
  Json::Array choices_;
  Json::Array skipped_;
  Json first_divergence_;
  Json heat_map_;
  Json cause_;
  Json cause_kind_;
};

/// The rows' modalities, from an H3 trace's "segments" or "adaln_rows"; empty without either.
Modalities modalities_of(const io::TraceSource& source);

}  // namespace halfbyte::jobs::compare
