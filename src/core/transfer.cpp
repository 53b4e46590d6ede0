#include "core/transfer.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <numeric>
#include <utility>

#include "core/error.h"
#include "core/scalar.h"

namespace halfbyte {
namespace {

// Measured on an H100 with 16 cores. A thread's buffers stay in its cache; smaller pieces queue for the driver's lock.
constexpr int64_t kPieceBytes = int64_t{1} << 20;
constexpr int64_t kSmallestPieceBytes = kPieceBytes / 4;
constexpr int kMostLanes = 16;
constexpr int64_t kAlignment = 256;

/// One thread's way over the bus: two page-locked buffers, of which it fills one while the device drains the other.
class Lane {
 public:
  static constexpr int64_t kBytes = 2 * kPieceBytes;

  explicit Lane(Tensor memory) : memory_(std::move(memory)) {}

  /// The caller queues its copy before it asks again.
  Tensor take(Context& ctx, int64_t bytes) {
    if (used_ + bytes > kPieceBytes) {
      mark(ctx);
      current_ = 1 - current_;
      used_ = 0;
      if (drained_.at(current_)) gpu::await(drained_.at(current_));
    }
    const int64_t begin = current_ * kPieceBytes + std::exchange(used_, used_ + round_up(bytes, kAlignment));
    return memory_.slice_rows(begin, begin + bytes);
  }

  void await_copies(Context& ctx) { gpu::await(mark(ctx)); }

 private:
  const gpu::Event& mark(Context& ctx) {
    gpu::Event& event = drained_.at(current_);
    if (!event) return event = gpu::record(ctx.stream());
    gpu::record_again(event, ctx.stream());
    return event;
  }

  Tensor memory_;
  std::array<gpu::Event, 2> drained_;
  int64_t current_ = 0;
  int64_t used_ = 0;
};

struct Piece {
  size_t transfer;
  int64_t offset;
  int64_t bytes;

  Tensor of(const Tensor& whole) const {
    return whole.reinterpret(DType::u8, {whole.bytes()}).slice_rows(offset, offset + bytes);
  }
};

/// Cuts transfers of these sizes into pieces, and calls `move(lane, piece)` for each on the context's threads.
template <class Move>
void for_each_piece(Context& ctx, const std::vector<int64_t>& sizes, const Move& move) {
  const int64_t total = std::reduce(sizes.begin(), sizes.end());
  if (total == 0) return;
  gpu::select(ctx.device().gpu_index);
  auto& lanes = ctx.backend_state<std::vector<Lane>>();
  if (lanes.empty()) {
    const Tensor memory = host_memory_for(ctx.device(), std::min(ctx.threads().size(), kMostLanes) * Lane::kBytes);
    for (int64_t begin = 0; begin < memory.size(); begin += Lane::kBytes)
      lanes.emplace_back(memory.slice_rows(begin, begin + Lane::kBytes));
  }
  const int64_t most = std::min(round_up(ceil_div(total, std::ssize(lanes)), kSmallestPieceBytes), kPieceBytes);
  std::vector<Piece> pieces;
  for (size_t index = 0; index < sizes.size(); ++index) {
    for (int64_t offset = 0; offset < sizes[index]; offset += most)
      pieces.push_back({index, offset, std::min(most, sizes[index] - offset)});
  }
  std::atomic<size_t> claimed = 0;
  ctx.threads().run(std::min(ceil_div(total, most), std::ssize(lanes)), [&](int64_t lane, int /*worker*/) {
    gpu::select(ctx.device().gpu_index);
    for (size_t index = claimed++; index < pieces.size(); index = claimed++) move(lanes[lane], pieces[index]);
  });
}

}  // namespace

void upload_together(Context& ctx, const std::vector<Upload>& uploads) {
  std::vector<int64_t> sizes;
  for (const auto& [source, target, read] : uploads) {
    HB_ASSERT(source.dtype() == target.dtype() && source.size() == target.size());
    const bool is_readable = !source.device().is_gpu() && source.is_contiguous() && target.is_contiguous();
    const bool is_staged = is_readable && target.device().is_gpu();
    sizes.push_back(is_staged ? source.bytes() : 0);
    if (is_staged) continue;
    if (is_readable && read) {
      read(0, source.bytes(), target.data<std::byte>());
    } else {
      ctx.copy(source, target);
    }
  }
  for_each_piece(ctx, sizes, [&](Lane& lane, const Piece& piece) {
    const auto& [source, target, read] = uploads[piece.transfer];
    const Tensor room = lane.take(ctx, piece.bytes);
    if (read) {
      read(piece.offset, piece.bytes, room.data<std::byte>());
    } else {
      copy(piece.of(source), room);
    }
    ctx.copy(room, piece.of(target));
  });
}

Tensor upload(Context& ctx, const Tensor& source) {
  Tensor moved = source;
  upload_all(ctx, {&moved});
  return moved;
}

void upload_all(Context& ctx, std::vector<Tensor*> tensors) {
  std::erase_if(tensors, [&](const Tensor* tensor) { return !*tensor || tensor->device() == ctx.device(); });
  std::vector<Upload> uploads;
  uploads.reserve(tensors.size());
  for (const Tensor* tensor : tensors) uploads.push_back({*tensor, ctx.empty(tensor->shape(), tensor->dtype())});
  upload_together(ctx, uploads);
  for (size_t index = 0; index < tensors.size(); ++index) *tensors[index] = uploads[index].target;
}

void download(Context& ctx, const Tensor& source, const Tensor& target) {
  HB_ASSERT(source.dtype() == target.dtype() && source.size() == target.size() && target.is_contiguous());
  if (!source.device().is_gpu()) {
    return ctx.threads().run(ceil_div(source.bytes(), kPieceBytes), [&](int64_t index, int /*worker*/) {
      const Piece piece{0, index * kPieceBytes, std::min(kPieceBytes, source.bytes() - index * kPieceBytes)};
      copy(piece.of(source), piece.of(target));
    });
  }
  ctx.synchronize();  // so that one thread waits for the kernels, and not all
  for_each_piece(ctx, {source.bytes()}, [&](Lane& lane, const Piece& piece) {
    const Tensor room = lane.take(ctx, piece.bytes);
    ctx.copy(piece.of(source), room);
    lane.await_copies(ctx);
    copy(room, piece.of(target));
  });
}

Tensor host_memory_for(Device device, int64_t bytes) {
  if (!device.is_gpu()) return Tensor::empty({bytes}, DType::u8);
  gpu::select(device.gpu_index);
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

Pacer::Pacer(Context& ctx) : work_(ctx.stream()), is_gpu_(ctx.device().is_gpu()) {}

void Pacer::end_block() {
  constexpr size_t kBlocksAhead = 3;
  if (!is_gpu_) return;
  ends_.push_back(gpu::record(work_));
  if (ends_.size() <= kBlocksAhead) return;
  gpu::await(ends_.front());
  ends_.pop_front();
}

}  // namespace halfbyte
