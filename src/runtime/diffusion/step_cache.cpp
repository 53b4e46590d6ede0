#include "runtime/diffusion/step_cache.h"

#include <utility>

#include "ops/elementwise.h"

namespace halfbyte::runtime {

StepCache::StepCache(Context& ctx, const StepCacheSettings& settings, int64_t steps, const Shape& hidden,
                     int64_t audio_begin, int64_t audio_end)
    : ctx_(ctx),
      settings_(settings),
      steps_(steps),
      audio_begin_(audio_begin),
      audio_end_(audio_end),
      first_(ctx.empty(hidden, ctx.dtype())),
      kept_first_(ctx.empty(hidden, ctx.dtype())),
      kept_rest_(ctx.empty(hidden, ctx.dtype())),
      negation_{.gate = ctx.upload(Tensor::from(std::vector(first_.cols(), -1.0F), {1, first_.cols()}).to(ctx.dtype())),
                .table_rows = ctx.empty({first_.rows()}, DType::i32)} {
  ctx.fill_zero(negation_.table_rows);
}

void StepCache::subtract_from(const Tensor& minuend, const Tensor& subtrahend) const {
  ops::add_residual(ctx_, {minuend, negation_.gate, negation_.table_rows}, subtrahend, subtrahend);
}

void StepCache::before_first_block(const Tensor& hidden) {
  ++step_;
  ctx_.copy(hidden, first_);
}

bool StepCache::is_close() const {
  const Tensor sums = ctx_.download(ops::l1_distances(ctx_, first_, kept_first_));
  const auto holds_on = [&](int64_t begin, int64_t end) {
    double distance = 0;
    double size = 0;
    for (int64_t row = begin; row < end; ++row) {
      distance += sums.row<float>(row)[0];
      size += sums.row<float>(row)[1];
    }
    return distance < settings_.threshold * size;
  };
  return holds_on(0, sums.rows()) && holds_on(audio_begin_, audio_end_);
}

bool StepCache::skip_other_blocks(const Tensor& hidden) {
  subtract_from(hidden, first_);
  const bool may_hit = step_ > 0 && step_ >= settings_.warmup && step_ + 1 < steps_ && hits_in_a_row_ < settings_.limit;
  if (may_hit && is_close()) {
    ++hits_in_a_row_;
    hits_.push_back(step_);
    ops::add_residual(ctx_, {hidden}, kept_rest_, hidden);
    return true;
  }
  hits_in_a_row_ = 0;
  std::swap(first_, kept_first_);
  ctx_.copy(hidden, kept_rest_);
  return false;
}

void StepCache::after_last_block(const Tensor& hidden) { subtract_from(hidden, kept_rest_); }

}  // namespace halfbyte::runtime
