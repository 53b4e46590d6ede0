#pragma once

#include <array>
#include <optional>

#include "kernels/operands.h"
#include "models/h3/config.h"
#include "nn/linear.h"
#include "nn/probe.h"
#include "nn/weight_store.h"

namespace halfbyte::models::h3 {

/// The frozen layers of a block: nearly all of its bytes, and all that the weight store moves.
struct BlockLayers final : nn::Weights {
  nn::Linear qkv;  ///< outputs are [q | k | v]
  nn::Linear out_proj;
  nn::Linear fc1;  ///< outputs are [gate | value]
  nn::Linear fc2;
  std::optional<nn::Linear> gate;  ///< FastH3's

  std::vector<Tensor*> tensors() override;
};

/// The rest of a block: all that an adapter can change.
struct BlockParams {
  Tensor norm1;
  Tensor norm2;
  Tensor q_norm;
  Tensor k_norm;
  nn::Lora qkv;
  nn::Lora out_proj;
  nn::Lora fc1;
  nn::Lora fc2;
  nn::Lora gate;

  std::vector<Tensor*> tensors();
};

/// How much of a sequence runs at once, if not all: heads in attention, and rows after it. That takes a third less
/// memory. Only an activation scale that spans all rows comes out differently.
struct Parts {
  int64_t heads = 0;
  int64_t rows = 0;

  /// Only long sequences are split, so that the parts still fill a GPU.
  static constexpr int64_t kMostWholeRows = 65536;

  static Parts of(int64_t all_rows) { return all_rows > kMostWholeRows ? Parts{8, 16384} : Parts{}; }
  explicit operator bool() const { return rows > 0; }
};

/// What a block needs beside its hidden rows, on the device. The token refiner's blocks take none of it.
struct BlockInputs {
  Tensor adaln{};       ///< [AdaLN rows, 6 * hidden]: shift, scale and gate for attention, then for the MLP
  Tensor adaln_rows{};  ///< i32 [rows]
  Tensor rotation{};
  AttentionMode attention = AttentionMode::exact;
  BlockSparsity sparsity{};  ///< the block supplies VSA's gate
  Parts parts{};
};

/// All that a block's backward pass reads of its forward pass. It computes the rest again.
struct KeptStages {
  Tensor x;
  AttentionOutput attended{};  ///< may be absent, at the price of attending again
};

AttentionOutput room_for_attention(Context& ctx, const Config& config, int64_t rows);

/// Where the gradients of a block's LoRAs are summed, in the order in which its layers run.
using BlockGradients = std::array<nn::LoraGradient, 4>;

/// One transformer block. It shares its weights, so it is cheap to make.
class Block {
 public:
  Block(const Config& config, BlockLayers layers, BlockParams params);

  /// x: [rows, hidden]. The result goes to `out` if that is given; it may be x. The stages are "norm1", "qkv",
  /// "gate_compress" (with VSA), "mixed", "attention" (after out_proj), "post_attention", "norm2", "fc1", "activated",
  /// "fc2" and "out".
  Tensor forward(Context& ctx, const Tensor& x, const BlockInputs& inputs, const nn::Probe& probe,
                 const Tensor& out = {}) const;

  /// The output for `kept.x`, with exact attention, whose results go to `kept.attended` if that is there.
  Tensor forward_keeping(Context& ctx, const KeptStages& kept, const BlockInputs& inputs, const Tensor& out = {}) const;
  /// The gradient of `kept.x`, given that of the output.
  Tensor backward(Context& ctx, const KeptStages& kept, const BlockInputs& inputs, const Tensor& dy,
                  const BlockGradients& gradients) const;

 private:
  /// q, k and v before the norm and RoPE, and after.
  struct Projected {
    Heads raw;
    Heads transformed;
  };

  RowSource norm1(const Tensor& x, const BlockInputs& inputs) const;
  RowSource norm2(const Tensor& post_attention, const BlockInputs& inputs) const;
  Heads bands_of(const Tensor& qkv) const;
  HeadTransform head_transform(const BlockInputs& inputs) const;
  Tensor attend(Context& ctx, const RowSource& normed, const BlockInputs& inputs, const nn::Probe& probe) const;
  /// All that follows attention itself.
  Tensor finish(Context& ctx, const Tensor& x, Tensor mixed, const BlockInputs& inputs, const nn::Probe& probe,
                const Tensor& out) const;

  Projected project(Context& ctx, const Tensor& x, const BlockInputs& inputs) const;
  /// The gradient of "post_attention".
  Tensor mlp_backward(Context& ctx, const Tensor& post_attention, const BlockInputs& inputs, const Tensor& dy,
                      const BlockGradients& gradients) const;
  /// The gradient of "qkv".
  Tensor attend_backward(Context& ctx, const Projected& heads, const AttentionOutput& attended,
                         const BlockInputs& inputs, const Tensor& d_mixed) const;

  Config config_;
  BlockLayers layers_;
  BlockParams params_;
};

}  // namespace halfbyte::models::h3
