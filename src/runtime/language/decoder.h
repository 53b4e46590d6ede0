#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "runtime/language/resident_model.h"
#include "runtime/language/step_buffers.h"

namespace halfbyte::runtime {

/// Up to this many, a step's rows have the bits that they would have one at a time.
constexpr int64_t kMostDrafts = 7;

/// What the rows of a step are.
enum class StepKind : uint8_t {
  plain,         ///< one token each of different sequences
  given_drafts,  ///< a token of one sequence, and guesses at those after it
  head_drafts,   ///< the same, but the draft head makes the guesses on the device
};

struct DecoderSizes {
  int64_t sequences = 1;
  int64_t idle_sequences = 0;  ///< so many more are held, but no step has more rows for them
};

/// Sequences on their way through a model: their tokens, their cache and the recorded steps that add to them. If the
/// model throws, the sequences that it was working on must be rewound to 0.
class Decoder {
 public:
  /// A draft `head` sees every token, and must outlive the decoder.
  explicit Decoder(ResidentModel& resident, nn::Probe probe = {}, const DecoderSizes& sizes = {},
                   const models::DraftHead* head = nullptr);
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;
  ~Decoder();

  Context& ctx() const { return ctx_; }
  const nn::Cache& cache() const { return *cache_; }
  std::span<const nn::Extent> extents() const { return extents_; }
  const std::vector<int32_t>& tokens(int64_t sequence = 0) const { return tokens_.at(sequence); }
  int64_t length(int64_t sequence = 0) const { return extents_.at(sequence).length; }
  int64_t recorded_graphs() const { return recorded_graphs_; }
  void set_probe(nn::Probe probe) { probe_ = std::move(probe); }

  // The cache. None of these may be called while a step is under way.

  /// Makes room for `positions` in every sequence. Without this a sequence's room grows as it fills.
  void reserve(int64_t positions);
  /// Gives one sequence room for `positions`, and no more than the granule makes of it. See `nn::Cache::arrange`.
  /// Without `most_bytes`, taking room away moves nothing and cannot fail.
  void set_room(int64_t sequence, int64_t positions, int64_t most_bytes = 0);
  /// Keeps the first `length` tokens. If the cache cannot rewind, it is for the caller to put the running state of
  /// that length in place, here and below.
  void rewind(int64_t length, int64_t sequence = 0);
  /// Makes `target`, which has the room, the first `length` tokens of `source`.
  void copy_prefix(int64_t source, int64_t target, int64_t length);

  // Prompts.

  /// The most tokens to feed at once.
  int64_t chunk_rows() const;
  /// Adds `ids` as one batch, and returns the model's output for the last `wanted` of them. A draft head needs the
  /// `next_id`, unless `end_prompt` follows.
  Tensor feed(std::span<const int32_t> ids, int64_t wanted, int64_t sequence = 0, int32_t next_id = 0);
  /// f32 logits on the device, for rows that `feed` gave.
  Tensor logits(const Tensor& output);
  /// Makes a choice for each of up to `most_rows` such rows.
  void choose(const Tensor& output, std::span<const SamplingRow> sampling);
  int64_t most_rows() const { return buffers_.most_rows(); }
  /// Chooses the sequence's next token, as row 0, from the `output` for its last.
  void end_prompt(int64_t sequence, const Tensor& output, const SamplingRow& sampling = {});
  /// Feeds `ids` chunk by chunk, and ends the prompt with a greedy choice.
  void add_prompt(std::span<const int32_t> ids, int64_t sequence = 0, const Progress& progress = {});

  // Steps.

  /// True if the head can draft for `sequence`, as it can after that has run alone.
  bool can_draft(int64_t sequence) const { return sequence == drafted_sequence_; }
  /// Starts a step. On a GPU that is one graph launch, unless a probe is on or the model streams its weights.
  void launch(std::span<const StepRow> rows, StepKind kind = StepKind::plain);
  /// False if that step also set something up, and so takes longer than later ones of its kind.
  bool is_routine() const { return is_routine_; }
  /// Waits for it. A plain step's tokens have then been added; after drafts, `keep` must follow.
  void await();
  /// The id that a row of that step ran with.
  int32_t input(int64_t row) const { return launched_rows_.at(row).id; }
  /// Adds the tokens of the first `rows`, which is at least 1.
  void keep(int64_t rows);

  /// What follows a row of the last choice, prompt or step. Both are valid until the next.
  const ChosenToken& chosen(int64_t row) const { return buffers_.chosen(row); }
  std::span<const float> next_logits(int64_t row) { return buffers_.host_logits(row); }

 private:
  struct StepKey {
    int64_t rows;
    StepKind kind;
    bool draws;

    auto operator<=>(const StepKey&) const = default;
  };
  struct RecordedStep {
    std::function<void()> replay{};
    Tensor draft_inputs{};  ///< one for each row, if all are of one sequence
  };

  void arrange(const std::vector<nn::Extent>& extents, int64_t most_bytes);
  void make_room(int64_t sequence, int64_t more);
  void add_tokens(int64_t sequence, std::span<const int32_t> ids);
  void drop_graphs();
  std::function<void()> record(const std::function<void()>& step);
  Tensor run_step(StepKey key);
  Tensor predict(models::TokenRows rows, const Tensor& output, bool has_head_drafts);
  Tensor show_head(models::TokenRows rows, const Tensor& output);
  void prepare_drafting(int64_t sequence, const Tensor& draft_inputs, int64_t row);

  ResidentModel& resident_;
  Context& ctx_;
  gpu::Stream stream_;  ///< the context's own; absent on the CPU
  nn::Probe probe_;
  const models::DraftHead* head_;
  std::unique_ptr<nn::Cache> cache_;
  std::vector<std::vector<int32_t>> tokens_;
  std::vector<nn::Extent> extents_;

  StepBuffers buffers_;
  Tensor draft_input_;  ///< for the last token of `drafted_sequence_`
  int64_t drafted_sequence_ = -1;
  std::shared_ptr<Arena> graph_scratch_;
  std::map<StepKey, RecordedStep> steps_;  ///< every kind that has run
  int64_t recorded_graphs_ = 0;
  std::vector<StepRow> launched_rows_;
  StepKey launched_{};
  bool is_routine_ = false;
};

/// How many of `left` tokens to feed next, at most `most`. Chunks are even: a short last one would read every weight
/// for a few rows.
int64_t next_chunk(int64_t left, int64_t most);

/// Host f32 logits [ids, vocabulary] of a new sequence: the first `prefill` tokens in chunks, the rest one at a time.
/// A chunk also ends at each of the rising `cuts`. A draft `head` runs along, for the probe to see.
Tensor all_logits(ResidentModel& resident, std::span<const int32_t> ids, int64_t prefill, const nn::Probe& probe = {},
                  const Progress& progress = {}, std::span<const int64_t> cuts = {},
                  const models::DraftHead* head = nullptr);

}  // namespace halfbyte::runtime
