#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "core/progress.h"
#include "nn/cache.h"
#include "nn/probe.h"

namespace halfbyte::models {

/// The tokens of one step, on the device.
struct TokenRows {
  Tensor ids;  ///< i32 [rows], all inside the vocabulary
  TokenPositions places;
  int64_t wanted;  ///< how many of the last rows need a result; the others only fill the cache
};

/// What the jobs need of a decoder, whatever its family. A model holds weights only, so any number of caches share it.
class LanguageModel {
 public:
  virtual ~LanguageModel() = default;

  virtual int64_t vocabulary() const = 0;
  /// The longest sequence that the model was made for.
  virtual int64_t max_positions() const = 0;
  virtual int64_t weight_bytes() const = 0;
  /// Those of every linear layer, with repeats.
  virtual std::vector<Recipe> recipes() const = 0;

  /// False if `forward` waits for the device, as it does when routing decides which weights to fetch.
  virtual bool can_record_steps() const { return true; }

  virtual std::unique_ptr<nn::Cache> make_cache(int64_t sequences) const = 0;
  /// Adds the rows to `cache`, which is from `make_cache` and has room for them.
  /// Returns the last layer's output [wanted, hidden], which is absent if none is wanted.
  virtual Tensor forward(Context& ctx, const TokenRows& rows, nn::Cache& cache, const nn::Probe& probe) const = 0;
  /// The logits f32 [rows, vocabulary] of any rows that `forward` gave, written to `out`.
  virtual void logits(Context& ctx, const Tensor& hidden, const Tensor& out, const nn::Probe& probe) const = 0;
};

}  // namespace halfbyte::models
