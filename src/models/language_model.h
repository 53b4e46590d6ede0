#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "nn/cache.h"
#include "nn/loader.h"
#include "nn/probe.h"
#include "ops/elementwise.h"

namespace halfbyte::models {

/// The tokens of one step, on the device.
struct TokenRows {
  Tensor ids;  ///< i32 [tokens], all inside the vocabulary
  TokenPositions places;
  int64_t wanted;             ///< how many of the last tokens need a result; the others only fill the cache
  Tensor hidden{};            ///< if given, the first layer's input, in place of the embedding's
  bool is_tentative = false;  ///< see `nn::Cache::takes_tentative_rows`
};

/// What to load of a model. `check` and `diff` run one layer at a time, from checkpoints that may lack shards.
struct ModelPart {
  std::vector<int64_t> layers{};  ///< rising
  bool has_embedding = false;     ///< without it the stage "embedded" is zeros, for a probe to replace
  bool has_head = false;          ///< with all that follows the last layer; without it there are no `logits`
  bool is_whole = false;
};

constexpr std::string_view kDraftLogitsStage = "mtp.logits";

/// A small model that guesses further tokens from what its language model has worked out. It has to see every position.
class DraftHead {
 public:
  virtual ~DraftHead() = default;

  /// A cache for the model and the head together.
  virtual std::unique_ptr<nn::Cache> make_cache(int64_t sequences) const = 0;
  /// The `hidden` that `forward` takes, from rows that the model's `forward` gave.
  virtual Tensor input_for(Context& ctx, const Tensor& output) const = 0;
  /// Each row has the `hidden` of its position and the id of the next. Its result predicts the token after that one,
  /// and can stand for the next position's `hidden`.
  virtual Tensor forward(Context& ctx, const TokenRows& rows, nn::Cache& cache, const nn::Probe& probe) const = 0;
  virtual void logits(Context& ctx, const Tensor& y, const Tensor& out, const nn::Probe& probe) const = 0;
};

/// What the jobs need of a decoder, whatever its family. A model holds weights only, so any number of caches share it.
class LanguageModel {
 public:
  struct Sizes {
    int64_t vocabulary;
    int64_t hidden;
    int64_t max_positions;  ///< the longest sequence that the model was made for
  };

  explicit LanguageModel(const Sizes& sizes) : sizes_(sizes) {}
  virtual ~LanguageModel() = default;

  int64_t vocabulary() const { return sizes_.vocabulary; }
  int64_t hidden_size() const { return sizes_.hidden; }
  int64_t max_positions() const { return sizes_.max_positions; }
  int64_t weight_bytes() const { return footprint_.bytes; }
  std::vector<Recipe> recipes() const { return {footprint_.recipes.begin(), footprint_.recipes.end()}; }
  void set_footprint(const nn::Footprint& footprint) { footprint_ = footprint; }

  /// False if `forward` waits for the device, as it does when routing decides which weights to fetch.
  virtual bool can_record_steps() const { return true; }

  virtual std::unique_ptr<nn::Cache> make_cache(int64_t sequences) const = 0;
  /// Adds the tokens to `cache`, which is from `make_cache` and has room for them.
  /// Returns the last layer's output [wanted, hidden], which is absent if none is wanted.
  virtual Tensor forward(Context& ctx, const TokenRows& rows, nn::Cache& cache, const nn::Probe& probe) const = 0;
  /// The logits f32 [tokens, vocabulary] of any rows that `forward` gave, written to `out`.
  virtual void logits(Context& ctx, const Tensor& hidden, const Tensor& out, const nn::Probe& probe) const = 0;

  /// Null if the checkpoint has none. With `quantizes` its dense layers become NVFP4, which changes only its guesses.
  /// It must not outlive the model.
  virtual std::unique_ptr<DraftHead> load_draft_head(Context& /*ctx*/, const io::Checkpoint& /*checkpoint*/,
                                                     bool /*quantizes*/) const {
    return nullptr;
  }

 protected:
  /// The stage "embedded": the rows of `embedding`, or zeros if it was not loaded.
  Tensor embed(Context& ctx, const QuantMatrix& embedding, const Tensor& ids, const nn::Probe& probe) const {
    return probe(ctx, "embedded",
                 embedding.codes ? ops::embed(ctx, ids, embedding)
                                 : ctx.upload(Tensor::zeros({ids.size(), sizes_.hidden}, ctx.dtype())));
  }

  /// The stage "logits": head(x), in `out`.
  static void apply_head(Context& ctx, const nn::Linear& head, const RowSource& x, const Tensor& out,
                         const nn::Probe& probe) {
    head(ctx, x, out);
    if (const Tensor kept = probe(ctx, "logits", out); kept.data() != out.data()) ctx.copy(kept, out);
  }

 private:
  Sizes sizes_;
  nn::Footprint footprint_;
};

}  // namespace halfbyte::models
