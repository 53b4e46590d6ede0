#pragma once

#include <cstdint>
#include <limits>
#include <list>
#include <optional>
#include <vector>

#include "runtime/language/continuation.h"
#include "runtime/language/drafter.h"
#include "runtime/language/prefix_cache.h"

namespace halfbyte::runtime {

constexpr int64_t kMostSequences = 4096;

struct SchedulerSettings {
  int64_t sequences = 1;           ///< the most requests that run together
  int64_t cache_bytes = 0;         ///< for keys, values, running states and snapshots; 0 for most of the free memory
  bool may_exceed_budget = false;  ///< a request that runs alone takes what it needs
  /// Later prompts may part from the cache near the end of earlier ones, so more sequences and snapshots are kept.
  bool serves_chats = false;
  bool uses_draft_head = false;  ///< if the model has one
  /// How long prompts may hold up the requests that are decoding. Below infinity, timings decide the chunks.
  double most_stall_seconds = std::numeric_limits<double>::infinity();
  /// Whether the next step is launched before the events of one are returned. If left open, it is on a GPU.
  std::optional<bool> looks_ahead{};
};

struct Counters {
  // Now.
  int64_t waiting = 0;
  int64_t running = 0;
  int64_t cache_bytes = 0;
  int64_t cache_budget_bytes = 0;
  int64_t cached_tokens = 0;
  // So far.
  int64_t steps = 0;
  int64_t prompt_tokens = 0;  ///< computed
  int64_t reused_tokens = 0;
  int64_t generated_tokens = 0;
  int64_t drafted_tokens = 0;
  int64_t accepted_drafts = 0;
  int64_t preemptions = 0;
  int64_t evictions = 0;
  int64_t recorded_graphs = 0;
};

/// The requests that run together, and those that wait their turn. This is the scheduler's work, for one thread.
///
/// Requests start in the order of their arrival, once there is memory for the prompt and the beginning of an answer.
/// If an answer then finds none to grow into, the youngest request gives up its own and waits again at the front, so
/// the oldest always goes on.
class Batch {
 public:
  Batch(ResidentModel& resident, const SchedulerSettings& settings);

  int64_t max_context() const { return max_context_; }
  /// Throws if these settings ask for drafts that cannot be verified. Any thread may call it.
  void check(const GenerateSettings& settings) const;
  Counters counters() const;

  void add(Continuation continuation);
  /// Ends the step that was launched ahead, if there is one, and returns whether there was.
  bool finish_step();
  /// Drops a request, with any event that has not been taken. No step may be under way.
  void cancel(int64_t request);
  /// One chunk of a prompt, or one step of all that are decoding.
  void work();
  std::vector<Event> take_events();
  /// Launches the next step, if the settings allow it and no prompt comes first.
  void look_ahead();

 private:
  struct Mark {
    int64_t position;
    bool is_shared;
  };
  struct Request {
    Continuation continuation;
    Drafter drafter;
    int64_t sequence = -1;
    bool is_in_prompt = true;
    std::vector<Mark> marks{};  ///< where to take snapshots, the next one last
    double seconds_per_token = 0;
    bool was_overtaken = false;

    bool is_decoding() const { return !is_in_prompt && !continuation.has_ended(); }
  };

  template <class Work>
  void attempt(Request& request, const Work& work);
  void fail_step();
  void retire_ended();
  bool any_decoding() const;

  Request* next_prompt();
  Request* admit(Request* feeding);
  int64_t room_for(const Request& request, int64_t answer_tokens) const;
  std::vector<Mark> plan_marks(const Request& request, const PrefixCache::Match& match) const;
  int64_t chunk_limit(const Request& request) const;
  void feed(Request& request);

  bool make_room(Request& request, int64_t rows);
  void make_room_for_all();
  Drafts propose_drafts(Request& request);
  void launch_step();
  void take_tokens(Request& request, int64_t first_row);

  SchedulerSettings settings_;
  bool drafts_by_default_;
  Decoder decoder_;
  PrefixCache prefixes_;
  DraftCosts draft_costs_;
  int64_t max_context_;
  std::list<Request> waiting_;
  std::list<Request> running_;      ///< the oldest first
  std::vector<Event> last_events_;  ///< of requests that have left
  Counters counters_;

  std::vector<Request*> launched_;
  Drafts drafts_;
  Stopwatch step_watch_;
  double stalled_seconds_ = 0;  ///< spent on prompts since the last step
};

}  // namespace halfbyte::runtime
