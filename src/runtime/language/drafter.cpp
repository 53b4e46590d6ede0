#include "runtime/language/drafter.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "core/error.h"

namespace halfbyte::runtime {
namespace {

/// Each number of drafts is a graph to record, so a smaller gain is not worth having.
constexpr double kLeastGain = 1.1;
constexpr std::array<int64_t, 3> kHeadCounts{1, 2, 3};
constexpr std::array<int64_t, 3> kLookupCounts{1, 3, 7};

struct Offer {
  StepKind kind = StepKind::plain;
  int64_t count = 0;
  double gain = kLeastGain;  ///< in tokens for the time of a plain step
};

/// Raises `best` to the best of `counts`. `rate(i)` is the chance of draft i, once those before it are accepted.
void bid(Offer& best, StepKind kind, std::span<const int64_t> counts, int64_t most, double cost,
         const std::function<double(int64_t)>& rate) {
  double tokens = 1, chance = 1;
  for (int64_t count = 1; count <= std::min(most, counts.back()); ++count) {
    tokens += chance *= rate(count - 1);
    const double gain = tokens / (1 + cost * static_cast<double>(count));
    if (gain > best.gain && std::ranges::binary_search(counts, count)) best = {kind, count, gain};
  }
}

}  // namespace

void check_drafts(int64_t drafts, const nn::Cache& cache) {
  require(drafts >= 0 && drafts <= kMostDrafts, "the number of drafts must be 0 to ", kMostDrafts, ", not ", drafts);
  require(drafts == 0 || cache.takes_tentative_rows(),
          "this model's cache cannot take back a token, so it cannot verify drafts; leave out --drafts");
}

bool has_room_for_drafts(ResidentModel& resident, int64_t spare_bytes) {
  const models::LanguageModel& model = resident.model();
  const std::unique_ptr<nn::Cache> cache = model.make_cache(1);
  if (cache->can_rewind() || !cache->takes_tentative_rows()) return true;
  // Each row of a step keeps a state. A head with its copy of `lm_head` is about a byte for each weight of that.
  const int64_t state_bytes = cache->bytes_for(resident.ctx(), std::array{nn::Extent{}});
  const int64_t bytes = (kHeadCounts.back() + 1) * state_bytes + model.vocabulary() * model.hidden_size();
  return 3 * bytes <= spare_bytes;
}

bool drafts_by_default(ResidentModel& resident) {
  const Options& options = resident.ctx().options();
  const bool is_tuned =
      gpu::platform() == gpu::Platform::cuda && options.dtype == DType::bf16 && options.kernels != KernelSet::generic;
  return resident.model().can_record_steps() && options.precision != Precision::w4a4 &&
         (!options.device.is_gpu() || is_tuned) && has_room_for_drafts(resident, resident.spare_bytes());
}

bool wants_draft_head(ResidentModel& resident, std::optional<int64_t> drafts) {
  return drafts ? *drafts > 0 : drafts_by_default(resident);
}

DraftCosts::DraftCosts(Device device) : costs_{{{device.is_gpu() ? 0.08 : 0.3}, {device.is_gpu() ? 0.14 : 0.4}}} {}

bool DraftCosts::wants_plain_step() const { return plain_seconds_ == 0 || steps_since_plain_ >= 64; }

void DraftCosts::observe(const Drafts& drafts, double seconds) {
  constexpr double kMostSamples = 5;
  if (drafts.ids.empty()) {
    // Whatever disturbs a step makes it slower.
    const bool is_better = plain_seconds_ == 0 || seconds < plain_seconds_;
    plain_seconds_ =
        is_better ? seconds : plain_seconds_ + std::min(seconds - plain_seconds_, plain_seconds_) / kMostSamples;
    steps_since_plain_ = 0;
    // So that one slow step does not end drafting for good.
    for (Cost& cost : costs_) cost.estimate += (cost.guess - cost.estimate) * 0.002;
  } else if (plain_seconds_ > 0) {
    Cost& cost = costs_[drafts.kind == StepKind::head_drafts ? 1 : 0];
    const double each = (seconds / plain_seconds_ - 1) / static_cast<double>(drafts.ids.size());
    cost.samples = std::min(cost.samples + 1, kMostSamples);
    cost.estimate += (std::clamp(each, 0.0, 1.0) - cost.estimate) / cost.samples;
    ++steps_since_plain_;
  }
}

ContextLookup::Match ContextLookup::find(std::span<const int32_t> text) {
  constexpr int kMostPlaces = 32;
  const int64_t end = std::ssize(text);
  for (auto next = static_cast<int32_t>(earlier_.size()); next <= end; ++next) {
    const auto pair = [&] {
      return static_cast<uint64_t>(text[next - 2]) << 32 | static_cast<uint64_t>(text[next - 1]);
    };
    earlier_.push_back(next < 2 ? 0 : std::exchange(latest_[pair()], next));
  }
  Match best;
  int64_t next = earlier_[end];
  for (int place = 0; place < kMostPlaces && next > 0 && best.length < kLongest; ++place, next = earlier_[next]) {
    int64_t length = 2;
    while (length < std::min(kLongest, next) && text[next - length - 1] == text[end - length - 1]) ++length;
    if (length > best.length) best = {length, next};
  }
  return best;
}

double Drafter::Acceptance::rate() const {
  constexpr double kPriorTrials = 4;
  return (hits + prior * kPriorTrials) / (trials + kPriorTrials);
}

void Drafter::Acceptance::fade() {
  constexpr double kMemory = 0.985;
  hits *= kMemory;
  trials *= kMemory;
}

void Drafter::Acceptance::add(bool is_hit) {
  fade();
  hits += is_hit ? 1 : 0;
  ++trials;
}

Drafter::Acceptance& Drafter::after_match_of(int64_t length) {
  return lookups_[length < 4 ? length - 2 : length < ContextLookup::kLongest ? 2 : 3];
}

// The text itself tells whether a lookup was right, so that is learnt without verifying it.
void Drafter::grade_last_match(std::span<const int32_t> text) {
  for (int64_t i = 0; match_.length > 0 && i <= kMostDrafts && matched_text_length_ + i < std::ssize(text); ++i) {
    const bool is_hit = text[matched_text_length_ + i] == text[match_.next + i];
    after_match_of(match_.length + i).add(is_hit);
    if (!is_hit) return;
  }
}

Drafts Drafter::propose(std::span<const int32_t> text, bool has_head, const DraftCosts& costs) {
  if (asked_ == 0) return {};
  if (asked_ && has_head) return {StepKind::head_drafts, std::vector<int32_t>(*asked_)};
  grade_last_match(text);
  match_ = lookup_.find(text);
  matched_text_length_ = std::ssize(text);

  Offer best;
  if (asked_) {
    if (match_.length > 0) best = {StepKind::given_drafts, *asked_};
  } else if (!costs.wants_plain_step()) {
    if (has_head) {
      bid(best, StepKind::head_drafts, kHeadCounts, most_, costs.of(StepKind::head_drafts),
          [&](int64_t /*draft*/) { return head_.rate(); });
    }
    if (match_.length > 0) {
      bid(best, StepKind::given_drafts, kLookupCounts, most_, costs.of(StepKind::given_drafts),
          [&](int64_t draft) { return after_match_of(match_.length + draft).rate(); });
    }
  }
  Drafts drafts{best.kind, std::vector<int32_t>(best.count)};
  // A match that reaches the text's end goes on as a loop would.
  const int64_t period = std::ssize(text) - match_.next;
  for (int64_t i = 0; best.kind == StepKind::given_drafts && i < best.count; ++i)
    drafts.ids[i] = text[match_.next + i % period];
  return drafts;
}

void Drafter::learn(const Drafts& drafts, int64_t accepted) {
  if (drafts.kind != StepKind::head_drafts) return head_.fade();  // until it is tried again
  for (int64_t i = 0; i <= accepted && i < std::ssize(drafts.ids); ++i) head_.add(i < accepted);
}

}  // namespace halfbyte::runtime
