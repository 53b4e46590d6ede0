#include "runtime/language/batch.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/arena.h"
#include "core/error.h"
#include "core/out_of_memory.h"

namespace halfbyte::runtime {
namespace {

/// Room that an answer has from the start.
constexpr int64_t kUsualAnswerTokens = 512;
/// A snapshot ends a chunk, so it has to spare others at least so many tokens.
constexpr int64_t kFewestSharedTokens = 32;
constexpr int64_t kMostComparedPrompts = 16;
/// Each tentative row of a cache that cannot rewind takes the memory of a running state.
constexpr int64_t kMostDraftsWithState = 3;

/// A GPU also needs room for a chunk's scratch, and for one layer of the cache twice while that grows.
int64_t usual_budget(Device device) {
  if (!device.is_gpu()) return std::max(reclaimable_host_bytes(), available_bytes(device) / 4) / 2;
  constexpr int64_t kScratchBytes = 3'000'000'000;
  const int64_t free = available_bytes(device);
  return (free - std::min(free / 3, kScratchBytes)) / 5 * 4;
}

SchedulerSettings completed(ResidentModel& resident, SchedulerSettings settings) {
  require(settings.sequences >= 1, "a batch needs at least 1 sequence, not ", settings.sequences);
  require(settings.sequences <= kMostSequences, "a batch has at most ", kMostSequences, " sequences, not ",
          settings.sequences);
  require(settings.cache_bytes >= 0, "the cache's budget must be 0 or more bytes, not ", settings.cache_bytes);
  const Device device = resident.ctx().device();
  settings.uses_draft_head = settings.uses_draft_head && resident.draft_head() != nullptr;
  if (settings.cache_bytes == 0) settings.cache_bytes = usual_budget(device);
  settings.looks_ahead = settings.looks_ahead.value_or(device.is_gpu() && resident.model().can_record_steps());
  return settings;
}

/// Where a sequence costs nothing but its tokens, a server keeps as many again for their prefixes.
DecoderSizes sizes_for(const ResidentModel& resident, const SchedulerSettings& settings) {
  const bool keeps_more =
      settings.serves_chats && settings.sequences > 1 && resident.model().make_cache(1)->can_rewind();
  return {settings.sequences, keeps_more ? settings.sequences : 0};
}

}  // namespace

Batch::Batch(ResidentModel& resident, const SchedulerSettings& settings)
    : settings_(completed(resident, settings)),
      drafts_by_default_(drafts_by_default(resident)),
      decoder_(resident, {}, sizes_for(resident, settings_),
               settings_.uses_draft_head ? resident.draft_head() : nullptr),
      prefixes_(decoder_, settings_.cache_bytes, settings_.may_exceed_budget),
      draft_costs_(resident.ctx().device()),
      max_context_(prefixes_.most_room(resident.model().max_positions())) {}

void Batch::check(const GenerateSettings& settings) const {
  check_drafts(settings.drafts.value_or(0), decoder_.cache());
}

Counters Batch::counters() const {
  Counters now = counters_;
  now.waiting = std::ssize(waiting_);
  now.running = std::ssize(running_);
  now.cache_bytes = prefixes_.bytes();
  now.cache_budget_bytes = settings_.cache_bytes;
  for (const nn::Extent& extent : decoder_.extents()) now.cached_tokens += extent.length;
  now.evictions = prefixes_.evictions();
  now.recorded_graphs = decoder_.recorded_graphs();
  return now;
}

void Batch::add(Continuation continuation) {
  if (continuation.has_ended()) return last_events_.push_back(continuation.take_event());
  std::optional<int64_t> drafts = continuation.settings().drafts;
  if (!drafts && !(drafts_by_default_ && decoder_.cache().takes_tentative_rows())) drafts = 0;
  waiting_.push_back(
      {std::move(continuation), {drafts, decoder_.cache().can_rewind() ? kMostDrafts : kMostDraftsWithState}});
}

void Batch::cancel(int64_t request) {
  const auto is_meant = [&](Request& each) { return each.continuation.event().request == request; };
  if (const auto found = std::ranges::find_if(running_, is_meant); found != running_.end()) {
    prefixes_.close(found->sequence);
    running_.erase(found);
  }
  waiting_.remove_if(is_meant);
  std::erase_if(last_events_, [&](const Event& event) { return event.request == request; });
}

/// A failure ends this request alone. What its sequence holds is then in doubt.
template <class Work>
void Batch::attempt(Request& request, const Work& work) {
  try {
    work();
  } catch (const std::exception& error) {
    request.continuation.end("error", std::current_exception());
    if (request.sequence >= 0) decoder_.rewind(0, request.sequence);
    if (dynamic_cast<const OutOfMemory*>(&error) != nullptr) decoder_.ctx().arena().trim();
  }
}

/// Hands the exception that is being handled to every request of the step.
void Batch::fail_step() {
  for (Request* request : std::exchange(launched_, {})) attempt(*request, [] { throw; });
}

void Batch::retire_ended() {
  running_.remove_if([&](Request& request) {
    if (!request.continuation.has_ended()) return false;
    if (request.sequence >= 0) prefixes_.close(request.sequence);
    last_events_.push_back(request.continuation.take_event());
    return true;
  });
}

std::vector<Event> Batch::take_events() {
  std::vector<Event> events = std::exchange(last_events_, {});
  for (Request& request : running_) {
    if (request.continuation.has_event()) events.push_back(request.continuation.take_event());
  }
  return events;
}

bool Batch::any_decoding() const { return std::ranges::any_of(running_, &Request::is_decoding); }

void Batch::work() {
  if (Request* request = next_prompt()) {
    attempt(*request, [&] { feed(*request); });
  } else {
    launch_step();
    finish_step();
  }
  retire_ended();
}

void Batch::look_ahead() {
  if (!*settings_.looks_ahead) return;
  if (next_prompt() == nullptr) launch_step();
  retire_ended();
}

/// The request whose prompt runs next, if it is a prompt's turn.
Batch::Request* Batch::next_prompt() {
  if (!any_decoding()) stalled_seconds_ = 0;
  if (stalled_seconds_ >= settings_.most_stall_seconds / 2) return nullptr;
  Request* feeding = nullptr;
  for (Request& request : running_) {
    if (!request.is_in_prompt || request.continuation.has_ended()) continue;
    if (feeding != nullptr) return &request;
    feeding = &request;
  }
  Request* admitted = admit(feeding);
  return admitted != nullptr && !admitted->continuation.has_ended() ? admitted : feeding;
}

int64_t Batch::room_for(const Request& request, int64_t answer_tokens) const {
  const Continuation& continuation = request.continuation;
  return std::min(max_context_,
                  continuation.length() + std::min(answer_tokens, continuation.tokens_left() + kMostDrafts));
}

// Prompts run one after another, so that each can begin from those before. But where waiting matters, a short one may
// go between two chunks of the one that is `feeding`.
Batch::Request* Batch::admit(Request* feeding) {
  if (waiting_.empty() || std::ssize(running_) >= settings_.sequences) return nullptr;
  if (feeding != nullptr && (feeding->was_overtaken || std::isinf(settings_.most_stall_seconds))) return nullptr;
  Request& request = waiting_.front();
  Continuation& continuation = request.continuation;
  const int64_t room = room_for(request, kUsualAnswerTokens);
  if (!prefixes_.can_open(room)) return nullptr;
  const PrefixCache::Match match =
      continuation.scores_prompt() ? PrefixCache::Match{} : prefixes_.find(continuation.text());
  if (feeding != nullptr) {
    const int64_t left = feeding->continuation.length() - decoder_.length(feeding->sequence);
    if (left <= decoder_.chunk_rows() || continuation.length() - match.length > decoder_.chunk_rows() / 4)
      return nullptr;
    feeding->was_overtaken = true;
  }
  running_.splice(running_.end(), waiting_, waiting_.begin());
  const Stopwatch watch;
  attempt(request, [&] {
    request.sequence = prefixes_.open(match, continuation.length(), room);
    request.marks = plan_marks(request, match);
    continuation.begin_prompt(decoder_.length(request.sequence));
    counters_.reused_tokens += decoder_.length(request.sequence);
  });
  stalled_seconds_ += watch.seconds();
  return &request;
}

std::vector<Batch::Mark> Batch::plan_marks(const Request& request, const PrefixCache::Match& match) const {
  std::vector<Mark> marks;
  if (!prefixes_.takes_snapshots()) return marks;
  const std::span<const int32_t> text = request.continuation.text();
  const int64_t reused = decoder_.length(request.sequence), near_end = std::ssize(text) - kRewrittenTokens;
  int64_t fork = match.fork;
  auto next = waiting_.begin();
  for (int64_t i = 0; i < kMostComparedPrompts && next != waiting_.end(); ++i, ++next)
    fork = std::max(fork, common_prefix(text.first(text.size() - 1),
                                        next->continuation.text().first(next->continuation.length() - 1)));
  const bool is_shared = fork >= reused + kFewestSharedTokens;
  if (settings_.serves_chats && near_end > reused && !request.continuation.has_answer()) {
    marks.push_back({near_end, is_shared && fork >= near_end});
    if (fork >= near_end) return marks;
  }
  if (is_shared) marks.push_back({fork, true});
  return marks;
}

int64_t Batch::chunk_limit(const Request& request) const {
  constexpr int64_t kFewestRows = 16, kTileRows = 128;
  const int64_t most = decoder_.chunk_rows();
  if (!any_decoding() || std::isinf(settings_.most_stall_seconds)) return most;
  if (request.seconds_per_token == 0) return most / 8;
  const double allowed = (settings_.most_stall_seconds - stalled_seconds_) / request.seconds_per_token;
  const auto rows = static_cast<int64_t>(std::clamp<double>(allowed, kFewestRows, static_cast<double>(most)));
  return rows < kTileRows ? rows : rows / kTileRows * kTileRows;
}

void Batch::feed(Request& request) {
  const Stopwatch watch;
  Continuation& continuation = request.continuation;
  const std::span<const int32_t> text = continuation.text();
  const int64_t begin = decoder_.length(request.sequence);
  const int64_t stop = request.marks.empty() ? continuation.length() : request.marks.back().position;
  const int64_t rows = next_chunk(stop - begin, chunk_limit(request)), end = begin + rows;
  const bool is_last = end == continuation.length();
  const int64_t wanted = continuation.scores_prompt() ? rows : is_last ? 1 : 0;
  const Tensor output = decoder_.feed(text.subspan(begin, rows), wanted, request.sequence, is_last ? 0 : text[end]);
  if (continuation.scores_prompt()) continuation.score_prompt(decoder_, output, begin + 1);
  if (end == stop && !is_last) {
    prefixes_.snapshot(request.sequence, request.marks.back().is_shared);
    request.marks.pop_back();
  }
  const bool answers = is_last && continuation.tokens_left() > 0;
  if (answers) decoder_.end_prompt(request.sequence, output, continuation.sampling());

  const double seconds = watch.seconds();
  if (any_decoding()) stalled_seconds_ += seconds;
  request.seconds_per_token = seconds / static_cast<double>(rows);
  request.was_overtaken = false;
  request.is_in_prompt = !is_last;
  counters_.prompt_tokens += rows;
  if (!continuation.has_answer()) continuation.event().prefill_seconds += seconds;
  if (answers) {
    continuation.take_token(decoder_, 0);
    ++counters_.generated_tokens;
  } else if (is_last) {
    continuation.end("length");
  }
}

/// False if the budget leaves none for so many more rows.
bool Batch::make_room(Request& request, int64_t rows) {
  const auto [length, room] = decoder_.extents()[request.sequence];
  if (length + rows <= room) return true;
  if (length + rows > max_context_) return false;
  const int64_t ample = std::max(length + rows, room_for(request, std::max(length / 2, nn::kCacheGranule)));
  return prefixes_.try_grow(request.sequence, ample) || prefixes_.try_grow(request.sequence, length + rows);
}

void Batch::make_room_for_all() {
  for (auto request = running_.begin(); request != running_.end();) {
    bool has_room = true;
    if (request->is_decoding()) attempt(*request, [&] { has_room = make_room(*request, 1); });
    if (has_room) {
      ++request;
      continue;
    }
    const auto youngest = std::prev(running_.end());
    if (request == youngest) request = running_.end();
    if (youngest->continuation.has_event()) last_events_.push_back(youngest->continuation.take_event());
    if (youngest->sequence >= 0) prefixes_.close(std::exchange(youngest->sequence, -1));
    youngest->is_in_prompt = true;
    if (youngest->continuation.has_ended()) {
      running_.erase(youngest);
    } else {
      waiting_.splice(waiting_.begin(), running_, youngest);
      ++counters_.preemptions;
    }
  }
}

Drafts Batch::propose_drafts(Request& request) {
  if (request.continuation.tokens_left() < 2) return {};
  Drafts drafts =
      request.drafter.propose(request.continuation.text(), decoder_.can_draft(request.sequence), draft_costs_);
  return make_room(request, 1 + std::ssize(drafts.ids)) ? drafts : Drafts{};
}

void Batch::launch_step() {
  make_room_for_all();
  std::vector<StepRow> rows;
  for (Request& request : running_) {
    if (!request.is_decoding()) continue;
    launched_.push_back(&request);
    rows.push_back({request.sequence, request.continuation.text().back(), request.continuation.sampling()});
  }
  if (rows.empty()) return;
  try {
    // A batch already shares each reading of the weights.
    drafts_ = rows.size() == 1 ? propose_drafts(*launched_[0]) : Drafts{};
    for (const int32_t id : drafts_.ids)
      rows.push_back({launched_[0]->sequence, id, launched_[0]->continuation.sampling(std::ssize(rows))});
    step_watch_ = Stopwatch();
    decoder_.launch(rows, drafts_.kind);
  } catch (const std::exception&) {
    fail_step();
  }
}

/// The token after the request's own row, and one more for each draft that turns out to be the token before it.
void Batch::take_tokens(Request& request, int64_t first_row) {
  Continuation& continuation = request.continuation;
  const int64_t drafted = std::ssize(drafts_.ids);
  int64_t accepted = 0;
  continuation.take_token(decoder_, first_row);
  while (accepted < drafted && !continuation.has_ended() && continuation.text().back() == decoder_.input(accepted + 1))
    continuation.take_token(decoder_, ++accepted);
  if (drafted > 0) decoder_.keep(accepted + 1);
  request.drafter.learn(drafts_, accepted);
  continuation.event().drafted_tokens += drafted;
  continuation.event().accepted_drafts += accepted;
  counters_.drafted_tokens += drafted;
  counters_.accepted_drafts += accepted;
  counters_.generated_tokens += accepted + 1;
}

bool Batch::finish_step() {
  if (launched_.empty()) return false;
  try {
    decoder_.await();
  } catch (const std::exception&) {
    fail_step();
  }
  for (int64_t row = 0; row < std::ssize(launched_); ++row)
    attempt(*launched_[row], [&] { take_tokens(*launched_[row], row); });
  if (launched_.size() == 1 && decoder_.is_routine()) draft_costs_.observe(drafts_, step_watch_.seconds());
  launched_.clear();
  ++counters_.steps;
  stalled_seconds_ = 0;
  retire_ended();
  return true;
}

}  // namespace halfbyte::runtime
