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
};

/// Throws unless `prompt` suits the model.
void check_prompt(const Prompt& prompt, const Config& config);

/// The patch projections and the output heads run in f32, on this many rows at a time.
constexpr int64_t kChunkRows = 8192;
/// AdaLN tables cover this many steps at a time, which bounds their memory.
constexpr int64_t kTableSteps = 64;

/// The model calls of one run. What does not depend on the latents is done once: the packing, RoPE, the token
/// refiner and the AdaLN tables. The model's adapters must not change while it lives.
class Denoiser {
 public:
  /// `calls` are the levels at which `velocity` will be asked for.
  Denoiser(Model& model, const Prompt& prompt, const LatentSize& target, std::vector<Sigmas> calls, Poll poll = {});

  /// clean - noise at call `step`, on the host. The stages are "position_ids", "timesteps" and "adaln_rows", which
  /// can be read only, then "hidden" and each block's under "blocks.N".
  LatentRows velocity(const LatentRows& noisy, int64_t step, const nn::Probe& probe = {});

 private:
  /// The layers at one stream's two ends.
  struct Ends {
    nn::Linear in;
    nn::Linear out;
  };

  void refine_text(const Tensor& text);
  void make_tables(int64_t first_step);
  void embed(const LatentRows& noisy, const Tensor& hidden) const;
  Tensor run_blocks(Tensor x, const AdalnTables::Step& tables, const Tensor& adaln_rows, const nn::Probe& probe);
  Tensor head(const nn::Linear& layer, const Tensor& x, const Tensor& shift_and_scale) const;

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
/// Throws as `block_inputs` would.
void check_block_inputs(const Tensor& positions, const RowTimes& times);

}  // namespace halfbyte::models::h3
