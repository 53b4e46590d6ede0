#pragma once

#include <map>

#include "models/h3/layout.h"
#include "nn/linear.h"

namespace halfbyte::models::h3 {

/// A checkpoint of any layout, read under the original names, with banded QKV and fc1 as [gate; value].
/// It may be partial. Results are on the host.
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
  std::vector<std::string> stored_names(const Module& module) const;
  bool has(const Module& module) const;
  /// Throws, naming what is missing, unless the checkpoint holds a whole denoiser.
  void require_whole() const;

  /// One entry for each stored layer that `name` is made of.
  std::vector<io::LayerInfo> infos(std::string_view name) const;
  /// A bound on the memory of that layer as an `nn::Linear`.
  int64_t bytes(std::string_view name) const;
  std::vector<LinearWeights> linear(std::string_view name, ThreadPool& threads) const;
  /// The same as a layer on the context's device; on a GPU, in the arena.
  nn::Linear load(Context& ctx, std::string_view name) const;
  Tensor gain(std::string_view name) const;
  /// f32 [rows, time_width]; only for a pruned model.
  Tensor time_table() const;
  std::vector<float> rope_frequencies() const;

  /// Any tensor by its original name, such as "blocks.0.mlp.fc1.weight", dequantised to f32.
  Tensor dense(std::string_view name, ThreadPool& threads) const;

 private:
  void check_shapes(const Module& module) const;
  void refuse_strangers() const;

  io::Checkpoint checkpoint_;
  Layout layout_;
  std::map<std::string, Module, std::less<>> modules_;
};

/// The rows of `tensor` in the order of `runs`; `tensor` itself if there are none or it is absent.
Tensor reorder_rows(const Tensor& tensor, const std::vector<RowRun>& runs);
/// Likewise a host layer's outputs.
LinearWeights reordered(LinearWeights layer, const std::vector<RowRun>& runs, ThreadPool& threads);

}  // namespace halfbyte::models::h3
