#include "nn/pacer.h"

namespace halfbyte::nn {
namespace {

constexpr size_t kBlocksAhead = 3;

}  // namespace

Pacer::Pacer(Context& ctx) : work_(ctx.stream()) {
  if (ctx.device().is_gpu()) idle_ = gpu::make_stream(ctx.device().gpu_index);
}

void Pacer::end_block() {
  if (!idle_) return;
  ends_.push_back(gpu::record(work_));
  if (ends_.size() <= kBlocksAhead) return;
  gpu::wait(idle_, ends_.front());
  gpu::synchronize(idle_);
  ends_.pop_front();
}

}  // namespace halfbyte::nn
