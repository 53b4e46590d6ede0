#include "nn/expert_cache.h"

#include "core/error.h"
#include "core/transfer.h"
#include "nn/weight_store.h"

namespace halfbyte::nn {

int64_t ExpertCache::slot_bytes_for(int64_t bytes) {
  constexpr int64_t kTensorsOfMatrix = 4;
  return round_up(bytes, WeightStore::kAlignment) + (kTensorsOfMatrix - 1) * WeightStore::kAlignment;
}

ExpertCache::ExpertCache(const Context& ctx, int64_t slots, int64_t slot_bytes)
    : memory_(Tensor::empty({slots, slot_bytes}, DType::u8, ctx.device())) {
  for (int64_t index = 0; index < slots; ++index) by_last_use_.push_back({index});
}

QuantMatrix ExpertCache::fetch(Context& ctx, int64_t key, const std::function<QuantMatrix()>& read) {
  if (!holds(key)) {
    QuantMatrix matrix = read();
    Slot& slot = by_last_use_.front();
    places_.erase(slot.key);
    int64_t offset = 0;
    for (Tensor* tensor : matrix.tensors()) {
      HB_ASSERT(offset + tensor->bytes() <= memory_.cols());
      const Tensor place = Tensor::wrap(memory_.row<std::byte>(slot.index) + offset, tensor->shape(), tensor->dtype(),
                                        ctx.device(), nullptr);
      upload(ctx, *tensor, place);
      *tensor = place;
      offset += round_up(place.bytes(), WeightStore::kAlignment);
    }
    slot.key = key;
    slot.matrix = std::move(matrix);
    places_[key] = by_last_use_.begin();
  }
  by_last_use_.splice(by_last_use_.end(), by_last_use_, places_.at(key));
  return by_last_use_.back().matrix;
}

}  // namespace halfbyte::nn
