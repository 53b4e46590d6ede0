#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "runtime/language/resident_model.h"

namespace halfbyte::runtime {

/// Sequences on their way through a model: their tokens, their cache and the recorded steps that add a token to each.
/// Logits that it returns as a span are on the host, and valid until the model runs again. If the model throws, every
/// sequence is forgotten.
class Decoder {
 public:
  struct Token {
    int64_t sequence;
    int32_t id;
  };

  explicit Decoder(ResidentModel& resident, nn::Probe probe = {}, int64_t sequences = 1);
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  const std::vector<int32_t>& tokens(int64_t sequence = 0) const { return sequences_.at(sequence).tokens; }
  int64_t length(int64_t sequence = 0) const { return std::ssize(tokens(sequence)); }
  int64_t cache_bytes() const { return cache_->bytes(); }
  /// The most tokens that `prefill` runs at once.
  int64_t chunk_rows() const;

  /// Makes room for `positions` in every sequence. Without this the cache grows as it fills.
  void reserve(int64_t positions);
  /// Forgets every sequence, and frees the cache and the recorded steps.
  void release();
  /// Keeps at most the first `length` tokens, and returns how many. A cache that cannot be cut back goes to the
  /// snapshot, if that lies no later, and otherwise to 0.
  int64_t rewind(int64_t length, int64_t sequence = 0);
  /// True if the cache cannot be cut back, but can return to a snapshot.
  bool needs_snapshots() const;
  /// Makes the sequence's present end its snapshot, at the cost of a copy of its running state.
  void snapshot(int64_t sequence = 0);

  /// Adds `ids` as one batch, and returns the model's output for the last `wanted` of them.
  Tensor feed(std::span<const int32_t> ids, int64_t wanted, int64_t sequence = 0);
  /// Host f32 logits for rows that `feed` gave.
  Tensor logits(const Tensor& hidden);

  /// Adds `ids` chunk by chunk. The prediction after the last becomes row 0.
  void add_prompt(std::span<const int32_t> ids, int64_t sequence, const Progress& progress = {});
  /// Adds one token each to different sequences. The prediction after token i becomes row i. On a GPU this is one
  /// graph launch, unless a probe is on or the model streams its weights.
  void advance(std::span<const Token> tokens);
  /// A row's prediction, whole or as its most likely token. Only the first moves logits to the host.
  std::span<const float> next_logits(int64_t row);
  int32_t argmax(int64_t row);

  /// `add_prompt` and `advance` for sequence 0, with the logits that follow.
  std::span<const float> prefill(std::span<const int32_t> ids, const Progress& progress = {});
  std::span<const float> step(int32_t id);

 private:
  struct Sequence {
    std::vector<int32_t> tokens;
    int64_t snapshot_length = 0;
    std::vector<Tensor> snapshot_state;
  };
  /// A tensor that recorded steps read or write, and its copy on the host. On the CPU the two are one.
  struct MirroredTensor {
    MirroredTensor(const Shape& shape, DType dtype, Device device);

    Tensor device;
    Tensor host;
  };

  void make_room(int64_t positions);
  void forget_all_on_failure(const std::function<void()>& work);
  void run_step(int64_t rows);
  void predict(const Tensor& hidden);
  void await_predictions(int64_t rows);

  ResidentModel& resident_;
  Context& ctx_;
  nn::Probe probe_;
  std::unique_ptr<nn::Cache> cache_;
  std::vector<Sequence> sequences_;

  MirroredTensor step_input_;
  MirroredTensor next_logits_;
  MirroredTensor argmax_;
  int64_t predictions_ = 0;
  bool has_host_logits_ = false;
  /// By the number of rows. An empty one has run once, unrecorded.
  std::map<int64_t, std::function<void()>> recorded_steps_;
};

/// Host f32 logits [ids, vocabulary] of a new sequence: the first `prefill` tokens in chunks, the rest one at a time.
/// A chunk also ends at each of the rising `cuts`.
Tensor all_logits(ResidentModel& resident, std::span<const int32_t> ids, int64_t prefill, const nn::Probe& probe = {},
                  const Progress& progress = {}, std::span<const int64_t> cuts = {});

}  // namespace halfbyte::runtime
