#pragma once

#include <string>
#include <vector>

#include "io/safetensors.h"
#include "models/h3/model.h"

namespace halfbyte::models::h3 {

/// The outputs of a block's layer that one pair of factors adapts.
struct LoraTarget {
  int64_t block;
  size_t layer;  ///< in `kBlockLayers`
  RowRun rows;

  std::string module() const;
};

/// Each of the four layers of each of these blocks, whole.
std::vector<LoraTarget> whole_layers(const Reader& model, int64_t first_block, int64_t end_block);

/// Throws for active LoRAs, 8-bit attention, or layers that have no backward pass. It reads only headers.
void require_trainable(const Model& model);

/// A LoRA in training, which the model runs with for as long as it lives. Its f32 factors and their gradients are on
/// the host, each set in one vector. The device has a copy of the factors in the activations' dtype, and f32 sums that
/// backward passes add to.
class TrainedLora {
 public:
  /// The factors start as zeros. The update of a layer is alpha / rank * B A.
  TrainedLora(Model& model, std::vector<LoraTarget> targets, int64_t rank, double alpha);
  ~TrainedLora();
  TrainedLora(const TrainedLora&) = delete;
  TrainedLora& operator=(const TrainedLora&) = delete;

  const std::vector<LoraTarget>& targets() const { return targets_; }
  const Tensor& values() const { return values_; }
  const Tensor& gradients() const { return gradients_; }
  /// One target's part of `all`, which is laid out as `values` is.
  nn::LowRank factors(const Tensor& all, size_t target) const;
  /// A, then B, of each target in turn.
  std::vector<Tensor> split(const Tensor& all) const;

  /// Puts the factors back into a model whose LoRAs were dropped.
  void attach();
  /// Makes the model run with the present `values`.
  void send_values();
  /// Where backward passes add, for each block of the model.
  const std::vector<BlockGradients>& sums() const { return sums_; }
  /// Moves the sums to `gradients`, and clears them.
  void collect_gradients();

  /// Each writes one file whole or not at all. ComfyUI takes one pair for a layer, so several are stacked.
  void save_for_comfyui(const std::string& path, const io::Metadata& metadata) const;
  void save_for_diffusers(const std::string& path, io::Metadata metadata) const;

 private:
  /// The targets of one layer, which run as one LoRA.
  struct Layer {
    std::vector<size_t> targets;
    nn::Lora lora{};
    nn::LoraGradient sums{};
  };

  std::vector<nn::LowRank> factors_of(const Layer& layer, const Tensor& all) const;
  /// Calls `visit(a factor in all, its place in down or up)` for each factor of the layer.
  template <class Visit>
  void for_each_factor(const Layer& layer, const Tensor& all, const Tensor& down, const Tensor& up,
                       const Visit& visit) const;
  void make_layers();

  Model& model_;
  std::vector<LoraTarget> targets_;
  int64_t rank_;
  double alpha_;
  std::vector<int64_t> offsets_;  ///< of each target in `values_`
  Tensor values_;
  Tensor gradients_;
  std::vector<Layer> layers_;
  std::vector<BlockGradients> sums_;
};

}  // namespace halfbyte::models::h3
