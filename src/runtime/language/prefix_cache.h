#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/language/decoder.h"

namespace halfbyte::runtime {

/// A chat template rewrites the opening of an answer once it is history. Qwen's is 7 tokens long.
constexpr int64_t kRewrittenTokens = 16;

/// How many tokens two texts begin with alike.
int64_t common_prefix(std::span<const int32_t> a, std::span<const int32_t> b);

/// Lends a decoder's sequences to requests, within a budget of memory. A sequence that has been given back stays idle,
/// so that a later text can begin from it, until its place or its memory is needed.
///
/// A cache that cannot rewind resumes from a sequence's very end, or from a snapshot of its running state.
class PrefixCache {
 public:
  /// The start of a text that need not be computed.
  struct Match {
    int64_t length = 0;
    int64_t sequence = -1;  ///< which holds it
    int64_t snapshot = -1;
    /// Where the text parts from all that is cached, if a snapshot there is likely to serve others; or else 0.
    int64_t fork = 0;
  };

  /// With `may_exceed`, a sequence that is lent alone gets whatever room it asks for. Throws if nothing would fit.
  PrefixCache(Decoder& decoder, int64_t budget_bytes, bool may_exceed);

  int64_t bytes() const;
  int64_t evictions() const { return evictions_; }
  /// The most positions, up to `limit`, that one sequence can have.
  int64_t most_room(int64_t limit) const;

  /// It leaves out the last token, which must run for its logits.
  Match find(std::span<const int32_t> text) const;
  bool can_open(int64_t room) const;
  /// Lends a sequence with `room` for a prompt. It holds the match, unless that is too short to be worth a copy.
  int64_t open(const Match& match, int64_t prompt_tokens, int64_t room);
  /// False, with nothing changed, if the others that are lent leave too little.
  bool try_grow(int64_t sequence, int64_t room);
  void close(int64_t sequence);

  bool takes_snapshots() const { return most_snapshots_ > 0; }
  /// Keeps the sequence's present state. One that `is_shared` stays for as long as texts resume from it.
  void snapshot(int64_t sequence, bool is_shared);

 private:
  struct Place {
    bool is_lent = false;
    int64_t last_use = 0;
    int64_t prompt_tokens = 0;
  };
  struct Snapshot {
    std::vector<int32_t> tokens{};
    std::vector<Tensor> state{};
    bool is_shared = false;
    int64_t last_use = 0;
  };

  /// Whether `sequence` can have `room` beside those that are lent, the one that is `spared`, and perhaps the idle.
  bool fits(int64_t sequence, int64_t room, int64_t spared = -1, bool with_idle = false) const;
  bool can_have(int64_t sequence, int64_t room) const;
  /// The idle sequence that has been so for longest, or -1. Empty ones come first, unless it `must_have_room`.
  int64_t oldest_idle(int64_t spared, bool must_have_room) const;
  /// Whether what follows the match in its sequence is not worth keeping.
  bool may_overwrite(const Match& match) const;
  void give_room(int64_t sequence, int64_t room, int64_t spared);
  void resume(const Match& match, int64_t sequence);
  void copy_state(const std::vector<Tensor>& source, const std::vector<Tensor>& target) const;

  Decoder& decoder_;
  bool may_exceed_;
  int64_t cache_budget_bytes_;  ///< what the snapshots leave
  int64_t most_snapshots_ = 0;
  std::vector<Place> places_;
  std::vector<Snapshot> snapshots_;
  int64_t clock_ = 0;
  int64_t evictions_ = 0;
};

}  // namespace halfbyte::runtime
