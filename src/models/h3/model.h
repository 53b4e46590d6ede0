#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "models/h3/adapter.h"
#include "models/h3/block.h"
#include "models/h3/reader.h"
#include "models/h3/schedule.h"
#include "nn/loader.h"

namespace halfbyte::models::h3 {

/// A denoiser's weights on one context, under the active adapters. Opening reads only headers.
///
/// The blocks live in a weight store. All else is small or is needed once a run, so it is read from the checkpoint
/// into the context's arena when asked for, and leaves with its last copy.
class Model {
 public:
  Model(Context& ctx, const io::Checkpoint& checkpoint, std::optional<QkvOrder> qkv_order = {});
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  Context& context() const { return ctx_; }
  const Reader& reader() const { return reader_; }
  const Config& config() const { return reader_.config(); }
  const nn::WeightStore& store() const { return *store_; }
  /// A bound on the memory of each block's `BlockLayers`.
  std::vector<int64_t> block_bytes() const;
  /// The recipes of the blocks loaded so far.
  const std::vector<Recipe>& recipes() const { return recipes_; }

  const std::vector<ActiveAdapter>& adapters() const { return adapters_; }
  void set_adapters(std::vector<ActiveAdapter> adapters);
  Updates updates(std::string_view module) const;
  /// True if the checkpoint or an active adapter has FastH3's gates.
  bool has_gates() const { return config().has_gates || gates_adapter().adapter; }
  /// The same for the block with this prefix; the refiner's have none.
  bool has_gate(std::string_view prefix) const { return prefix.starts_with("blocks.") && has_gates(); }
  /// In each of an active adapter's PDD banks, or 0.
  int64_t bank_heads() const;
  /// The reader's, but also of the gates that an adapter brings.
  Module module(std::string_view name) const;
  std::vector<io::LayerInfo> infos(std::string_view name) const;
  /// A bound on the device memory of all blocks' norms and LoRAs; and what they hold now.
  int64_t param_bytes() const;
  int64_t param_bytes_held() const { return param_bytes_held_; }

  /// Loads every block, the first `resident` to stay on the device, so that a step allocates nothing.
  void place(int64_t resident, const Poll& poll = {});
  /// That of the last whole `place`, unless the blocks have been unloaded since.
  std::optional<int64_t> resident_blocks() const { return resident_blocks_; }
  /// Gives back the blocks' memory. They are read again when they are next needed.
  void unload();
  /// Good for work queued before the next call. `next` is the block that will be asked for then, if that is known.
  Block block(int64_t index, int64_t next = -1);

  /// Runs one of `kBlockLayers` with `lora`, which is on the device and may change, in place of the adapters' own.
  void set_lora(int64_t index, size_t layer, const nn::Lora& lora);
  /// Undoes `set_lora`.
  void drop_loras();

  /// These are in the arena.
  Block refiner_block(int64_t index) const;
  /// If an adapter has made the layer a bank, `shares` gives each head's share in the blend.
  nn::Linear layer(std::string_view name, const std::vector<double>& shares = {}) const;
  Tensor gain(std::string_view name) const;
  /// A bound on what `layer` takes from the arena.
  int64_t layer_bytes(std::string_view name) const;

 private:
  DType dtype_of(const Module& module) const { return module.runs_in_f32() ? DType::f32 : ctx_.dtype(); }
  /// The active adapter with whole gates; empty if there is none.
  ActiveAdapter gates_adapter() const;
  void make_store();
  int64_t weight_bytes(std::string_view name) const;
  std::vector<LinearWeights> read_weights(std::string_view name, const std::vector<double>& shares = {}) const;
  int64_t lora_bytes(std::string_view name) const;
  Tensor read_gain(std::string_view name) const;
  nn::Lora read_lora(std::string_view name) const;
  BlockLayers read_layers(const std::string& prefix) const;
  BlockParams read_params(const std::string& prefix) const;
  std::unique_ptr<nn::Weights> load_block(int64_t index);
  void load_params(int64_t begin, int64_t end);
  BlockParams& params(int64_t index);

  Context& ctx_;
  Reader reader_;
  nn::Loader loader_;
  std::vector<ActiveAdapter> adapters_;
  std::unique_ptr<nn::WeightStore> store_;
  std::vector<std::optional<BlockParams>> params_;
  int64_t param_bytes_held_ = 0;
  std::optional<int64_t> resident_blocks_;
  std::vector<Recipe> recipes_;
};

}  // namespace halfbyte::models::h3
