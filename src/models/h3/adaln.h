// AdaLN depends on time alone, so a schedule's vectors can be made before its first step. They are computed in f32.
#pragma once

#include <vector>

#include "models/h3/model.h"

namespace halfbyte::models::h3 {

/// AdaLN's input at some timesteps.
struct TimeFeatures {
  std::vector<float> timesteps;
  Tensor features;  ///< f32 [timesteps, time_width], on the device
};

/// time_embedder(t), or for a pruned model the row of its table at t: f32 [timesteps, width] on the device.
Tensor time_embedding(const Model& model, const std::vector<float>& timesteps);

/// silu(time_embedder(t)), through `kTimeBasis` if there is one; or for a pruned model the row of its table at t.
TimeFeatures time_features(const Model& model, const std::vector<float>& timesteps);

/// A `BlockInputs::adaln` for block `index`: [`kTags` * timesteps, 6 * hidden] in the context's dtype.
Tensor block_adaln(const Model& model, int64_t index, const TimeFeatures& time);

/// The vectors of all blocks and of the final layer by timestep. They wait on the host, as each call
/// needs few of them.
class AdalnCache {
 public:
  /// The tables of one model call, on the device.
  struct Step {
    Tensor blocks{};  ///< [blocks, `kTags` * timesteps, 6 * hidden]
    Tensor final{};   ///< f32 [timesteps, 2 * hidden]: shift, then scale
    /// In place of `blocks` when a soft mask gives a call so many timesteps that they would take gigabytes.
    TimeFeatures time{};

    Tensor of_block(const Model& model, int64_t index) const;
  };

  AdalnCache() = default;
  /// `timesteps` are distinct and ascending.
  AdalnCache(const Model& model, const std::vector<float>& timesteps, const Poll& poll);

  bool has(const std::vector<float>& timesteps) const;
  /// Uploads the tables if it `has` them, and otherwise computes them on the device.
  Step tables(const Model& model, const std::vector<float>& timesteps) const;

 private:
  std::vector<float> timesteps_;
  Tensor blocks_;  ///< [timesteps, blocks, 18 * hidden]
  Tensor final_;
};

}  // namespace halfbyte::models::h3
