// How `check` and `diff --model` run one layer of a family by itself.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "core/json.h"
#include "halfbyte/load_options.h"
#include "models/graph.h"
#include "models/language_model.h"
#include "models/stages.h"

namespace halfbyte::models {

/// All that it refers to outlives the runner.
struct LayerRequest {
  Context& ctx;  ///< of the f32 reference
  const io::Checkpoint& checkpoint;
  const LoadOptions& options;

  // For `check`.
  std::vector<int32_t> token_ids{};
  std::optional<SparseMethod> sparse{};
  std::vector<std::pair<std::string, double>> loras{};  ///< files and strengths

  // For `diff`.
  const io::TraceSource* captures = nullptr;
  std::set<int64_t> captured_layers{};
  bool allow_missing = false;
  bool repeats_roundings = false;  ///< the reference rounds to bf16 where an eager runtime does
};

/// The rows of one sequence, from position 0, on their way through one layer.
struct LayerInput {
  int64_t layer = 0;
  /// Host f32. The verifier's probe puts it in place of the table's last input. Absent if the embedding gives it.
  Tensor hidden{};
  std::vector<int64_t> call_ends{};    ///< the row at which each call of the model ends
  std::vector<int32_t> ids{};          ///< empty if the tokens are unknown or play no part
  bool has_head = false;               ///< the last call's rows go on through the head
  std::vector<std::string> sources{};  ///< the captured stages that it was made from

  int64_t rows() const { return call_ends.back(); }
};

/// Host f32 matrices by their names in the table.
using Stages = std::map<std::string, Tensor, std::less<>>;

/// What `check` reports of a layer beside its stages.
struct Trial {
  Json details{};
  std::map<std::string, std::string, std::less<>> failures{};  ///< by stage: a fixed limit that it breaks, in words
};

class LayerRunner {
 public:
  explicit LayerRunner(LayerRequest request) : request_(std::move(request)) {}
  virtual ~LayerRunner() = default;

  /// Rising.
  virtual std::vector<int64_t> stored_layers() const = 0;
  /// Seeded by `layer`, with values that `dtype` holds.
  virtual LayerInput random_input(int64_t layer, int64_t rows, DType dtype) = 0;
  /// Nothing if the captures lack it.
  virtual std::optional<LayerInput> captured_input(int64_t layer) = 0;
  /// Loads the layer, runs it once under each probe, and returns its recipes.
  virtual std::vector<Recipe> run(Context& ctx, const LayerInput& input, std::span<const nn::Probe> probes) = 0;

  // The rest is optional.

  /// Roughly the host memory that judging `rows` rows of `layer` takes. With it, `check` opens several runners and
  /// judges a layer with each at once.
  virtual std::optional<int64_t> host_bytes(int64_t /*layer*/, int64_t /*rows*/) const { return {}; }
  /// With a graph the verifier measures its noise floors and names causes. Without, it replays `run` in f32.
  virtual std::optional<Graph> graph(const LayerInput& /*input*/) { return {}; }
  /// How many things `row` chooses among at a stage of top-k `indices`. A family that has such a stage must say.
  virtual int64_t candidates(std::string_view stage, int64_t row) const;
  /// True if those choices are looked up by token id, so that no rounding moves them.
  virtual bool is_hashed(std::string_view /*stage*/, int64_t /*layer*/) const { return false; }
  virtual Trial trial(const LayerInput& /*input*/, const Stages& /*tested*/, const Stages& /*reference*/) const {
    return {};
  }
  /// Adds the family's own keys to the `run` of `check`'s report.
  virtual void describe(const Options& /*tested*/, Json& /*run*/) const {}

 protected:
  /// The captured `stage` as a matrix of `cols` columns, which becomes one of the sources of `input`.
  Tensor read_capture(const std::string& stage, int64_t cols, LayerInput& input) const;
  /// `host_bytes` for a run through the layers of `table`.
  int64_t host_bytes_of(const nn::TensorTable& table, int64_t rows) const;

  LayerRequest request_;
};

/// The runner of any language family, unless it has its own.
class DecoderRunner : public LayerRunner {
 public:
  /// With `takes_tokens` a layer runs on token ids, between the embedding and the head where those are stored.
  explicit DecoderRunner(const LayerRequest& request, bool takes_tokens = false);

  std::vector<int64_t> stored_layers() const override { return stored_.layers; }
  LayerInput random_input(int64_t layer, int64_t rows, DType dtype) override;
  std::optional<LayerInput> captured_input(int64_t layer) override;
  std::vector<Recipe> run(Context& ctx, const LayerInput& input, std::span<const nn::Probe> probes) override;
  std::optional<int64_t> host_bytes(int64_t layer, int64_t rows) const override;

 protected:
  /// For reading the tensors of `layer` on the host.
  nn::Loader loader(int64_t layer) const;

  int64_t width_ = 0;  ///< of a layer's input: the hidden size, times the number of residual streams

 private:
  std::vector<int32_t> captured_ids(LayerInput& input) const;
  /// The entries of `layer`, and those outside all layers.
  nn::TensorTable table_of(int64_t layer) const;

  const StageTable& stages_;
  bool takes_tokens_;
  ModelPart stored_;
  std::vector<nn::TensorTable> layer_tables_;
  nn::TensorTable outer_table_;
  int64_t vocabulary_ = 0;
  int64_t hidden_size_ = 0;
};

/// `rows` positions from `first` on, in sequence 0.
TokenPositions consecutive_positions(int64_t first, int64_t rows, Device device);

}  // namespace halfbyte::models
