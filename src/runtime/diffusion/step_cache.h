// The first-block step cache. With R = x_1 - x_0, the change that the first block makes to the hidden rows:
//
//   hit:   mean|R - R_kept| < threshold * mean|R_kept|,  and then  x_last = x_1 + T_kept
//   miss:  all blocks run;  R_kept = R,  T_kept = x_last - x_1
#pragma once

#include <vector>

#include "models/diffusion_model.h"

namespace halfbyte::runtime {

/// The defaults are SGLang's `quality=high`.
struct StepCacheSettings {
  double threshold = 0.04;
  int64_t warmup = 4;  ///< steps that never hit
  int64_t limit = 1;   ///< hits in a row
};

/// Serves the calls of one run, in order. The last one never hits.
class StepCache final : public models::BlockCache {
 public:
  /// Copies of the hidden rows that it holds in the arena.
  static constexpr int64_t kCopies = 3;

  /// Audio is about 1% of the rows and would have no say in the mean, so the test must also hold on the rows from
  /// `audio_begin` to `audio_end` alone.
  StepCache(Context& ctx, const StepCacheSettings& settings, int64_t steps, const Shape& hidden, int64_t audio_begin,
            int64_t audio_end);

  void before_first_block(const Tensor& hidden) override;
  /// Waits for the first block if this step may hit.
  bool skip_other_blocks(const Tensor& hidden) override;
  void after_last_block(const Tensor& hidden) override;

  /// The steps that hit, from 0.
  const std::vector<int64_t>& hits() const { return hits_; }

 private:
  bool is_close() const;
  /// subtrahend = minuend - subtrahend
  void subtract_from(const Tensor& minuend, const Tensor& subtrahend) const;

  Context& ctx_;
  StepCacheSettings settings_;
  int64_t steps_;
  int64_t audio_begin_;
  int64_t audio_end_;
  Tensor first_;       ///< x_0, then R
  Tensor kept_first_;  ///< R_kept
  Tensor kept_rest_;   ///< T_kept; x_1 while the other blocks run
  Residual negation_;  ///< a gate of -1 for every row
  int64_t step_ = -1;
  int64_t hits_in_a_row_ = 0;
  std::vector<int64_t> hits_;
};

}  // namespace halfbyte::runtime
