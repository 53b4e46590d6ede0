#include "core/arena.h"

#include <algorithm>
#include <iterator>

#include "core/device.h"
#include "core/scalar.h"

namespace halfbyte {
namespace {

constexpr int64_t kAlignment = 256;
constexpr int64_t kSmallestChunkBytes = int64_t{4} << 20;

}  // namespace

std::shared_ptr<void> Arena::take(int64_t bytes) {
  bytes = std::max<int64_t>(bytes, 1);
  if (lender_) return lender_(bytes);
  const std::shared_ptr<void> apart = kAllocatesExactly ? allocate(device_, bytes) : nullptr;
  bytes = round_up(bytes, kAlignment);
  Run run;
  {
    const std::lock_guard lock(mutex_);
    run = find_or_grow(bytes);
    const int64_t left = run.chunk->free_runs.extract(run.offset).mapped() - bytes;
    if (left > 0) run.chunk->free_runs[run.offset + bytes] = left;
    used_bytes_ += bytes;
    peak_used_bytes_ = std::max(peak_used_bytes_, used_bytes_);
  }
  return {apart ? apart.get() : static_cast<std::byte*>(run.chunk->memory.get()) + run.offset,
          [arena = shared_from_this(), run, bytes, apart](void* /*piece*/) { arena->give_back(run, bytes); }};
}

void Arena::reserve(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  find_or_grow(round_up(bytes, kAlignment));
}

void Arena::trim() {
  const std::lock_guard lock(mutex_);
  std::erase_if(chunks_, [this](const std::unique_ptr<Chunk>& chunk) {
    const bool unused = chunk->free_runs.size() == 1 && chunk->free_runs.begin()->second == chunk->bytes;
    if (unused) reserved_bytes_ -= chunk->bytes;
    return unused;
  });
}

Arena::Run Arena::find_or_grow(int64_t bytes) {
  Run best;
  int64_t best_length = INT64_MAX;
  for (const auto& chunk : chunks_) {
    for (const auto& [offset, length] : chunk->free_runs) {
      if (length < bytes || length >= best_length) continue;
      best = {chunk.get(), offset};
      best_length = length;
    }
  }
  if (best.chunk != nullptr) return best;
  const int64_t chunk_bytes = std::max(bytes, kSmallestChunkBytes);
  chunks_.push_back(std::make_unique<Chunk>(Chunk{allocate(device_, chunk_bytes), chunk_bytes, {{0, chunk_bytes}}}));
  reserved_bytes_ += chunk_bytes;
  return {chunks_.back().get(), 0};
}

void Arena::give_back(Run run, int64_t bytes) {
  const std::lock_guard lock(mutex_);
  used_bytes_ -= bytes;
  auto& runs = run.chunk->free_runs;
  if (const auto after = runs.extract(run.offset + bytes)) bytes += after.mapped();
  const auto inserted = runs.emplace(run.offset, bytes).first;
  if (inserted == runs.begin()) return;
  if (const auto before = std::prev(inserted); before->first + before->second == run.offset) {
    before->second += bytes;
    runs.erase(inserted);
  }
}

}  // namespace halfbyte
