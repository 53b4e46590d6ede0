// compressed-tensors, as llm-compressor writes it: codes in `weight_packed`, and global scales that divide.
#include <algorithm>
#include <array>

#include "io/dialects/dialects.h"

namespace halfbyte::io::compressed_tensors {
namespace {

constexpr std::array<std::string_view, 8> kFormats{
    "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "float-quantized",
    "int-quantized",        "naive-quantized",      "mixed-precision", "dense"};

void check_format(const Json& format) {
  if (format.is_null()) return;
  require(format.string() != "pack-quantized", format.where(),
          ": pack-quantized is INT4, not FP4, and is not supported");
  require(std::ranges::count(kFormats, format.string()) > 0, format.where(), ": '", format.string(),
          "' is not a supported format");
}

void read_group(const Json& group, Declarations& declared) {
  if (!group.is_object()) return;  // a preset's name with a list of targets
  check_format(group["format"]);
  const Json& weights = group["weights"];
  require(weights["type"].string_or("float") != "int" || weights["num_bits"].integer_or(8) == 8, weights.where(),
          ": INT", weights["num_bits"].dump(), " weights are not supported");
  if (weights["block_structure"].is_array()) read_fp8_block(weights["block_structure"], declared);
  if (weights["num_bits"].integer_or(0) == 4) declared.group_size = weights["group_size"].integer_or(0);
}

Json arguments(const StoredLayer& layer, const char* strategy, Json dynamic) {
  const Format format = layer.info.format;
  Json result = Json::Object{{"num_bits", is_fp4(format) ? 4 : 8},
                             {"type", format == Format::int8 ? "int" : "float"},
                             {"symmetric", true},
                             {"strategy", strategy},
                             {"dynamic", std::move(dynamic)}};
  if (layer.is_microscaled()) {
    result.set("group_size", layer.block_cols);
    result.set("scale_dtype", format == Format::nvfp4 ? "torch.float8_e4m3fn" : "torch.uint8");
  }
  return result;
}

Json weight_arguments(const StoredLayer& layer) {
  if (layer.is_microscaled())
    return arguments(layer, layer.info.format == Format::nvfp4 ? "tensor_group" : "group", false);
  if (layer.block_cols == 0) return arguments(layer, layer.part_rows.size() > 1 ? "channel" : "tensor", false);
  Json result = arguments(layer, "block", false);
  result.set("block_structure", Json::Array{layer.block_rows, layer.block_cols});
  return result;
}

Json input_arguments(const StoredLayer& layer) {
  if (!layer.info.has_input_scale) return {};
  return layer.info.format == Format::nvfp4 ? arguments(layer, "tensor_group", "local")
                                            : arguments(layer, "tensor", false);
}

Json describe_layer(const StoredLayer& layer) {
  constexpr std::array kByFormat{"nvfp4-pack-quantized", "mxfp4-pack-quantized", "float-quantized", "mxfp8-quantized",
                                 "int-quantized"};
  return Json::Object{{"weights", weight_arguments(layer)},
                      {"input_activations", input_arguments(layer)},
                      {"output_activations", {}},
                      {"format", kByFormat.at(static_cast<size_t>(layer.info.format))}};
}

}  // namespace

void read_config(const Json& config, Declarations& declared) {
  check_format(config["format"]);
  const Json& sparsity = config["sparsity_config"]["format"];
  require(sparsity.string_or("dense") == "dense", sparsity.where(), ": sparse storage is not supported");
  append_strings(config["ignore"], declared.exclusions);
  if (config["config_groups"].is_null()) return;
  for (const auto& [name, group] : config["config_groups"].object()) read_group(group, declared);
}

Claim claim(const TensorFiles& files, const std::string& tensor) {
  const std::optional<std::string> name = strip_suffix(tensor, {".weight_packed", ".weight_global_scale"});
  if (!name) return std::nullopt;
  if (files.has(*name + ".weight_global_scale") && files.has(*name + ".weight_scale_2")) {
    files.refuse(*name + ".weight_global_scale", " (a divisor) and ", *name,
                 ".weight_scale_2 (a multiplier) are both present, but a layer has one global scale. A conversion "
                 "may have been left half done");
  }
  return StoredLayer{.name = *name,
                     .info = {.dialect = Dialect::compressed_tensors},
                     .codes = *name + ".weight_packed",
                     .block_scales = *name + ".weight_scale",
                     .global_scales = *name + ".weight_global_scale",
                     .input_scale = *name + ".input_global_scale",
                     .bias = *name + ".bias",
                     .reciprocal = true};
}

bool spell(StoredLayer& layer) {
  // MX formats take their activation scales from each input, and have no place for a stored one.
  if (layer.info.format == Format::mxfp4 || layer.info.format == Format::mxfp8) layer.info.has_input_scale = false;
  modelopt::spell_shared(layer);
  if (is_fp4(layer.info.format)) layer.codes = layer.name + ".weight_packed";
  if (layer.info.format == Format::nvfp4) {
    layer.global_scales = layer.name + ".weight_global_scale";
    if (layer.info.has_input_scale) layer.input_scale = layer.name + ".input_global_scale";
    layer.reciprocal = true;
    if (layer.part_rows.size() > 1) return false;
  }
  return layer.info.rotation_group == 0 && !layer.info.has_pre_quant_scale && layer.code_dtype != DType::e5m2;
}

Json write_config(const WrittenLayers& layers) {
  std::vector<Scheme> schemes = group_by_scheme(layers, describe_layer);
  Json format = schemes.at(0).description["format"];
  Json groups;
  for (size_t index = 0; index < schemes.size(); ++index) {
    Json& group = schemes[index].description;
    group.set("targets", schemes.size() == 1 ? Json::Array{"Linear"} : schemes[index].layers);
    if (group["format"].string() != format.string()) format = "mixed-precision";
    groups.set(cat("group_", index), group);
  }
  return Json::Object{{"quant_method", "compressed-tensors"},
                      {"format", format},
                      {"quantization_status", "compressed"},
                      {"config_groups", groups},
                      {"ignore", Json::Array(layers.dense.begin(), layers.dense.end())},
                      {"kv_cache_scheme", {}}};
}

}  // namespace halfbyte::io::compressed_tensors
