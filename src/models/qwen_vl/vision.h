#pragma once

#include <functional>
#include <vector>

#include "models/qwen_vl/config.h"
#include "nn/loader.h"
#include "nn/probe.h"

namespace halfbyte::models::qwen_vl {

/// What the language model gets of a picture, each [tokens, hidden] on the device.
struct PictureFeatures {
  Tensor embeddings;
  std::vector<Tensor> deepstack;  ///< entry k is added after language layer k
};

/// A pre-norm transformer over the patches of one picture. Its weights are in the arena for as long as it lives.
class VisionTower {
 public:
  VisionTower(Context& ctx, const io::Checkpoint& checkpoint, const Config& config);

  /// picture: u8 [height, width, 3]. `poll` is called after each block, and may throw.
  /// The stages are "vision.tokens", "vision.deepstack.N" and "vision.embeds".
  PictureFeatures see(const Tensor& picture, const std::function<void()>& poll, const nn::Probe& probe) const;

 private:
  struct Norm {
    Tensor gain;
    Tensor bias;
  };
  struct Mlp {
    Norm norm;
    nn::Linear fc1;
    nn::Linear fc2;
  };
  struct Block {
    Norm norm;
    nn::Linear qkv;
    nn::Linear proj;
    Mlp mlp;
  };

  Norm read_norm(const std::string& name) const;
  nn::Linear read_patch_layer() const;
  Mlp read_mlp(const std::string& norm, const std::string& prefix) const;

  Tensor normalize(const Norm& norm, const Tensor& x) const;
  Tensor resize_heads(const Tensor& x, int64_t from, int64_t to) const;
  Tensor run_block(const Block& block, const Tensor& x, const Tensor& rotation) const;
  Tensor merge(const Mlp& merger, const Tensor& x) const;

  Context& ctx_;
  nn::Loader loader_;
  const Config& config_;
  int64_t padded_head_dim_;
  nn::Linear patch_layer_;
  Tensor learned_positions_;  ///< on the host
  std::vector<Block> blocks_;
  Mlp merger_;
  std::vector<Mlp> deepstack_mergers_;
};

}  // namespace halfbyte::models::qwen_vl
