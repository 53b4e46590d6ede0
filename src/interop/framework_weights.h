// Weights for other frameworks: read under their names, or taken from their loaders, and handed over packed.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "formats/linear_weights.h"
#include "interop/flat_linear.h"
#include "models/family.h"
#include "runtime/options.h"

namespace halfbyte::interop {

struct PackedLayer {
  FlatLinear::Flat flat;
  Tensor bias;  ///< f32, or absent
};

/// A checkpoint under the names that transformers or diffusers gives its modules, and in their order of rows. Each
/// expert is a layer, such as "mlp.experts.7.up_proj".
class FrameworkWeights {
 public:
  /// The precision is w4a16 unless `asked` says otherwise. Its device only picks the recipe of w4a8.
  FrameworkWeights(const std::string& path, const LoadOptions& asked);

  const io::Checkpoint& checkpoint() const { return checkpoint_; }
  /// `Family::framework_config`, or null if config.json says it all.
  Json model_config() const;

  /// Lets the tensor or layer that the files call `stored` answer to `name`, unless the family has given that name.
  void alias(const std::string& name, const std::string& stored);

  /// From here on, plain layers of `least_weights` or more come on the GPU that was asked for, in order with its
  /// default stream. Other tensors of that size may come as views of the files. False if there is no such GPU.
  bool use_gpu(int64_t least_weights);
  /// After that, the quick way for a result on the host to `target`, in order with the same stream.
  void upload(const Tensor& source, const Tensor& target);

  bool has_layer(const std::string& name) const;
  /// True for a layer that is more than a floating-point matrix.
  bool is_packed(const std::string& name) const;
  /// Layers that read the same input as one, or the share of `rank` in their outputs or inputs.
  PackedLayer packed(const std::vector<std::string>& names, const io::LayerRequest& request, Rank rank = {},
                     bool splits_inputs = false);
  /// A tensor of no packed layer, read-only and in its stored type; absent if there is none.
  Tensor tensor(const std::string& name, const Shape& expected);
  /// Throws if a tensor that matters was never read, or if the files have changed.
  void require_all_used() const;

 private:
  const nn::TensorSpec* find(const std::string& name) const;
  std::string stored_name(const std::string& name) const;
  LinearWeights layer(const std::string& name, const io::LayerRequest& request);
  /// Absent unless the tensor is large, and needs no work.
  Tensor view(const std::string& stored, const Shape& expected);
  /// Nothing if the layers need work on the host.
  std::optional<LinearWeights> layer_on_gpu(const std::vector<std::string>& names, const io::LayerRequest& request);

  io::Checkpoint checkpoint_;
  const models::Family* family_;  ///< null for a model that cannot run natively
  Context ctx_;
  std::string root_;
  std::map<std::string, nn::TensorSpec> table_;      ///< `Family::framework_tensors`
  std::pair<std::string, LinearWeights> last_read_;  ///< so that q, k and v of one stored layer take one reading
  LoadOptions asked_;
  std::optional<Context> gpu_;
  int64_t least_gpu_weights_ = 0;
  std::pair<std::string, LinearWeights> last_uploaded_;
  std::set<std::string, std::less<>> uploaded_;  ///< tensors that the checkpoint does not count as used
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

/// The bytes of `FlatLinear` for projections that read one input. Refuses what `Checkpoint::linear` would.
Tensor pack_projections(Format format, const std::vector<LoadedProjection>& projections, const LoadOptions& asked);

}  // namespace halfbyte::interop
