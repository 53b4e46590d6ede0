#include "jobs/convert/calibration/paused_run.h"

#include <system_error>
#include <utility>

#include "core/error.h"

namespace halfbyte::jobs {
namespace {

/// Unwinds a pass whose owner has gone.
struct Abandoned : std::exception {};

}  // namespace

PausedRun::PausedRun(const Context& ctx, std::function<Tensor(const nn::Probe&)> pass) {
  try {
    thread_ = std::thread(&PausedRun::run, this, ctx.device(), std::move(pass));
  } catch (const std::system_error& error) {
    fail("cannot start the two threads that calibration needs for each sequence, for want of memory or under a limit ",
         "on processes (", error.what(), "); calibrate on fewer with --max-tokens");
  }
  await_stop();
}

PausedRun::~PausedRun() {
  if (!thread_.joinable()) return;
  is_abandoned_ = true;
  give_turn(/*to_pass=*/true);
  thread_.join();
}

void PausedRun::resume(const Weights& weights) {
  HB_ASSERT(!has_ended_);
  weights_ = weights;
  stop_ = {};
  give_turn(/*to_pass=*/true);
  await_stop();
}

Tensor PausedRun::resume_for_output() {
  wanted_ = stop_.stage;
  resume({});
  wanted_.clear();
  return std::exchange(output_, {});
}

Tensor PausedRun::observe(Context& ctx, const std::string& /*stage*/, const Tensor& value) {
  output_ = ctx.upload(value);
  return value;
}

const nn::Linear* PausedRun::replace_layer(const std::string& stage, const nn::Linear& layer, const RowSource& x,
                                           const Residual& residual) {
  return pause({.linear = &layer, .x = x, .residual = residual, .stage = stage}).linear;
}

const nn::ExpertLinear* PausedRun::replace_experts(const nn::ExpertLinear& layer, const nn::ExpertInput& input) {
  return pause({.experts = &layer, .routed = input}).experts;
}

const QuantMatrix* PausedRun::replace_grouped(const nn::TensorSpec& layer, const Tensor& x) {
  return pause({.grouped = &layer, .x = RowSource::plain(x)}).grouped;
}

void PausedRun::run(Device device, const std::function<Tensor(const nn::Probe&)>& pass) {
  try {
    if (device.is_gpu()) gpu::select(device.gpu_index);
    result_ = pass(nn::Probe(*this));
  } catch (...) {
    failure_ = std::current_exception();
  }
  has_ended_ = true;
  give_turn(/*to_pass=*/false);
}

const PausedRun::Weights& PausedRun::pause(Stop stop) {
  stop_ = std::move(stop);
  give_turn(/*to_pass=*/false);
  await_turn(/*of_pass=*/true);
  if (is_abandoned_) throw Abandoned();
  return weights_;
}

void PausedRun::give_turn(bool to_pass) {
  const std::lock_guard lock(mutex_);
  is_turn_of_pass_ = to_pass;
  turned_.notify_one();
}

void PausedRun::await_turn(bool of_pass) {
  std::unique_lock lock(mutex_);
  turned_.wait(lock, [&] { return is_turn_of_pass_ == of_pass; });
}

void PausedRun::await_stop() {
  await_turn(/*of_pass=*/false);
  if (has_ended_) thread_.join();
  if (failure_) std::rethrow_exception(failure_);
}

}  // namespace halfbyte::jobs
