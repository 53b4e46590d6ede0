#pragma once

#include <vector>

#include "models/h3/adaln.h"
#include "models/h3/packing.h"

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

/// The model calls of one run. What does not depend on the latents is done once: the packing, RoPE, the token
/// refiner and the AdaLN tables. The model's adapters must not change while it lives.
class Denoiser {
 public:
  /// `calls` are the levels at which `velocity` will be asked for. `tables` serve for as long as they have those.
  Denoiser(Model& model, const Prompt& prompt, const LatentSize& target, std::vector<Sigmas> calls, Poll poll = {},
           AdalnTables tables = {});

  /// clean - noise at call `step`, on the host. The stages are "position_ids", "timesteps" and "adaln_rows", which
  /// can be read only, then "hidden" and each block's under "blocks.N".
  LatentRows velocity(const LatentRows& noisy, int64_t step, const nn::Probe& probe = {});

  /// One model call, as its backward pass needs it.
  struct Pass {
    RowTimes times{};
    AdalnTables::Step tables{};
    Tensor adaln_rows{};
    std::vector<KeptStages> blocks{};
    Tensor last{};  ///< the last block's output
    LatentRows velocity{};
  };

  /// `velocity`, keeping each block's input, and attention's results too if `keeps_attention`.
  Pass forward_keeping(const LatentRows& noisy, int64_t step, bool keeps_attention);
  /// The gradients of the noisy latents, given those of the velocity; all on the host. Those of each block's branches
  /// are added to its entry of `gradients`.
  LatentRows backward(const Pass& pass, const LatentRows& d_velocity, const std::vector<BlockGradients>& gradients);

 private:
  /// The layers at one stream's two ends.
  struct Ends {
    nn::Linear in;
    nn::Linear out;
  };

  void make_tables(int64_t first_step);
  void embed(const LatentRows& noisy, const Tensor& hidden) const;
  LatentRows embed_backward(const Tensor& d_hidden) const;
  Pass begin_pass(int64_t step);
  BlockInputs inputs_of(const Pass& pass, int64_t index) const;
  /// Calls `run(block, index)` for each block, from the first or from the last.
  void for_each_block(bool is_reversed, const std::function<void(const Block&, int64_t)>& run);
  /// The input of an output head for rows `begin` to `end`, which belong to one stream.
  RowSource final_norm(const Pass& pass, int64_t begin, int64_t end) const;
  LatentRows heads(const Pass& pass) const;
  Tensor heads_backward(const Pass& pass, const LatentRows& d_velocity) const;

  Model& model_;
  Context& ctx_;
  Poll poll_;
  std::vector<Sigmas> calls_;
  Packing packing_;
  std::vector<LatentRows> conditions_;
  Tensor rotation_;
  Tensor text_;
  Ends video_;
  Ends audio_;
  Tensor final_gain_;
  AdalnTables tables_;
};

/// What one block needs beside its hidden rows, as another runtime would record it.
///   positions: host [rows, 3]   adaln_rows: for each row, `kTags` * its index in `timesteps` + its tag
BlockInputs block_inputs(const Model& model, int64_t index, const Tensor& positions, const RowTimes& times);
/// Likewise from a time embedding [timesteps, time_width]: the embedder's output, or rows of a pruned model's table.
BlockInputs block_inputs(const Model& model, int64_t index, const Tensor& positions, const Tensor& time_embedding,
                         const std::vector<int32_t>& adaln_rows);
/// Throws as `block_inputs` would.
void check_block_inputs(const Tensor& positions, const RowTimes& times);

}  // namespace halfbyte::models::h3
