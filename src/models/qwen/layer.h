#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "models/qwen/config.h"
#include "nn/loader.h"
#include "nn/moe.h"
#include "nn/probe.h"

namespace halfbyte::models::qwen {

/// What a layer needs of one step beside its input.
struct LayerInputs {
  Tensor rotation;        ///< a `HeadTransform::rotation`
  TokenPositions places;  ///< the positions order the tokens; they need not be those that `rotation` was made from
  int64_t wanted;         ///< how many of the last tokens need a result; the others only fill the cache
  KvCache past{};         ///< of an attention layer
  DeltaNetState state{};  ///< of a delta net

  Tensor wanted_rows(const Tensor& all) const { return all.slice_rows(all.rows() - wanted, all.rows()); }
};

/// The half of a layer that carries information from token to token.
class Mixer {
 public:
  virtual ~Mixer() = default;

  /// h + mixer(x) for the wanted tokens, or nothing if there are none. All tokens enter the cache.
  virtual Tensor add_to(Context& ctx, const Tensor& h, const RowSource& x, const LayerInputs& inputs,
                        const nn::Probe& probe) const = 0;
};

// Each `loader` below stands under "layers.N.".

/// The weights that `ops::delta_net` takes, on the host.
DeltaNetWeights read_delta_rule(const nn::Loader& loader, const Config& config);

/// One decoder layer: a mixer and a SwiGLU MLP or a mixture of experts, each behind a norm and added to the residual
/// stream.
class Layer {
 public:
  /// Routed experts stream through `experts`, if it is given.
  Layer(const nn::Loader& loader, const Config& config, int64_t index,
        const std::shared_ptr<nn::ExpertCache>& experts = {});

  /// The residual stream after the layer, for the wanted tokens of h; absent if there are none.
  Tensor forward(Context& ctx, const Tensor& h, const LayerInputs& inputs, const nn::Probe& probe) const;

 private:
  float eps_;
  Tensor mixer_norm_;
  std::unique_ptr<Mixer> mixer_;
  Tensor mlp_norm_;
  nn::Linear gate_up_;
  nn::Linear down_;
  std::optional<nn::Moe> moe_;  ///< in place of those two
};

}  // namespace halfbyte::models::qwen
