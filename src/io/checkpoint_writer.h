#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "io/byte_order.h"
#include "io/staging.h"
#include "io/stored_layer.h"

namespace halfbyte::io {

/// Names and orders the tensors of a layer to be written; nothing if `dialect` cannot hold it. The caller has set the
/// name, the `info`'s format, sizes and flags, and, for 8-bit codes, their type, blocks and `part_rows`.
std::optional<StoredLayer> plan_layer(Dialect dialect, StoredLayer layer);

struct CheckpointPlan {
  Dialect dialect = Dialect::plain;
  std::vector<StoredLayer> layers{};   ///< from `plan_layer`
  std::vector<TensorEntry> tensors{};  ///< all others, with the layers' biases, `pre_quant_scale`s and rotations
  Json config{};                       ///< gets its `quantization_config` here; may be null
  Metadata metadata{};
  bool single_file = false;  ///< the path names a file, and no config is written
  std::string stem = "model";
  int64_t shard_bytes = 4'000'000'000;
};

/// Writes a checkpoint piece by piece, from any threads. It appears whole on `publish` or not at all, and never
/// replaces anything but an empty folder.
class CheckpointWriter {
 public:
  /// A band of rows begins at a multiple of this.
  static constexpr int64_t kBandRows = kSwizzleRows;

  CheckpointWriter(const std::string& path, const CheckpointPlan& plan);

  /// As `SafetensorsWriter::write`.
  void write(std::string_view name, const Tensor& piece, int64_t begin = 0) const;
  /// Row-major codes (FP4: low nibble first) and block scales, with one row of scales for each row of codes.
  void write_band(const StoredLayer& layer, int64_t expert, int64_t begin, const Tensor& codes,
                  const Tensor& block_scales) const;
  /// Multipliers: one for each of the layer's `part_rows`, and the input's if the layer has one.
  void write_scales(const StoredLayer& layer, int64_t expert, std::vector<float> part_scales, float input_scale) const;
  /// Copies the contents of `source` into the folder, under the relative `name`.
  void copy_file(const std::string& source, const std::string& name) const;

  int64_t tensor_count() const { return static_cast<int64_t>(shard_of_.size()); }
  /// Of the safetensors files.
  int64_t bytes() const;
  void publish(Flush flush = Flush::yes);
  /// The same, but throws instead if the names, shapes and configs are such as a reader would refuse.
  void publish_if_readable();

 private:
  void add_shard(const std::string& path, const std::vector<TensorEntry>& entries, const Metadata& metadata);
  void add_shards(const CheckpointPlan& plan, std::vector<TensorEntry> entries);
  void write_json(const std::string& name, const Json& json) const;
  void write_configs(const CheckpointPlan& plan) const;
  void write_block_scales(const StoredLayer& layer, int64_t expert, int64_t begin, const Tensor& scales) const;

  std::optional<Staging> folder_;  ///< before the shards, so that it is removed after them
  std::vector<std::unique_ptr<SafetensorsWriter>> shards_;
  std::map<std::string, SafetensorsWriter*, std::less<>> shard_of_;
};

}  // namespace halfbyte::io
