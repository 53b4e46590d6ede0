#pragma once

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

  std::vector<Tensor*> tensors() override;
};

/// The rest of a block: all that an adapter can change.
struct BlockFittings {
  Tensor norm1;
  Tensor norm2;
  Tensor q_norm;
  Tensor k_norm;
  nn::Branch qkv;
  nn::Branch out_proj;
  nn::Branch fc1;
  nn::Branch fc2;

  std::vector<Tensor*> tensors();
};

/// What a block needs beside its hidden rows, on the device. The token refiner's blocks take none of it.
struct BlockInputs {
  Tensor adaln{};       ///< [AdaLN rows, 6 * hidden]: shift, scale and gate for attention, then for the MLP
  Tensor adaln_rows{};  ///< i32 [rows]
  Tensor rotation{};
  AttentionMode attention = AttentionMode::exact;
};

/// One transformer block. It shares its weights, so it is cheap to make.
class Block {
 public:
  Block(const Config& config, BlockLayers layers, BlockFittings fittings);

  /// x: [rows, hidden]. The result goes to `out` if that is given; it may be x. The stages are "norm1", "qkv", "mixed",
  /// "attention" (after out_proj), "post_attention", "norm2", "fc1", "activated", "fc2" and "out".
  Tensor forward(Context& ctx, const Tensor& x, const BlockInputs& inputs, const nn::Probe& probe,
                 const Tensor& out = {}) const;

 private:
  Tensor attend(Context& ctx, const RowSource& norm1, const BlockInputs& inputs, const nn::Probe& probe) const;

  Config config_;
  BlockLayers layers_;
  BlockFittings fittings_;
};

}  // namespace halfbyte::models::h3
