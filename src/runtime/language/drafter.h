// Speculative decoding: where drafts come from, and how many are worth verifying. A draft is kept only if it is the
// very token that its row chooses, so these decide an answer's speed and nothing else.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "runtime/language/decoder.h"

namespace halfbyte::runtime {

struct Drafts {
  StepKind kind = StepKind::plain;
  std::vector<int32_t> ids{};  ///< zeros if the head is to make them
};

/// Throws unless `drafts` is a number that a step with this cache can verify.
void check_drafts(int64_t drafts, const nn::Cache& cache);

/// False if drafts could take more than a third of `spare_bytes`, which a long prompt may need. A cache that can rewind
/// takes nothing for them.
bool has_room_for_drafts(ResidentModel& resident, int64_t spare_bytes);

/// False where a token's bits may depend on the other rows of its step, where more rows fetch more weights, or where
/// memory is short.
bool drafts_by_default(ResidentModel& resident);

/// Whether a draft head should run for requests with this `GenerateSettings::drafts`.
bool wants_draft_head(ResidentModel& resident, std::optional<int64_t> drafts);

/// What a draft adds to the time of a step, in plain steps. It is measured: on an H100 it is 0.09 for a dense model,
/// and five times that where each token wakes other experts.
class DraftCosts {
 public:
  explicit DraftCosts(Device device);

  double of(StepKind kind) const { return costs_[kind == StepKind::head_drafts ? 1 : 0].estimate; }
  /// True if the next step should be a plain one, to time it.
  bool wants_plain_step() const;
  /// A step of one sequence took so long.
  void observe(const Drafts& drafts, double seconds);

 private:
  struct Cost {
    double guess;
    double estimate = guess;
    double samples = 0;
  };

  std::array<Cost, 2> costs_;  ///< of given drafts, and of the head's
  double plain_seconds_ = 0;
  int64_t steps_since_plain_ = 0;
};

/// Finds the latest place where a text's end has stood before.
class ContextLookup {
 public:
  static constexpr int64_t kLongest = 8;

  struct Match {
    int64_t length = 0;  ///< 2 to `kLongest` tokens, or 0 for none
    int64_t next = 0;    ///< the position of the token that followed there
  };

  /// Each `text` extends the one before.
  Match find(std::span<const int32_t> text);

 private:
  std::unordered_map<uint64_t, int32_t> latest_;  ///< for two tokens, the position after them
  std::vector<int32_t> earlier_;                  ///< for each position, the last one that followed the same two
};

/// One request's drafts.
class Drafter {
 public:
  /// `asked` is as `GenerateSettings::drafts`. Otherwise it takes at most `most`.
  Drafter(std::optional<int64_t> asked, int64_t most) : asked_(asked), most_(most) {}

  Drafts propose(std::span<const int32_t> text, bool has_head, const DraftCosts& costs);
  void learn(const Drafts& drafts, int64_t accepted);

 private:
  /// The share of recent guesses that were right. With few, it returns to the `prior`.
  struct Acceptance {
    double prior;
    double hits = 0;
    double trials = 0;

    double rate() const;
    void fade();
    void add(bool is_hit);
  };

  Acceptance& after_match_of(int64_t length);
  void grade_last_match(std::span<const int32_t> text);

  std::optional<int64_t> asked_;
  int64_t most_;
  Acceptance head_{0.7};
  std::array<Acceptance, 4> lookups_{{{0.25}, {0.4}, {0.6}, {0.8}}};  ///< matches of 2, of 3, of 4 to 7 and of more
  ContextLookup lookup_;
  ContextLookup::Match match_;
  int64_t matched_text_length_ = 0;
};

}  // namespace halfbyte::runtime
