#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "kernels/sampling.h"

namespace halfbyte::runtime {

/// `Sampling` has the formulas.
struct PenaltySettings {
  double repetition = 1;
  double presence = 0;
  double frequency = 0;
  std::vector<std::pair<int32_t, double>> logit_bias{};
};

/// Throws unless `penalty` can scale a logit.
void check_repetition_penalty(double penalty);

/// The edits that one text's biases and penalties make to its logits, kept up as the text grows.
class Penalties {
 public:
  /// Throws if a setting is out of range.
  Penalties(const PenaltySettings& settings, std::span<const int32_t> prompt, int64_t vocabulary);

  void add_to_answer(int32_t id);
  /// `row` with the edits, for a token that follows the answer and `drafts` more. It is valid until the answer grows.
  SamplingRow with_edits(SamplingRow row, int64_t drafts = 0) const;

 private:
  LogitEdit& edit_of(int32_t id);
  bool counts_answer() const { return repetition_ != 1 || presence_ != 0 || frequency_ != 0; }

  float repetition_;
  float presence_;
  float frequency_;
  std::vector<LogitEdit> edits_;
  std::unordered_map<int32_t, size_t> places_;
};

}  // namespace halfbyte::runtime
