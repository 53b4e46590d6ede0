#include "io/layer_shapes.h"

#include <algorithm>

#include "io/dialects/dialects.h"

namespace halfbyte::io {
namespace {

bool is_one_byte_scale(const TensorEntry& entry) {
  return entry.type == "U8" || entry.dtype == DType::e4m3 || entry.dtype == DType::e8m0;
}

const TensorEntry& needed(const TensorFiles& files, const StoredLayer& layer, const std::string& name,
                          std::string_view role) {
  if (!files.has(name)) {
    files.refuse(name, " is missing: ", layer.codes, " is ", describe(files.entry(layer.codes)), " and needs ", role);
  }
  return files.entry(name);
}

// Leaves the last axis, in elements of the tensor's type, in `stored_cols`.
void measure_codes(const TensorFiles& files, StoredLayer& layer) {
  const TensorEntry& codes = files.entry(layer.codes);
  Shape shape = codes.shape;
  if (layer.info.dialect == Dialect::gpt_oss) {
    if (shape.size() < 3 || shape.back() != kMxBlock / 2) {
      files.refuse(layer.codes, " has the shape ", shape, ", but [experts, rows, blocks, 16] is needed");
    }
    shape.pop_back();
    shape.back() *= kMxBlock / 2;
  }
  if ((shape.size() != 2 && shape.size() != 3) || codes.bytes == 0) {
    files.refuse(layer.codes, " has the shape ", codes.shape, ", but a matrix or a stack of matrices is needed");
  }
  layer.info.experts = shape.size() == 3 ? shape[0] : 0;
  layer.stored_rows = shape[shape.size() - (layer.transposed ? 1 : 2)];
  layer.stored_cols = shape[shape.size() - (layer.transposed ? 2 : 1)];
  layer.code_dtype = codes.dtype.value_or(DType::u8);
}

Format fp4_format(const TensorFiles& files, const StoredLayer& layer, const TensorEntry& scales) {
  if (layer.global_scales.empty()) return Format::mxfp4;
  if (files.has(layer.global_scales)) return Format::nvfp4;
  const int64_t count = element_count(scales.shape) / layer.matrices();
  const int64_t codes = layer.stored_rows * layer.stored_cols;
  if (count * kMxBlock == codes) return Format::mxfp4;
  return count * kNvfp4Block >= codes || scales.dtype == DType::e4m3 ? Format::nvfp4 : Format::mxfp4;
}

void measure_fp4(const TensorFiles& files, StoredLayer& layer, const TensorEntry& scales) {
  if (!is_one_byte_scale(scales)) {
    files.refuse(scales.name, " is ", describe(scales),
                 ", but FP4 needs one-byte block scales: F8_E4M3, F8_E8M0 or U8");
  }
  layer.code_dtype = DType::u8;
  layer.stored_cols *= 2;
  layer.info.format = fp4_format(files, layer, scales);
  layer.block_cols = block_cols_of(layer.info.format);
  if (layer.stored_cols % layer.block_cols != 0) {
    files.refuse(layer.codes, " has the shape ", files.entry(layer.codes).shape, ", but the ", layer.stored_cols,
                 " codes of a row are not whole ", name_of(layer.info.format), " blocks of ", layer.block_cols);
  }
  if (layer.info.format == Format::nvfp4) {
    needed(files, layer, layer.global_scales, "a global scale, as it has a block scale for every 16 codes");
  } else {
    layer.global_scales.clear();
  }
}

void measure_eight_bit(const Declarations& declared, StoredLayer& layer, const TensorEntry& scales) {
  layer.info.format = layer.code_dtype == DType::i8 ? Format::int8 : Format::fp8;
  layer.global_scales.clear();
  if (layer.info.format == Format::fp8) {
    StoredLayer blocked = layer;
    blocked.block_rows = declared.fp8_block[0];
    blocked.block_cols = declared.fp8_block[1];
    const bool is_grid = scales.shape.size() >= layer.stacked({1, 1}).size() &&
                         squeezed(scales.shape) == squeezed(layer.stacked(blocked.block_scale_shape()));
    const bool is_mx_grid = blocked.block_rows == 1 && blocked.block_cols == kMxBlock;
    if (is_one_byte_scale(scales) && element_count(scales.shape) > 1 && (!is_grid || is_mx_grid)) {
      layer.info.format = Format::mxfp8;
      layer.block_cols = kMxBlock;
      return;
    }
    if (is_grid && (element_count(scales.shape) > layer.matrices() || is_one_byte_scale(scales))) {
      layer = blocked;
      return;
    }
  }
  std::swap(layer.global_scales, layer.block_scales);
}

void measure_packed_int(const TensorFiles& files, StoredLayer& layer) {
  const TensorEntry& codes = files.entry(layer.codes);
  const std::string_view format = name_of(layer.info.format);
  const int64_t bytes_of_16 = packed_row_bytes(layer.info.format, 16);
  if ((codes.dtype != DType::i8 && codes.type != "U8") || layer.info.experts > 0 ||
      layer.stored_cols % bytes_of_16 != 0) {
    files.refuse(layer.codes, " is ", describe(codes), ", but ", format, " needs one matrix of I8, with ", bytes_of_16,
                 " bytes for every 16 inputs");
  }
  layer.code_dtype = DType::u8;
  layer.stored_cols = layer.stored_cols / bytes_of_16 * 16;
  needed(files, layer, layer.global_scales, "a scale for each row");
  if (layer.block_cols != 0) {
    const TensorEntry& scales = needed(files, layer, layer.block_scales, "a scale for each group");
    const bool has_type = scales.type == "U8" || scales.dtype == DType::e4m3 || scales.dtype == DType::f32;
    if (!has_type || layer.stored_cols % layer.block_cols != 0 || scales.shape != layer.block_scale_shape()) {
      files.refuse(scales.name, " is ", describe(scales), ", but ", format, " with ", layer.stored_rows, " rows and ",
                   layer.stored_cols, " inputs in groups of ", layer.block_cols, " needs F8_E4M3 or F32 ",
                   layer.block_scale_shape());
    }
    if (scales.dtype == DType::f32) layer.group_scale_dtype = DType::f32;
  }
  if (!layer.codebook.empty() && files.entry(layer.codebook).shape != Shape{kCodebookLevels})
    files.refuse(layer.codebook, " is ", describe(files.entry(layer.codebook)), ", but int4 has 16 levels");
}

void check_block_scales(const TensorFiles& files, const StoredLayer& layer) {
  if (block_scales_fit(files, layer, layer.swizzled)) return;
  const TensorEntry& scales = files.entry(layer.block_scales);
  const char* hint = "";
  const bool has_layouts =
      layer.info.format != Format::mxfp4 && layer.block_scales.ends_with(".weight_scale") && !layer.reciprocal;
  if (has_layouts && block_scales_fit(files, layer, !layer.swizzled)) {
    hint = layer.swizzled ? ". That shape suggests row-major scales: try --layout modelopt"
                          : ". That shape suggests swizzled scales: try --layout comfy or --layout modelopt-swizzled";
  } else if (layer.info.format == Format::nvfp4 && scales.bytes * kMxBlock == layer.stored_rows * layer.stored_cols) {
    hint = ". One scale for 32 values suggests MXFP4, which has no global scale";
  }
  files.refuse(scales.name, " has the shape ", scales.shape, ", but ", name_of(layer.info.format), " with ",
               layer.stored_rows, " rows and ", layer.stored_cols, " inputs needs ",
               layer.stacked(layer.block_scale_shape()), hint);
}

// A fused attention matrix has fewer rows for keys and values than for queries when heads are grouped.
std::vector<int64_t> split_rows(const Declarations& declared, const StoredLayer& layer, int64_t parts) {
  const int64_t rows = layer.info.rows;
  const Json& config = declared.config["text_config"].is_null() ? declared.config : declared.config["text_config"];
  if (parts == 3 && layer.name.ends_with("qkv_proj")) {
    const int64_t heads = std::clamp<int64_t>(config["num_attention_heads"].integer_or(1), 1, rows);
    const int64_t kv_heads = std::clamp<int64_t>(config["num_key_value_heads"].integer_or(heads), 1, rows);
    const int64_t head = rows / (heads + 2 * kv_heads);
    if (head * (heads + 2 * kv_heads) == rows) return {heads * head, kv_heads * head, kv_heads * head};
  }
  if (parts == layer.stored_rows) return std::vector<int64_t>(static_cast<size_t>(parts), 1);
  return rows % parts == 0 ? std::vector<int64_t>(static_cast<size_t>(parts), rows / parts) : std::vector<int64_t>();
}

void divide_into_parts(const TensorFiles& files, const Declarations& declared, StoredLayer& layer) {
  const TensorEntry& scales = files.entry(layer.global_scales);
  const int64_t count = element_count(scales.shape);
  Shape shape = scales.shape;
  if (count > 1 && layer.info.experts > 0) {
    shape = shape[0] == layer.info.experts ? Shape(shape.begin() + 1, shape.end()) : Shape{0};
  }
  const int64_t parts = element_count(shape);
  if (parts > 0 && (shape.empty() || shape[0] == parts)) layer.part_rows = split_rows(declared, layer, parts);
  if (layer.part_rows.empty()) {
    files.refuse(scales.name, " has the shape ", scales.shape, ", which fits no layout of ", name_of(layer.info.format),
                 " with ", layer.info.rows, " rows and ", layer.info.cols,
                 " inputs: expected one scale, one for each row, or one for each equal part of the rows",
                 layer.info.format == Format::fp8 ? cat(", or one for each block of ", declared.fp8_block) : "");
  }
}

// The length of a vector that has one value for each row or column, which shows where padding begins.
int64_t true_length(const TensorFiles& files, const StoredLayer& layer, const std::string& name, int64_t stored) {
  const TensorEntry& entry = files.entry(name);
  const int64_t length = entry.shape.empty() ? 1 : entry.shape.back();
  const bool is_bias = name == layer.bias;
  const Shape expected = is_bias ? layer.stacked({length}) : Shape{length};
  if (squeezed(entry.shape) != squeezed(expected) || length > stored || length <= stored - layer.padded_to) {
    files.refuse(name, " has the shape ", entry.shape, ", but a layer with ", stored, is_bias ? " rows" : " inputs",
                 " needs ", is_bias ? layer.stacked({stored}) : Shape{stored});
  }
  return length;
}

void check_types(const TensorFiles& files, const StoredLayer& layer) {
  for (const std::string& name :
       {layer.global_scales, layer.codebook, layer.input_scale, layer.bias, layer.pre_quant_scale}) {
    const TensorEntry* entry = name.empty() ? nullptr : files.find(name);
    if (entry != nullptr && !is_wide_float(*entry) && !is_fp8(*entry) && entry->dtype != DType::e8m0) {
      files.refuse(name, " is ", describe(*entry), ", but a floating-point type is needed");
    }
  }
}

int64_t resident_bytes(const StoredLayer& layer) {
  const LayerInfo& info = layer.info;
  int64_t bytes = 4 * info.rows * (info.has_bias ? 2 : 1) + (info.has_pre_quant_scale ? 4 * info.cols : 0);
  if (layer.is_microscaled() && info.cols % layer.block_cols != 0) {
    bytes += 4 * info.rows * info.cols;
  } else if (is_fp4(info.format)) {
    const int64_t weights = round_up(info.rows, kTileRows) * round_up(info.cols, kTileCols);
    bytes += weights / 2 + weights / layer.block_cols + 4 * info.rows;
  } else if (is_packed_int(info.format)) {
    bytes += info.rows * (layer.row_bytes() + (info.format == Format::int4 ? 4 * kCodebookLevels : 0));
    bytes += info.rows * layer.blocks_per_row() * element_bytes(layer.group_scale_dtype);
  } else {
    bytes += info.rows * info.cols * std::min<int64_t>(element_bytes(layer.code_dtype), 4);
    bytes += info.rows * layer.blocks_per_row() * (layer.is_microscaled() ? 1 : 4);
  }
  // A scale for each channel, and in each round its number and its pair's cosine or sine.
  if (info.rotation_rounds > 0) bytes += info.cols * (4 + 5 * info.rotation_rounds);
  return bytes * layer.matrices();
}

}  // namespace

void measure(const TensorFiles& files, const Declarations& declared, StoredLayer& layer) {
  const TensorEntry* codes = files.find(layer.codes);
  if (codes == nullptr) files.refuse(layer.codes, " is missing, although the layer's scales or marker are there");
  layer.input_scale = if_present(files, layer.input_scale);
  layer.bias = if_present(files, layer.bias);
  layer.pre_quant_scale = if_present(files, layer.name + ".pre_quant_scale");
  measure_codes(files, layer);
  layer.info.rows = layer.stored_rows;
  if (layer.info.dialect == Dialect::mlx) {
    mlx::measure(files, layer);
  } else if (is_packed_int(layer.info.format)) {
    measure_packed_int(files, layer);
  } else if (is_wide_float(*codes)) {
    for (std::string* scale : {&layer.block_scales, &layer.global_scales}) {
      if (!scale->empty() && files.has(*scale)) {
        files.refuse(*scale, " is a quantised layer's scale, but ", layer.codes, " is ", describe(*codes));
      }
      scale->clear();
    }
  } else if (!holds_codes(codes)) {
    files.refuse(layer.codes, " is ", describe(*codes), ", which is not supported",
                 codes->dtype == DType::i32 ? ": INT4 is packed that way, and FP4 is not" : "");
  } else if (layer.block_scales.empty()) {
    layer.info.format = Format::fp8;
  } else {
    const TensorEntry& scales = needed(files, layer, layer.block_scales, "its scales");
    if (is_fp8(*codes) || (codes->dtype == DType::i8 && is_wide_float(scales))) {
      measure_eight_bit(declared, layer, scales);
    } else {
      measure_fp4(files, layer, scales);
    }
  }
  layer.info.cols = layer.stored_cols;
}

bool block_scales_fit(const TensorFiles& files, StoredLayer layer, bool swizzled) {
  layer.swizzled = swizzled;
  return files.entry(layer.block_scales).shape == layer.stacked(layer.block_scale_shape());
}

void complete(const TensorFiles& files, const Declarations& declared, StoredLayer& layer) {
  LayerInfo& info = layer.info;
  info.has_bias = !layer.bias.empty();
  info.has_pre_quant_scale = !layer.pre_quant_scale.empty();
  info.has_input_scale = !layer.input_scale.empty();
  check_types(files, layer);
  if (layer.is_microscaled()) check_block_scales(files, layer);
  // A dense layer's bias is checked on loading: a transposed matrix, as GPT-2 has, is no reason to refuse a file.
  if (info.has_bias && info.format != Format::dense)
    info.rows = true_length(files, layer, layer.bias, layer.stored_rows);
  if (info.has_pre_quant_scale) info.cols = true_length(files, layer, layer.pre_quant_scale, layer.stored_cols);
  if (!layer.global_scales.empty()) divide_into_parts(files, declared, layer);
  for (const std::string& name : layer.tensors()) info.stored_bytes += files.entry(name).bytes;
  info.resident_bytes = resident_bytes(layer);
}

}  // namespace halfbyte::io
