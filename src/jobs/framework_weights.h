// Weights for other frameworks: read under their names, or taken from their loaders, and handed over packed.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "formats/linear_weights.h"
#include "io/checkpoint.h"
#include "jobs/run.h"

namespace halfbyte::models::deepseek_v4 {
class TransformersNames;
}

namespace halfbyte::models::h3 {
class Reader;
}

namespace halfbyte::jobs {

/// A layer on the host, in the form that `nn::FlatLinear` runs.
struct PackedLayer {
  Tensor bytes;
  Tensor bias;  ///< f32, or absent
};

/// A checkpoint under the names that transformers or diffusers gives its modules. An H3 denoiser of any layout has
/// diffusers' names and order of rows. DeepSeek-V4's experts are layers, such as "mlp.experts.7.up_proj".
class FrameworkWeights {
 public:
  /// The precision is w4a16 unless `choices` say otherwise. Their device only picks the recipe of w4a8.
  FrameworkWeights(const std::string& path, const Choices& choices);

  const io::Checkpoint& checkpoint() const { return checkpoint_; }
  /// The arguments of diffusers' H3 transformer, or null for another model. Throws unless the denoiser is whole.
  Json h3_config() const;
  /// Absent unless the model is a pruned H3.
  Tensor h3_time_table() const;
  Tensor h3_rope_frequencies() const;

  bool has_layer(const std::string& name) const;
  /// True for a layer that is more than a floating-point matrix.
  bool is_packed(const std::string& name) const;
  /// Layers that read the same input as one, or the share of `rank` in their outputs or inputs.
  PackedLayer packed(const std::vector<std::string>& names, const io::LayerRequest& request, Rank rank = {},
                     bool splits_inputs = false);
  /// A tensor of no packed layer, read-only and in its stored type; absent if there is none.
  Tensor tensor(const std::string& name, const Shape& expected);
  /// Throws if a tensor that matters was never read.
  void require_all_used() const;

 private:
  /// Part `index` of the H3 module `name`.
  struct H3Part {
    std::string name;
    int64_t index;
  };

  std::optional<H3Part> find_h3(const std::string& name) const;
  std::string stored_name(const std::string& name) const;
  LinearWeights layer(const std::string& name, const io::LayerRequest& request);

  io::Checkpoint checkpoint_;
  Context ctx_;
  std::string root_;
  std::shared_ptr<const models::deepseek_v4::TransformersNames> deepseek_;
  std::shared_ptr<const models::h3::Reader> h3_;
  std::string last_read_;  ///< the H3 module in `last_parts_`, so that q, k and v take one reading
  std::vector<LinearWeights> last_parts_;
};

/// One FP4 projection as a framework's loader holds it, on the host.
struct LoadedProjection {
  std::string name;        ///< for errors
  Tensor codes;            ///< u8 [rows, cols / 2], the even column in the low nibble
  Tensor block_scales;     ///< bytes [rows, cols / block]
  float global_scale = 1;  ///< NVFP4's multiplier
  Tensor pre_quant_scale{};
  PairRotation rotation{};
};

/// The bytes of `nn::FlatLinear` for projections that read one input. Refuses what `Checkpoint::linear` would.
Tensor pack_projections(Format format, const std::vector<LoadedProjection>& projections, const Choices& choices);

}  // namespace halfbyte::jobs
