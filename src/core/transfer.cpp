#include "core/transfer.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "core/error.h"
#include "core/scalar.h"

namespace halfbyte {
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

void copy_on_threads(Context& ctx, const std::byte* source, int64_t bytes, std::byte* target,
                     void (*after_piece)(const void*, int64_t) = nullptr) {
  ctx.threads().run(ceil_div(bytes, kTaskBytes), [&](int64_t task, int /*worker*/) {
    const int64_t begin = task * kTaskBytes;
    const int64_t count = std::min(kTaskBytes, bytes - begin);
    std::memcpy(target + begin, source + begin, static_cast<size_t>(count));
    if (after_piece != nullptr) after_piece(source + begin, count);
  });
}

}  // namespace

void upload(Context& ctx, const Tensor& source, const Tensor& target, void (*after_piece)(const void*, int64_t)) {
  if (source.device().is_gpu() || !target.device().is_gpu() || !source.is_contiguous() || !target.is_contiguous()) {
    ctx.copy(source, target);
    return;
  }
  HB_ASSERT(source.dtype() == target.dtype() && source.size() == target.size());
  gpu::select(ctx.device().gpu_index);
  const Tensor bytes = target.reinterpret(DType::u8, {target.bytes()});
  for (int64_t done = 0; done < bytes.size();) {
    const Tensor room = ctx.backend_state<Ring>().take(ctx, bytes.size() - done);
    copy_on_threads(ctx, source.data<std::byte>() + done, room.size(), room.data<std::byte>(), after_piece);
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

void download(Context& ctx, const Tensor& source, const Tensor& target) {
  HB_ASSERT(source.dtype() == target.dtype() && source.size() == target.size() && target.is_contiguous());
  const Tensor bytes = source.reinterpret(DType::u8, {source.bytes()});
  if (!source.device().is_gpu())
    return copy_on_threads(ctx, bytes.data<std::byte>(), bytes.size(), target.data<std::byte>());
  gpu::select(ctx.device().gpu_index);
  for (int64_t done = 0; done < bytes.size();) {
    const Tensor room = ctx.backend_state<Ring>().take(ctx, bytes.size() - done);
    ctx.copy(bytes.slice_rows(done, done + room.size()), room);
    ctx.synchronize();
    copy_on_threads(ctx, room.data<std::byte>(), room.size(), target.data<std::byte>() + done);
    done += room.size();
  }
}

Tensor host_memory_for(Device device, int64_t bytes) {
  if (!device.is_gpu()) return Tensor::empty({bytes}, DType::u8);
  const std::shared_ptr<void> pinned = gpu::allocate_pinned(bytes);
  return Tensor::wrap(pinned.get(), {bytes}, DType::u8, Device::cpu(), pinned);
}

Download::Download(Context& ctx, Tensor source) : source_(std::move(source)) {
  if (source_.device().is_gpu()) written_ = gpu::record(ctx.stream());
}

Tensor Download::fetch() const {
  if (!written_) return source_.clone();
  Tensor host = Tensor::empty(source_.shape(), source_.dtype());
  const gpu::Stream aside = gpu::make_stream(source_.device().gpu_index);
  gpu::wait(aside, written_);
  copy(source_, host, aside);
  gpu::synchronize(aside);
  return host;
}

Pacer::Pacer(Context& ctx) : work_(ctx.stream()) {
  if (ctx.device().is_gpu()) idle_ = gpu::make_stream(ctx.device().gpu_index);
}

void Pacer::end_block() {
  constexpr size_t kBlocksAhead = 3;
  if (!idle_) return;
  ends_.push_back(gpu::record(work_));
  if (ends_.size() <= kBlocksAhead) return;
  gpu::wait(idle_, ends_.front());
  gpu::synchronize(idle_);
  ends_.pop_front();
}

}  // namespace halfbyte
