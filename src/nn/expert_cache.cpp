#include "nn/expert_cache.h"

#include <utility>

#include "core/error.h"
#include "core/transfer.h"
#include "nn/weight_store.h"

namespace halfbyte::nn {

int64_t ExpertSlot::bytes_for(int64_t bytes) {
  constexpr int64_t kTensorsOfMatrix = 4;
  return round_up(bytes, WeightStore::kAlignment) + (kTensorsOfMatrix - 1) * WeightStore::kAlignment;
}

Tensor ExpertSlot::take(Shape shape, DType dtype) {
  Tensor room = Tensor::wrap(start + used_bytes, std::move(shape), dtype, device, nullptr);
  HB_ASSERT(used_bytes + room.bytes() <= bytes);
  used_bytes += round_up(room.bytes(), WeightStore::kAlignment);
  return room;
}

QuantMatrix ExpertSlot::hold(Context& ctx, QuantMatrix matrix) {
  for (Tensor* tensor : matrix.tensors()) {
    const Tensor room = take(tensor->shape(), tensor->dtype());
    upload(ctx, *tensor, room);
    *tensor = room;
  }
  return matrix;
}

ExpertCache::ExpertCache(const Context& ctx, int64_t slots, int64_t slot_bytes)
    : memory_(Tensor::empty({slots, slot_bytes}, DType::u8, ctx.device())) {
  for (int64_t row = 0; row < slots; ++row) by_last_use_.push_back({row});
}

int64_t ExpertCache::slots_for_few_runs(const Context& ctx, int64_t matrices, int64_t slot_bytes) {
  constexpr int64_t kFewSlots = 48;
  const bool holds_all = ctx.device().is_gpu() && ctx.options().max_memory_bytes == 0 &&
                         matrices * slot_bytes <= available_bytes(ctx.device()) / 8;
  return holds_all ? matrices : std::min(kFewSlots, matrices);
}

void ExpertCache::fetch(int64_t first_key, const std::vector<int64_t>& indices, Use use, const Read& read) {
  HB_ASSERT(std::ssize(indices) <= slots());
  const auto renew = [&](auto entry) { by_last_use_.splice(by_last_use_.end(), by_last_use_, entry); };
  ++fetches_;
  std::vector<int64_t> missing;
  for (const int64_t index : indices) {
    const auto found = places_.find(first_key + index);
    if (found == places_.end()) {
      missing.push_back(index);
      continue;
    }
    found->second->last_fetch = fetches_;
    if (use == Use::step) renew(found->second);
  }
  if (missing.empty()) return;

  std::vector<std::list<Entry>::iterator> taken;
  std::vector<ExpertRequest> requests;
  for (auto entry = by_last_use_.begin(); taken.size() < missing.size(); ++entry) {
    if (entry->last_fetch == fetches_) continue;
    places_.erase(std::exchange(entry->key, -1));
    requests.push_back({missing[taken.size()], ExpertSlot::in(memory_, entry->row)});
    taken.push_back(entry);
  }
  // If this throws, the slots hold nothing.
  std::vector<QuantMatrix> matrices = read(requests);
  for (size_t place = 0; place < taken.size(); ++place) {
    Entry& entry = *taken[place];
    if (use == Use::step || !entry.matrix.codes) renew(taken[place]);
    entry.key = first_key + missing[place];
    entry.matrix = std::move(matrices.at(place));
    places_[entry.key] = taken[place];
  }
}

}  // namespace halfbyte::nn
