#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "jobs/resident_model.h"

namespace halfbyte::jobs {

/// One sequence on its way through a model: its tokens, its cache and the recorded step that adds a token.
/// Logits that it returns as a span are on the host, and valid until the next call.
class Decoder {
 public:
  explicit Decoder(ResidentModel& resident, nn::Probe probe = {});
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  const std::vector<int32_t>& tokens() const { return tokens_; }
  int64_t length() const { return std::ssize(tokens_); }
  int64_t cache_bytes() const { return cache_->bytes(); }
  /// The most tokens that `prefill` runs at once.
  int64_t chunk_rows() const;

  /// Makes room for a sequence of `positions`. Without this the cache grows as it fills.
  void reserve(int64_t positions);
  /// Forgets all but the first `length` tokens.
  void rewind(int64_t length);

  /// Adds `ids` as one batch, and returns the model's output for the last `wanted` of them.
  Tensor feed(std::span<const int32_t> ids, int64_t wanted);
  /// Host f32 logits for rows that `feed` gave.
  Tensor logits(const Tensor& hidden);

  /// Adds `ids` chunk by chunk, and returns the logits after the last.
  std::span<const float> prefill(std::span<const int32_t> ids, const Progress& progress = {});
  /// Adds one token. On a GPU this is one graph launch, unless a probe is on.
  std::span<const float> step(int32_t id);

 private:
  void make_room(int64_t rows);
  void run_step();
  std::span<const float> read_next_logits();

  ResidentModel& resident_;
  Context& ctx_;
  nn::Probe probe_;
  std::unique_ptr<nn::Cache> cache_;
  std::vector<int32_t> tokens_;

  // What the recorded step reads and writes, each with its twin on the host. On the CPU the twins are one tensor.
  Tensor step_input_;
  Tensor host_step_input_;
  Tensor next_logits_;
  Tensor host_next_logits_;
  bool has_stepped_ = false;
  std::function<void()> recorded_step_;
};

/// Host f32 logits [ids, vocabulary] of a new sequence: the first `prefill` tokens in chunks, the rest one at a time.
Tensor all_logits(ResidentModel& resident, std::span<const int32_t> ids, int64_t prefill, const nn::Probe& probe = {},
                  const Progress& progress = {});

}  // namespace halfbyte::jobs
