#include "nn/weight_store.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/scalar.h"
#include "core/transfer.h"

namespace halfbyte::nn {
namespace {

/// The CUDA driver hands out memory in pages of this size, which only small allocations share.
constexpr int64_t kGpuPageBytes = int64_t{2} << 20;

int64_t joint_bytes(const std::vector<Tensor*>& tensors) {
  int64_t bytes = 0;
  for (const Tensor* tensor : tensors) bytes += round_up(tensor->bytes(), WeightStore::kAlignment);
  return bytes;
}

using Move = std::function<void(const std::vector<Upload>&)>;

/// Makes `tensors` views of `memory`, one after another, once `move` has brought their bytes there.
void lay_out(const std::vector<Tensor*>& tensors, const Tensor& memory, const Move& move = {}) {
  std::vector<Upload> moves;
  int64_t offset = 0;
  for (const Tensor* tensor : tensors) {
    moves.push_back(
        {*tensor, memory.slice_rows(offset, offset + tensor->bytes()).reinterpret(tensor->dtype(), tensor->shape())});
    offset += round_up(tensor->bytes(), WeightStore::kAlignment);
  }
  if (move) move(moves);
  for (size_t index = 0; index < tensors.size(); ++index) *tensors[index] = moves[index].target;
}

void copy_to_host(const std::vector<Upload>& moves) {
  for (const Upload& one : moves) copy(one.source, one.target);
}

}  // namespace

int64_t allocated_bytes(Device device, int64_t bytes) {
  return round_up(bytes, device.is_gpu() && bytes > kGpuPageBytes / 2 ? kGpuPageBytes : WeightStore::kAlignment);
}

int64_t move_together(Context& ctx, const std::vector<Tensor*>& tensors) {
  const int64_t bytes = joint_bytes(tensors);
  if (bytes == 0) return 0;
  lay_out(tensors, Tensor::empty({bytes}, DType::u8, ctx.device()),
          [&](const std::vector<Upload>& moves) { upload_together(ctx, moves); });
  return bytes;
}

WeightStore::WeightStore(Context& ctx, const std::vector<int64_t>& block_bytes, Loader loader, Source source)
    : ctx_(ctx), loader_(std::move(loader)), source_(source) {
  const bool is_gpu = ctx.device().is_gpu();
  HB_ASSERT(!is_gpu || source == Source::host_copy);
  for (const int64_t bytes : block_bytes) entries_.push_back({allocated_bytes(ctx.device(), bytes)});
  if (is_gpu) copy_stream_ = gpu::make_stream(ctx.device().gpu_index);
}

int64_t WeightStore::slot_bytes(int64_t resident) const {
  int64_t largest = 0;
  for (int64_t index = resident; index < size(); ++index) largest = std::max(largest, entries_[index].bytes);
  return largest;
}

int64_t WeightStore::bytes_needed(int64_t resident) const {
  // The loader's own result lives beside the slots until it has been copied.
  int64_t bytes = (source_ == Source::loader ? 3 : 2) * slot_bytes(resident);
  for (int64_t index = 0; index < resident; ++index) bytes += entries_[index].bytes;
  return bytes;
}

int64_t WeightStore::streamed_bytes(int64_t resident) const {
  int64_t bytes = 0;
  for (int64_t index = resident; index < size(); ++index) bytes += entries_[index].bytes;
  return bytes;
}

int64_t WeightStore::bytes_held() const {
  int64_t bytes = slots_[0].memory.bytes() + slots_[1].memory.bytes();
  for (const Entry& entry : entries_) bytes += entry.state == State::resident ? entry.bytes : 0;
  return bytes;
}

bool WeightStore::is_streamed(int64_t index) const {
  return index >= 0 && index < size() && entries_[index].state == State::streamed;
}

void WeightStore::place(int64_t resident, const std::function<void(int64_t)>& after_block) {
  HB_ASSERT(0 <= resident && resident <= size());
  const auto is_in_place = [&](int64_t index) {
    return entries_[index].state == (index < resident ? State::resident : State::streamed);
  };
  int64_t done = 0;
  for (int64_t index = 0; index < size(); ++index) done += is_in_place(index) ? 1 : 0;
  if (done < size()) release_slots();
  if (copy_stream_) lock_host_memory(resident);
  for (int64_t turn = 0; turn < size(); ++turn) {
    const int64_t index = (resident + turn) % size();  // those that leave the device come first
    if (is_in_place(index)) continue;
    index < resident ? make_resident(index) : make_streamed(index);
    if (after_block) after_block(++done);
  }
  for (Slot& slot : slots_) {
    if (resident < size() && !slot.memory)
      slot.memory = Tensor::empty({slot_bytes(resident)}, DType::u8, ctx_.device());
  }
}

// The system clears each new page first, which takes longer than filling it.
void WeightStore::lock_host_memory(int64_t resident) {
  ctx_.threads().run(size() - resident, [&](int64_t offset, int /*worker*/) {
    Entry& entry = entries_[resident + offset];
    if (!entry.host_copy) entry.host_copy = host_memory_for(ctx_.device(), entry.bytes);
  });
}

void WeightStore::unload() {
  release_slots();
  for (Entry& entry : entries_) entry = {entry.bytes};
}

void WeightStore::release_slots() {
  ctx_.synchronize();
  if (copy_stream_) gpu::synchronize(copy_stream_);
  for (Entry& entry : entries_) {
    if (entry.state != State::streamed) continue;
    if (entry.host_copy) {
      lay_out(entry.weights->tensors(), entry.host_copy);
    } else {
      entry.weights.reset();
    }
  }
  slots_ = {};
}

void WeightStore::make_resident(int64_t index) {
  Entry& entry = entries_[index];
  if (!entry.weights) entry.weights = loader_(index);
  // On the CPU, tensors that are views of a mapped file stay so.
  if (ctx_.device().is_gpu()) move_together(ctx_, entry.weights->tensors());
  entry.host_copy = {};
  entry.state = State::resident;
}

void WeightStore::make_streamed(int64_t index) {
  Entry& entry = entries_[index];
  if (source_ == Source::host_copy) {
    if (!entry.weights) entry.weights = loader_(index);
    const std::vector<Tensor*> tensors = entry.weights->tensors();
    if (!entry.host_copy) entry.host_copy = host_memory_for(ctx_.device(), entry.bytes);
    entry.host_copy = entry.host_copy.slice_rows(0, joint_bytes(tensors));
    lay_out(tensors, entry.host_copy, copy_to_host);
  } else {
    entry.weights.reset();
  }
  entry.state = State::streamed;
}

WeightStore::Slot& WeightStore::fetch(int64_t index, int64_t spared) {
  for (Slot& slot : slots_) {
    if (slot.block == index) return slot;
  }
  Slot& slot = slots_[spared >= 0 && slots_[0].block == spared ? 1 : 0];
  Entry& entry = entries_[index];
  slot.block = -1;
  // Only an interrupted `place` leaves the slots without memory.
  if (!slot.memory) slot.memory = Tensor::empty({slot_bytes(0)}, DType::u8, ctx_.device());
  if (source_ == Source::loader) {
    entry.weights = loader_(index);
    lay_out(entry.weights->tensors(), slot.memory, copy_to_host);
  } else {
    // All work that reads the slot's last block has been queued by now, and none that reads the borrowed one.
    if (copy_stream_) gpu::wait(copy_stream_, gpu::record(ctx_.stream()));
    copy(entry.host_copy, slot.memory.slice_rows(0, entry.host_copy.bytes()), copy_stream_);
    if (copy_stream_) slot.filled = gpu::record(copy_stream_);
    lay_out(entry.weights->tensors(), slot.memory);
  }
  slot.block = index;
  return slot;
}

Weights& WeightStore::borrow(int64_t index, int64_t next) {
  HB_ASSERT(0 <= index && index < size());
  if (entries_[index].state == State::unread) make_resident(index);
  if (is_streamed(index)) {
    const Slot& slot = fetch(index, next);
    if (copy_stream_) gpu::wait(ctx_.stream(), slot.filled);
  }
  if (is_streamed(next)) fetch(next, index);
  return *entries_[index].weights;
}

}  // namespace halfbyte::nn
