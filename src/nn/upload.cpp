#include "nn/upload.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/error.h"
#include "core/scalar.h"

namespace halfbyte::nn {
namespace {

constexpr int64_t kBufferBytes = int64_t{32} << 20;
constexpr int64_t kTaskBytes = int64_t{1} << 20;
constexpr int64_t kAlignment = 256;

/// Page-locked buffers that are filled in turn, each while the device drains the others.
class Ring {
 public:
  /// Room for up to `wanted` bytes. The caller queues its copy before it asks again.
  Tensor take(Context& ctx, int64_t wanted) {
    if (kBufferBytes - used_ < std::min(wanted, kBufferBytes / 2)) turn(ctx);
    Buffer& buffer = buffers_[current_];
    if (!buffer.memory) buffer.memory = gpu::allocate_pinned(kBufferBytes);
    const int64_t bytes = std::min(wanted, kBufferBytes - used_);
    const std::byte* start = static_cast<std::byte*>(buffer.memory.get()) + used_;
    used_ += round_up(bytes, kAlignment);
    return Tensor::wrap(start, {bytes}, DType::u8, Device::cpu(), buffer.memory);
  }

 private:
  struct Buffer {
    std::shared_ptr<void> memory;
    gpu::Event drained;
  };

  void turn(Context& ctx) {
    buffers_[current_].drained = gpu::record(ctx.stream());
    current_ = (current_ + 1) % buffers_.size();
    used_ = 0;
    if (!buffers_[current_].drained) return;
    if (!idle_) idle_ = gpu::make_stream(ctx.device().gpu_index);
    gpu::wait(idle_, buffers_[current_].drained);
    gpu::synchronize(idle_);
  }

  std::array<Buffer, 3> buffers_;
  size_t current_ = 0;
  int64_t used_ = 0;
  gpu::Stream idle_;
};

}  // namespace

void upload(Context& ctx, const Tensor& source, const Tensor& target) {
  if (source.device().is_gpu() || !target.device().is_gpu() || !source.is_contiguous() || !target.is_contiguous()) {
    ctx.copy(source, target);
    return;
  }
  HB_ASSERT(source.dtype() == target.dtype() && source.size() == target.size());
  gpu::select(ctx.device().gpu_index);
  const Tensor bytes = target.reinterpret(DType::u8, {target.bytes()});
  for (int64_t done = 0; done < bytes.size();) {
    const Tensor room = ctx.backend_state<Ring>().take(ctx, bytes.size() - done);
    ctx.threads().run(ceil_div(room.size(), kTaskBytes), [&](int64_t task, int /*worker*/) {
      const int64_t begin = task * kTaskBytes;
      std::memcpy(room.data<std::byte>() + begin, source.data<std::byte>() + done + begin,
                  static_cast<size_t>(std::min(kTaskBytes, room.size() - begin)));
    });
    ctx.copy(room, bytes.slice_rows(done, done + room.size()));
    done += room.size();
  }
}

Tensor upload(Context& ctx, const Tensor& source) {
  if (!source || source.device() == ctx.device()) return source;
  Tensor target = ctx.empty(source.shape(), source.dtype());
  upload(ctx, source, target);
  return target;
}

void upload_all(Context& ctx, const std::vector<Tensor*>& tensors) {
  for (Tensor* tensor : tensors) *tensor = upload(ctx, *tensor);
}

}  // namespace halfbyte::nn
