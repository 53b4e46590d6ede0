#pragma once

#include <optional>
#include <vector>

#include "models/h3/adaln.h"
#include "models/h3/sparsity.h"

namespace halfbyte::models::h3 {

/// All that conditions a run, on the host in f32.
struct Prompt {
  Tensor text{};                 ///< [rows, text_width], or [rows, hidden] if it has been through the refiner
  std::vector<Tag> text_tags{};  ///< one for each row
  std::vector<Condition> conditions{};
  bool is_text_refined = false;  ///< says so where the two widths are equal
};

/// Throws unless `prompt` suits the model.
void check_prompt(const Prompt& prompt, const Config& config);

/// The patch projections and the output heads run in f32, on this many rows at a time.
constexpr int64_t kChunkRows = 8192;
/// AdaLN tables cover this many steps at a time, which bounds their memory.
constexpr int64_t kTableSteps = 64;

/// Each of `texts` as the blocks take it: [rows, hidden] on the device. The refiner's weights are read once for all.
std::vector<Tensor> refine_texts(const Model& model, const std::vector<Tensor>& texts, const Poll& poll = {});

/// What all calls of one run share. Tensors may be on the host or on the model's device.
struct Conditioning {
  Packing packing;
  Tensor text;  ///< as `Prompt`'s
  bool is_text_refined = false;
  std::vector<Tensor> conditions{};  ///< the f32 rows of each condition's segment in turn, with their noise
  /// In place of `conditions`: each stream of a call's latents and of its result starts with its conditions' rows.
  bool calls_hold_conditions = false;
};

/// Packs `prompt` as the reference implementation does.
Conditioning pack(const Prompt& prompt, const LatentSize& target);

struct DenoiserOptions {
  AttentionMode attention = AttentionMode::exact;
  SparseRecipe sparse{};
  /// Called after each block. With it, the host also waits so as to stay only a few blocks ahead of a GPU.
  Poll poll{};
  AdalnCache adaln{};  ///< serves until `prepare` is told of other sigmas
};

/// Stands in for block `index`. It may change `hidden` in place, as `run` does by running the block on it.
using BlockWrapper = std::function<void(int64_t index, const Tensor& hidden, const std::function<void()>& run)>;

/// What another runtime may bring to one model call. Each is optional.
struct CallExtras {
  BlockWrapper wrap_block{};
  Poll poll{};               ///< in place of the denoiser's
  AdalnCache::Step adaln{};  ///< for the call's distinct timesteps, ascending
};

/// Pairs of a query block and a key block of 64 rows, summed over heads and attention calls.
struct PairCounts {
  int64_t listed = 0;     ///< those that the sparse calls computed
  int64_t in_sparse = 0;  ///< those that the same calls would have had if they were dense
  int64_t in_dense = 0;
};

/// The model calls of one run. What does not depend on the latents is done once: RoPE, the token refiner and the
/// sparse tiling. The model's adapters must not change while it lives.
class Denoiser final : public DiffusionModel {
 public:
  Denoiser(Model& model, Conditioning conditioning, DenoiserOptions options = {});

  const Packing& packing() const { return packing_; }

  /// Computes AdaLN for up to `kTableSteps` calls in one pass over its weights.
  void prepare(std::span<const Sigmas> coming) override { prepare(coming, {}); }
  /// Also for `fixed` timesteps, such as those of masked rows.
  void prepare(std::span<const Sigmas> coming, const std::vector<float>& fixed);
  /// The stages are "position_ids", "timesteps" and "adaln_rows", which can be read only, then "hidden" and each
  /// block's under "blocks.N".
  LatentRows velocity(const LatentRows& noisy, const DiffusionCall& call, const nn::Probe& probe) override {
    return velocity(noisy, call, probe, {});
  }
  LatentRows velocity(const LatentRows& noisy, const DiffusionCall& call, const nn::Probe& probe,
                      const CallExtras& extras);
  /// Of the calls since the last time. Waits for them.
  PairCounts take_pair_counts();

  /// One model call, as its backward pass needs it.
  struct Pass {
    AdalnCache::Step tables{};
    Tensor adaln_rows{};
    Tensor timestep_rows{};  ///< i32 [rows]: each row's index among the call's timesteps
    std::vector<KeptStages> blocks{};
    Tensor last{};  ///< the last block's output
    LatentRows velocity{};
  };

  /// `velocity` on the host, keeping each block's input, and attention's results too if `keeps_attention`.
  Pass forward_keeping(const LatentRows& noisy, const Sigmas& sigmas, bool keeps_attention);
  /// The gradients of the noisy latents, given those of the velocity; all on the host. Those of each block's LoRAs
  /// are added to its entry of `gradients`.
  LatentRows backward(const Pass& pass, const LatentRows& d_velocity, const std::vector<BlockGradients>& gradients);

 private:
  /// One stream's patch projection and output head.
  struct Projections {
    nn::Linear in;
    std::optional<nn::Linear> out;  ///< absent if it is a bank, which each call blends
  };

  Projections read_projections(bool is_video) const;
  nn::Linear output_head(bool is_video, const DiffusionCall& call) const;
  /// The segments of one stream that a call takes and predicts.
  std::vector<Segment> called_segments(bool is_video) const;
  void project_in(bool is_video, const Tensor& rows, const Tensor& target) const;
  void embed(const LatentRows& noisy, const Tensor& hidden) const;
  LatentRows embed_backward(const Tensor& d_hidden) const;
  Pass begin_pass(const RowTimes& times, const AdalnCache::Step& given = {}) const;
  BlockInputs inputs_of(const Pass& pass, int64_t index) const;
  /// Calls `run(block, index)` for each block, from the first or from the last, until it returns false.
  void for_each_block(bool is_reversed, const Poll& poll, const std::function<bool(const Block&, int64_t)>& run);
  /// The input of an output head for rows `begin` to `end`, which belong to one stream.
  RowSource final_norm(const Pass& pass, int64_t begin, int64_t end) const;
  LatentRows heads(const Pass& pass, const DiffusionCall& call) const;
  Tensor heads_backward(const Pass& pass, const LatentRows& d_velocity) const;

  Model& model_;
  Context& ctx_;
  DenoiserOptions options_;
  Packing packing_;
  std::vector<Tensor> conditions_;
  bool calls_hold_conditions_;
  Tensor rotation_;
  Tensor text_;
  Projections video_;
  Projections audio_;
  Tensor final_gain_;
  BlockSparsity sparsity_;
  PairCounts pairs_;
};

/// What one block needs beside its hidden rows, as another runtime would record it.
///   positions: host [rows, 3]   adaln_rows: for each row, `kTags` * its index in `timesteps` + its tag
BlockInputs block_inputs(const Model& model, int64_t index, const Tensor& positions, const RowTimes& times);
/// Likewise from a time embedding [timesteps, time_width]: the embedder's output, that of `kTimeBasis`, or rows of a
/// pruned model's table.
BlockInputs block_inputs(const Model& model, int64_t index, const Tensor& positions, const Tensor& time_embedding,
                         const std::vector<int32_t>& adaln_rows);
/// Throws as `block_inputs` would.
void check_block_inputs(const Tensor& positions, const RowTimes& times);

}  // namespace halfbyte::models::h3
