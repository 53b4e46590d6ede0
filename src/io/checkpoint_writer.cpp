#include "io/checkpoint_writer.h"

#include <algorithm>
#include <cmath>

#include "io/dialects/dialects.h"
#include "io/mapped_file.h"
#include "io/side_files.h"
#include "io/survey.h"

namespace halfbyte::io {
namespace {

Shape scalar_shape(const StoredLayer& layer) {
  return layer.info.dialect == Dialect::compressed_tensors ? Shape{1} : Shape{};
}

Shape global_scale_shape(const StoredLayer& layer) {
  const auto parts = std::ssize(layer.part_rows);
  if (parts == 1) return scalar_shape(layer);
  const bool is_vector = layer.info.format == Format::nvfp4 || layer.info.dialect == Dialect::modelopt ||
                         layer.info.dialect == Dialect::quark;
  return is_vector ? Shape{parts} : Shape{parts, 1};
}

TensorEntry block_scale_entry(const StoredLayer& layer) {
  Shape shape = layer.block_scale_shape();
  DType dtype = layer.info.format == Format::nvfp4 ? DType::e4m3 : DType::u8;
  if (!layer.is_microscaled()) {
    dtype = DType::f32;
    if (layer.info.dialect == Dialect::modelopt) shape = {shape[0], 1, shape[1], 1};
  }
  return TensorEntry::of(layer.block_scales, dtype, layer.stacked(shape));
}

void add_entries(const StoredLayer& layer, std::vector<TensorEntry>& entries) {
  const Shape shape = layer.info.dialect == Dialect::gpt_oss
                          ? Shape{layer.stored_rows, layer.blocks_per_row(), kMxBlock / 2}
                          : Shape{layer.stored_rows, layer.row_bytes()};
  entries.push_back(TensorEntry::of(layer.codes, layer.code_dtype, layer.stacked(shape)));
  if (!layer.block_scales.empty()) entries.push_back(block_scale_entry(layer));
  if (!layer.global_scales.empty()) {
    entries.push_back(TensorEntry::of(layer.global_scales, DType::f32, layer.stacked(global_scale_shape(layer))));
  }
  if (!layer.input_scale.empty()) {
    entries.push_back(TensorEntry::of(layer.input_scale, DType::f32, layer.stacked(scalar_shape(layer))));
  }
  if (layer.info.dialect == Dialect::comfy) {
    entries.push_back(TensorEntry::of(layer.others.at(0), DType::u8, {std::ssize(comfy::write_marker(layer))}));
  }
}

// Tensors of one module stay in one shard, as some readers load a shard at a time.
std::vector<std::vector<TensorEntry>> split_into_shards(std::vector<TensorEntry> entries, int64_t shard_bytes) {
  const auto module_of = [](const TensorEntry& entry) { return entry.name.substr(0, entry.name.rfind('.')); };
  std::ranges::sort(entries, {}, &TensorEntry::name);
  std::vector<std::vector<TensorEntry>> shards(1);
  int64_t filled = 0;
  for (const TensorEntry& entry : entries) {
    if (filled >= shard_bytes && module_of(entry) != module_of(shards.back().back())) {
      shards.emplace_back();
      filled = 0;
    }
    shards.back().push_back(entry);
    filled += entry.bytes;
  }
  return shards;
}

std::string five_digits(size_t number) { return std::to_string(100'000 + number).substr(1); }

WrittenLayers list_layers(const CheckpointPlan& plan) {
  WrittenLayers layers;
  for (const StoredLayer& layer : plan.layers) layers.quantised.push_back(&layer);
  for (const TensorEntry& entry : plan.tensors) {
    const std::optional<std::string> name = strip_suffix(entry.name, {".weight"});
    if (name && entry.shape.size() == 2) layers.dense.push_back(*name);
  }
  // A tied head is a linear layer with no tensor of its own.
  if (std::ranges::count(plan.layers, "lm_head", &StoredLayer::name) + std::ranges::count(layers.dense, "lm_head") ==
      0) {
    layers.dense.emplace_back("lm_head");
  }
  return layers;
}

// 1 / (1 / x) is not always x, but often a neighbour of 1 / x does lead back to it.
float divisor_for(float multiplier) {
  if (multiplier == 0) return 1;
  const float nearest = 1 / multiplier;
  for (const float divisor : {nearest, std::nextafter(nearest, 0.0F), std::nextafter(nearest, INFINITY)}) {
    if (1 / divisor == multiplier) return divisor;
  }
  return nearest;
}

}  // namespace

std::optional<StoredLayer> plan_layer(Dialect dialect, StoredLayer layer) {
  layer.info.dialect = dialect;
  layer.stored_rows = layer.info.rows;
  layer.stored_cols = layer.info.cols;
  if (layer.is_microscaled()) layer.block_cols = block_cols_of(layer.info.format);
  if (layer.is_microscaled() && layer.info.cols % layer.block_cols != 0) return std::nullopt;
  if (layer.part_rows.empty() && (layer.info.format == Format::nvfp4 || layer.block_cols == 0)) {
    layer.part_rows = {layer.info.rows};
  }
  const auto spell = dialect == Dialect::modelopt             ? modelopt::spell
                     : dialect == Dialect::compressed_tensors ? compressed_tensors::spell
                     : dialect == Dialect::comfy              ? comfy::spell
                     : dialect == Dialect::quark              ? quark::spell
                     : dialect == Dialect::paroquant          ? paroquant::spell
                     : dialect == Dialect::gpt_oss            ? gpt_oss::spell
                                                              : nullptr;
  HB_ASSERT(spell != nullptr && layer.info.format != Format::dense);
  return spell(layer) ? std::optional(layer) : std::nullopt;
}

CheckpointWriter::CheckpointWriter(const std::string& path, const CheckpointPlan& plan) {
  std::vector<TensorEntry> entries = plan.tensors;
  for (const StoredLayer& layer : plan.layers) add_entries(layer, entries);
  if (plan.single_file) {
    require_absent(path);
    add_shard(path, entries, plan.metadata);
  } else {
    folder_.emplace(path, Staging::Kind::folder);
    int64_t total_bytes = 0;
    for (const TensorEntry& entry : entries) total_bytes += entry.bytes;
    folder_->require_room(total_bytes);
    add_shards(plan, std::move(entries));
    write_configs(plan);
  }
  for (const StoredLayer& layer : plan.layers) {
    if (plan.dialect != Dialect::comfy) break;
    const std::string marker = comfy::write_marker(layer);
    write(layer.others.at(0), Tensor::wrap(marker.data(), {std::ssize(marker)}, DType::u8, Device::cpu(), {}));
  }
}

void CheckpointWriter::add_shard(const std::string& path, const std::vector<TensorEntry>& entries,
                                 const Metadata& metadata) {
  shards_.push_back(std::make_unique<SafetensorsWriter>(path, entries, metadata));
  for (const TensorEntry& entry : entries) {
    require(shard_of_.emplace(entry.name, shards_.back().get()).second, "cannot write two tensors named ", entry.name);
  }
}

void CheckpointWriter::add_shards(const CheckpointPlan& plan, std::vector<TensorEntry> entries) {
  const auto shards =
      split_into_shards(std::move(entries), plan.dialect == Dialect::comfy ? INT64_MAX : plan.shard_bytes);
  Json::Object weight_map;
  int64_t total_bytes = 0;
  for (size_t index = 0; index < shards.size(); ++index) {
    const std::string count = cat("-", five_digits(index + 1), "-of-", five_digits(shards.size()));
    const std::string name = cat(plan.stem, shards.size() > 1 ? count : "", ".safetensors");
    add_shard(cat(folder_->path(), "/", name), shards[index], plan.metadata);
    for (const TensorEntry& entry : shards[index]) {
      weight_map.emplace_back(entry.name, name);
      total_bytes += entry.bytes;
    }
  }
  if (shards.size() == 1) return;
  write_json(plan.stem + ".safetensors.index.json",
             Json::Object{{"metadata", Json::Object{{"total_size", total_bytes}}}, {"weight_map", weight_map}});
}

void CheckpointWriter::write_json(const std::string& name, const Json& json) const {
  write_text_file(cat(folder_->path(), "/", name), dump_config(json));
}

void CheckpointWriter::write_configs(const CheckpointPlan& plan) const {
  Json config = plan.config;
  // Layers of this dialect come as plain tensors, which the caller has described.
  if (plan.dialect != Dialect::deepseek) config.erase("quantization_config");
  config.erase("compression_config");
  config.erase("quantization");  // MLX's
  if (Json text = config["text_config"]; text.is_object()) {
    text.erase("quantization_config");
    config.set("text_config", text);
  }
  if (!plan.layers.empty()) {
    const WrittenLayers layers = list_layers(plan);
    if (plan.dialect == Dialect::modelopt) {
      write_json("hf_quant_config.json", modelopt::write_sidecar(layers));
      if (!config.is_null()) config.set("quantization_config", modelopt::write_config(layers));
    } else if (plan.dialect != Dialect::comfy) {
      const auto describe = plan.dialect == Dialect::quark       ? quark::write_config
                            : plan.dialect == Dialect::paroquant ? paroquant::write_config
                            : plan.dialect == Dialect::gpt_oss   ? gpt_oss::write_config
                                                                 : compressed_tensors::write_config;
      config.set("quantization_config", describe(layers));
    }
  }
  if (!config.is_null()) write_json("config.json", config);
}

void CheckpointWriter::write(std::string_view name, const Tensor& piece, int64_t begin) const {
  const auto found = shard_of_.find(name);
  HB_ASSERT(found != shard_of_.end());
  found->second->write(name, piece, begin);
}

void CheckpointWriter::write_band(const StoredLayer& layer, int64_t expert, int64_t begin, const Tensor& codes,
                                  const Tensor& block_scales) const {
  const int64_t end = begin + codes.rows();
  HB_ASSERT(begin % kBandRows == 0 && (end % kBandRows == 0 || end == layer.info.rows));
  Tensor ordered = codes;
  if (layer.high_nibble_first) {
    ordered = codes.clone();
    swap_nibbles(ordered.data<uint8_t>(), ordered.bytes());
  }
  const int64_t first_row = expert * layer.stored_rows;
  write(layer.codes, ordered, (first_row + begin) * layer.row_bytes());
  if (end == layer.info.rows) {
    write(layer.codes, Tensor::zeros({layer.stored_rows - end, layer.row_bytes()}, DType::u8),
          (first_row + end) * layer.row_bytes());
  }
  if (layer.block_cols != 0) write_block_scales(layer, expert, begin, block_scales);
}

void CheckpointWriter::write_block_scales(const StoredLayer& layer, int64_t expert, int64_t begin,
                                          const Tensor& scales) const {
  const Shape shape = layer.block_scale_shape();
  const int64_t first_row = expert * shape[0];
  if (layer.is_microscaled()) {
    write(layer.block_scales, layer.swizzled ? swizzle(scales) : scales, (first_row + begin) * shape[1]);
    return;
  }
  for (int64_t row = round_up(begin, layer.block_rows); row < begin + scales.rows(); row += layer.block_rows) {
    const Tensor one = scales.slice_rows(row - begin, row - begin + 1);
    write(layer.block_scales, one, (first_row + row / layer.block_rows) * one.bytes());
  }
}

void CheckpointWriter::write_scales(const StoredLayer& layer, int64_t expert, std::vector<float> part_scales,
                                    float input_scale) const {
  const auto put = [&](const std::string& name, std::vector<float> scales) {
    if (name.empty()) return;
    if (layer.reciprocal) std::ranges::transform(scales, scales.begin(), divisor_for);
    const Tensor values = Tensor::from(scales);
    write(name, values, expert * values.bytes());
  };
  put(layer.global_scales, std::move(part_scales));
  put(layer.input_scale, {input_scale});
}

void CheckpointWriter::copy_file(const std::string& source, const std::string& name) const {
  HB_ASSERT(folder_.has_value());
  const MappedFile file(source);
  write_text_file(cat(folder_->path(), "/", name), file.contents());
  file.require_unchanged();
}

int64_t CheckpointWriter::bytes() const {
  int64_t total = 0;
  for (const auto& shard : shards_) total += shard->file_bytes();
  return total;
}

void CheckpointWriter::publish(Flush flush) {
  for (const auto& shard : shards_) shard->publish(flush, Replace::no);
  if (folder_) folder_->publish();
}

void CheckpointWriter::publish_if_readable() {
  if (folder_) {
    for (const auto& shard : shards_) shard->publish();
  }
  try {
    const TensorFiles files(folder_ ? folder_->path() : shards_[0]->hidden_path());
    // A single file speaks for itself, whatever config lies beside it.
    Declarations declared = folder_ ? read_declarations(files) : Declarations();
    if (!folder_) comfy::read_markers(files, declared);
    survey(files, declared, Layout::automatic);
  } catch (const Error& error) {
    fail("nothing was written, because the result would not open: ", error.what());
  }
  folder_ ? folder_->publish() : shards_[0]->publish(Flush::yes, Replace::no);
}

}  // namespace halfbyte::io
