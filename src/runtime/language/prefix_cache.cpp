#include "runtime/language/prefix_cache.h"

#include <algorithm>

#include "core/error.h"

namespace halfbyte::runtime {
namespace {

/// Fewer tokens are computed about as fast as they are copied.
constexpr int64_t kFewestCopiedTokens = 16;

}  // namespace

int64_t common_prefix(std::span<const int32_t> a, std::span<const int32_t> b) {
  return std::ranges::mismatch(a, b).in1 - a.begin();
}

PrefixCache::PrefixCache(Decoder& decoder, int64_t budget_bytes, bool may_exceed)
    : decoder_(decoder), may_exceed_(may_exceed), cache_budget_bytes_(budget_bytes), places_(decoder.extents().size()) {
  const int64_t sequences = std::ssize(places_);
  std::vector<nn::Extent> extents(places_.size());
  const int64_t state_bytes = decoder.cache().bytes_for(decoder.ctx(), extents) / sequences;
  extents[0].room = nn::kCacheGranule;
  const int64_t least = decoder.cache().bytes_for(decoder.ctx(), extents);
  require(may_exceed || least <= budget_bytes, "the cache needs at least ", format_bytes(least), ", but its budget is ",
          format_bytes(budget_bytes), "; raise that, or run fewer sequences together");
  if (decoder.cache().can_rewind()) return;
  // One near the end of each chat's prompt, and as many for shared beginnings; in a third of what is spare at most.
  most_snapshots_ = std::clamp<int64_t>((budget_bytes - least) / 3 / state_bytes, 0, 2 * sequences);
  cache_budget_bytes_ -= most_snapshots_ * state_bytes;
}

int64_t PrefixCache::bytes() const {
  int64_t total = decoder_.cache().bytes();
  for (const Snapshot& snapshot : snapshots_) {
    for (const Tensor& part : snapshot.state) total += part.bytes();
  }
  return total;
}

int64_t PrefixCache::most_room(int64_t limit) const {
  if (may_exceed_) return limit;
  std::vector<nn::Extent> extents(places_.size());
  int64_t fitting = 1, beyond = ceil_div(limit, nn::kCacheGranule) + 1;
  while (fitting + 1 < beyond) {
    const int64_t granules = (fitting + beyond) / 2;
    extents[0].room = granules * nn::kCacheGranule;
    (decoder_.cache().bytes_for(decoder_.ctx(), extents) <= cache_budget_bytes_ ? fitting : beyond) = granules;
  }
  return std::min(limit, fitting * nn::kCacheGranule);
}

PrefixCache::Match PrefixCache::find(std::span<const int32_t> text) const {
  text = text.first(text.size() - 1);
  Match best, longest;
  for (int64_t sequence = 0; sequence < std::ssize(places_); ++sequence) {
    const Match match{common_prefix(text, decoder_.tokens(sequence)), sequence};
    if (match.length > longest.length) longest = match;
    const bool can_resume = decoder_.cache().can_rewind() || match.length == decoder_.length(sequence);
    if (can_resume && match.length > best.length) best = match;
  }
  for (int64_t index = 0; index < std::ssize(snapshots_); ++index) {
    const std::vector<int32_t>& tokens = snapshots_[index].tokens;
    const int64_t length = std::ssize(tokens);
    if (length > best.length && length <= longest.length && common_prefix(text, tokens) == length)
      best = {length, longest.sequence, index};
  }
  const bool is_next_turn = best.snapshot >= 0 && !snapshots_[best.snapshot].is_shared;
  best.fork = is_next_turn ? 0 : longest.length;
  return best;
}

bool PrefixCache::fits(int64_t sequence, int64_t room, int64_t spared, bool with_idle) const {
  std::vector<nn::Extent> extents(decoder_.extents().begin(), decoder_.extents().end());
  for (int64_t other = 0; other < std::ssize(places_); ++other) {
    if (!with_idle && !places_[other].is_lent && other != spared) extents[other] = {};
  }
  extents[sequence].room = round_up(room, nn::kCacheGranule);
  return decoder_.cache().bytes_for(decoder_.ctx(), extents) <= cache_budget_bytes_;
}

bool PrefixCache::can_have(int64_t sequence, int64_t room) const {
  const int64_t others = std::ranges::count_if(places_, &Place::is_lent) - (places_[sequence].is_lent ? 1 : 0);
  return (may_exceed_ && others == 0) || fits(sequence, room);
}

int64_t PrefixCache::oldest_idle(int64_t spared, bool must_have_room) const {
  const auto age = [&](int64_t sequence) { return decoder_.length(sequence) > 0 ? places_[sequence].last_use : 0; };
  int64_t oldest = -1;
  for (int64_t sequence = 0; sequence < std::ssize(places_); ++sequence) {
    if (places_[sequence].is_lent || sequence == spared) continue;
    if (must_have_room && decoder_.extents()[sequence].room == 0) continue;
    if (oldest < 0 || age(sequence) < age(oldest)) oldest = sequence;
  }
  return oldest;
}

void PrefixCache::give_room(int64_t sequence, int64_t room, int64_t spared) {
  while (!fits(sequence, room, spared, /*with_idle=*/true)) {
    const int64_t evicted = oldest_idle(spared, /*must_have_room=*/true);
    if (evicted < 0) break;
    decoder_.rewind(0, evicted);
    decoder_.set_room(evicted, 0);
    ++evictions_;
  }
  decoder_.set_room(sequence, room, cache_budget_bytes_);
}

bool PrefixCache::can_open(int64_t room) const {
  const int64_t sequence = oldest_idle(-1, /*must_have_room=*/false);
  return sequence >= 0 && can_have(sequence, room);
}

// A text that parts near the end of the earlier prompt is likely that chat's next turn. One that parts sooner may be
// another chat with the same system message, and the first will come back for its own turns.
bool PrefixCache::may_overwrite(const Match& match) const {
  constexpr int64_t kKeptPerLostToken = 32;
  const bool is_next_turn = match.length + kRewrittenTokens >= places_[match.sequence].prompt_tokens;
  return (decoder_.length(match.sequence) - match.length) * (is_next_turn ? 1 : kKeptPerLostToken) <= match.length;
}

int64_t PrefixCache::open(const Match& match, int64_t prompt_tokens, int64_t room) {
  int64_t sequence = oldest_idle(-1, /*must_have_room=*/false);
  const bool is_worth_a_copy = match.length >= kFewestCopiedTokens;
  if (is_worth_a_copy && !places_[match.sequence].is_lent &&
      (may_overwrite(match) || !fits(sequence, room, match.sequence)))
    sequence = match.sequence;
  const bool is_in_place = sequence == match.sequence;
  if (!is_in_place && decoder_.length(sequence) > 0) ++evictions_;
  decoder_.rewind(is_in_place ? match.length : 0, sequence);
  places_[sequence].is_lent = true;
  places_[sequence].prompt_tokens = prompt_tokens;
  try {
    give_room(sequence, room, is_worth_a_copy ? match.sequence : -1);
    if (is_in_place || is_worth_a_copy) resume(match, sequence);
  } catch (...) {
    decoder_.rewind(0, sequence);
    close(sequence);
    throw;
  }
  return sequence;
}

void PrefixCache::resume(const Match& match, int64_t sequence) {
  const bool is_in_place = sequence == match.sequence;
  if (!is_in_place) decoder_.copy_prefix(match.sequence, sequence, match.length);
  places_[match.sequence].last_use = ++clock_;
  if (match.snapshot >= 0) {
    Snapshot& snapshot = snapshots_[match.snapshot];
    if (snapshot.is_shared) snapshot.last_use = clock_;
    copy_state(snapshot.state, decoder_.cache().running_state(sequence));
  } else if (!is_in_place) {
    copy_state(decoder_.cache().running_state(match.sequence), decoder_.cache().running_state(sequence));
  }
}

bool PrefixCache::try_grow(int64_t sequence, int64_t room) {
  if (!can_have(sequence, room)) return false;
  give_room(sequence, room, -1);
  return true;
}

void PrefixCache::close(int64_t sequence) {
  decoder_.set_room(sequence, decoder_.length(sequence));
  places_[sequence] = {false, ++clock_, places_[sequence].prompt_tokens};
}

void PrefixCache::copy_state(const std::vector<Tensor>& source, const std::vector<Tensor>& target) const {
  for (size_t part = 0; part < source.size(); ++part) decoder_.ctx().copy(source[part], target.at(part));
}

void PrefixCache::snapshot(int64_t sequence, bool is_shared) {
  const std::vector<Tensor> state = decoder_.cache().running_state(sequence);
  if (std::ssize(snapshots_) < most_snapshots_) {
    Snapshot fresh;
    for (const Tensor& part : state) fresh.state.push_back(Tensor::empty(part.shape(), part.dtype(), part.device()));
    snapshots_.push_back(std::move(fresh));
  }
  Snapshot& oldest = *std::ranges::min_element(snapshots_, {}, &Snapshot::last_use);
  copy_state(state, oldest.state);
  oldest.tokens = decoder_.tokens(sequence);
  oldest.is_shared = is_shared;
  oldest.last_use = ++clock_;
}

}  // namespace halfbyte::runtime
