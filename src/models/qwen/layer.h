#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "io/checkpoint.h"
#include "models/qwen/config.h"
#include "models/qwen/mixer.h"

namespace halfbyte::models::qwen {

class Reader;

/// One decoder layer: a mixer and a SwiGLU MLP, each behind a norm and added to the residual stream.
class Layer {
 public:
  /// Reads "`root`layers.`index`.*". The layer is on the host until `move_to`.
  Layer(Context& ctx, const io::Checkpoint& checkpoint, const Config& config, const std::string& root, int64_t index);
  /// Layer `index` from a reader of its prefix.
  Layer(const Reader& reader, const Config& config, int64_t index);

  /// The residual stream after the layer, for the wanted rows of h; absent if there are none.
  Tensor forward(Context& ctx, const Tensor& h, const LayerInputs& inputs, const nn::Probe& probe) const;

  /// Every tensor, for moving or streaming the layer.
  std::vector<Tensor*> tensors();
  void move_to(Device device);
  int64_t bytes();
  /// Those of each linear layer, with repeats.
  std::vector<Recipe> recipes();

 private:
  WeightList weights();

  float eps_;
  Tensor mixer_norm_;
  std::unique_ptr<Mixer> mixer_;
  Tensor mlp_norm_;
  nn::Linear gate_up_;
  nn::Linear down_;
};

}  // namespace halfbyte::models::qwen
