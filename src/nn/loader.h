#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "core/progress.h"
#include "nn/direct_upload.h"
#include "nn/lora_set.h"
#include "nn/tensor_table.h"

namespace halfbyte::nn {

/// What a loader has put on the device.
struct Footprint {
  int64_t bytes = 0;
  std::set<Recipe> recipes{};
};

struct LoaderOptions {
  Storage storage = Storage::resident;
  LoraSet* loras = nullptr;  ///< added to the layers that they name
  Progress progress{};       ///< through the table
  bool quantizes = false;    ///< dense projections and experts go through `quantize_on_device`
};

/// Reads the tensors of a table from a checkpoint: `loader.under("layers.3.").linear("qkv")`. One that is missing or
/// misshapen is an error. Copies share their state, and must not outlive the context.
class Loader {
 public:
  Loader(Context& ctx, io::Checkpoint checkpoint, TensorTable table, LoaderOptions options = {});

  /// A loader that puts `prefix` before every name.
  Loader under(std::string_view prefix) const;
  Context& context() const;
  const io::Checkpoint& checkpoint() const;
  bool has(std::string_view name) const;
  const TensorSpec& spec(std::string_view name) const;
  const Footprint& footprint() const;
  bool quantizes() const;

  // On the device.

  /// A parameter, in f32.
  Tensor floats(std::string_view name) const { return place(read_floats(name)); }
  /// Layers or groups that read the same input, side by side, with their LoRAs.
  Linear linear_of(const std::vector<std::string_view>& names) const;
  Linear linear(std::string_view name) const { return linear_of({name}); }
  /// The table's entries with these roles. A tied head shares the embedding's memory.
  QuantMatrix embedding() const;
  Linear head() const;

  // On the host, for weights that the model changes before it places them.

  Tensor read_floats(std::string_view name) const;
  LinearWeights read_layer(std::string_view name) const;
  std::vector<LinearWeights> read_group(std::string_view name) const;
  /// A small layer as an f32 matrix, with its LoRAs merged in.
  Tensor read_dense(std::string_view name) const;
  /// The LoRAs' updates of a weight of this shape, which need not be in the table.
  std::vector<LowRank> take_loras(std::string_view name, const Shape& shape) const;

  // From the host to the device.

  /// What `LoaderOptions::quantizes` does to a projection.
  LinearWeights quantize_if_asked(LinearWeights layer) const;
  Tensor place(Tensor tensor) const;
  QuantMatrix place(QuantMatrix matrix) const;
  Linear place(Linear layer) const;
  /// Adds what has placed itself to the footprint.
  void count(const Footprint& more) const;

  /// Throws, naming them, if the checkpoint has tensors outside the table that `may_ignore` does not excuse.
  void require_no_others(const std::function<bool(std::string_view name)>& may_ignore) const;

 private:
  struct State;
  using Specs = std::vector<const TensorSpec*>;

  Specs group(std::string_view name) const;
  const TensorSpec& reach(const TensorSpec& spec) const;
  LinearWeights read(const TensorSpec& spec) const;
  /// By the fastest way: one matrix on the device, or else each layer on the host.
  std::vector<LinearWeights> fetch(const Specs& specs) const;
  void move_to_device(std::vector<Tensor*> tensors) const;
  Linear with_loras(Linear layer, const Specs& specs) const;

  std::shared_ptr<State> state_;
  std::string prefix_;
};

}  // namespace halfbyte::nn
