#pragma once

#include <map>

#include "models/h3/layout.h"

namespace halfbyte::models::h3 {

/// A checkpoint of any layout, read under the original names, with banded QKV and fc1 as [gate; value].
/// It may be partial. Results are on the host; `nn::Loader` takes the same tensors to a device.
class Reader {
 public:
  /// Checks the shape of every tensor that is there, and refuses one that belongs to no module.
  Reader(io::Checkpoint checkpoint, std::optional<QkvOrder> chosen_order);

  const io::Checkpoint& checkpoint() const { return checkpoint_; }
  const Layout& layout() const { return layout_; }
  const Config& config() const { return layout_.config; }
  const std::map<std::string, Module, std::less<>>& modules() const { return modules_; }
  /// Throws for a name that no H3 model of these sizes has.
  const Module& module(std::string_view name) const;

  /// The checkpoint's names for `module`, without ".weight".
  std::vector<std::string> stored_names(const Module& module) const { return layout_.stored_names(module); }
  nn::TensorTable tensors(const Module& module) const { return tensors_of(module, layout_); }
  bool has(const Module& module) const;
  /// Throws, naming what is missing, unless the checkpoint holds a whole denoiser.
  void require_whole() const;

  /// One entry for each stored layer that `name` is made of.
  std::vector<io::LayerInfo> infos(std::string_view name) const;
  /// A bound on the memory of that layer as an `nn::Linear`.
  int64_t bytes(std::string_view name) const;
  std::vector<LinearWeights> linear(std::string_view name, ThreadPool& threads) const;
  Tensor gain(std::string_view name) const;
  /// f32 [rows, time_width]; only for a pruned model.
  Tensor time_table() const;
  std::vector<float> rope_frequencies() const;

  /// Any tensor by its original name, such as "blocks.0.mlp.fc1.weight", dequantised to f32.
  Tensor dense(std::string_view name, ThreadPool& threads) const;

 private:
  void refuse_unknown_tensors() const;

  io::Checkpoint checkpoint_;
  Layout layout_;
  std::map<std::string, Module, std::less<>> modules_;
};

}  // namespace halfbyte::models::h3
