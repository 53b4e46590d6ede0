#pragma once

#include <cstdint>
#include <vector>

#include "io/checkpoint.h"
#include "models/language_model.h"
#include "models/qwen/config.h"
#include "nn/linear.h"

namespace halfbyte::models::qwen {

struct AttentionWeights {
  Tensor norm;
  nn::Linear qkv;
  Tensor q_norm;  ///< absent in Llama, as is `k_norm`
  Tensor k_norm;
  nn::Linear out;
};

struct MlpWeights {
  Tensor norm;
  nn::Linear gate_up;
  nn::Linear down;
};

struct LayerWeights {
  AttentionWeights attention;
  MlpWeights mlp;
};

/// A whole model on its device. Norms' gains are f32.
struct Weights {
  QuantMatrix embedding;
  std::vector<LayerWeights> layers;
  Tensor norm;
  nn::Linear head;
  int64_t bytes = 0;            ///< a tied head counts once
  std::vector<Recipe> recipes;  ///< of every linear layer

  /// Moves each layer to the context's device as it is read. A tensor that is missing, misshapen or left over is an
  /// error.
  static Weights load(Context& ctx, const io::Checkpoint& checkpoint, const Config& config,
                      const LoadProgress& progress);
  /// Layer `index` alone, with an embedding of one row of zeros and no head.
  static Weights load_layer(Context& ctx, const io::Checkpoint& checkpoint, const Config& config, int64_t index);
};

}  // namespace halfbyte::models::qwen
