#pragma once

#include <cstdint>
#include <vector>

#include "models/language_model.h"
#include "models/qwen/adapters.h"
#include "models/qwen/layer.h"

namespace halfbyte::models::qwen {

/// A whole model on its device.
struct Weights {
  QuantMatrix embedding;
  std::vector<Layer> layers;
  Tensor norm;
  nn::Linear head;
  int64_t bytes = 0;            ///< a tied head counts once
  std::vector<Recipe> recipes;  ///< of every linear layer

  /// Moves each layer to the context's device as it is read. A tensor that is missing, misshapen or left over is an
  /// error.
  static Weights load(Context& ctx, const io::Checkpoint& checkpoint, const Config& config, const Progress& progress,
                      Adapters* adapters = nullptr);
  /// Layer `index` alone, with an embedding of one row of zeros and no head.
  static Weights load_layer(Context& ctx, const io::Checkpoint& checkpoint, const Config& config, int64_t index);
};

}  // namespace halfbyte::models::qwen
