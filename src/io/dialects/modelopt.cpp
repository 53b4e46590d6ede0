// NVIDIA Model Optimizer: low nibble first, row-major block scales, and a global scale that multiplies.
#include <algorithm>
#include <array>

#include "io/dialects/dialects.h"

namespace halfbyte::io::modelopt {
namespace {

constexpr std::array<std::string_view, 15> kAlgorithms{
    "NVFP4", "W4A16_NVFP4", "NVFP4_AWQ", "W4A8_NVFP4_FP8",      "W4A8_MXFP4_FP8",  "W4A16_MXFP4",
    "MXFP4", "FP8",         "FP8_PB_WO", "W8A8_SQ_PER_CHANNEL", "MIXED_PRECISION", "FP8_PER_CHANNEL_PER_TOKEN",
    "MXFP8", "W8A16",       "NO_QUANT"};

void check_algorithm(const Json& algorithm) {
  if (algorithm.is_null()) return;
  std::string name = algorithm.string();
  std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::toupper(letter); });
  require(name != "W4A16_AWQ" && name != "W4A8_AWQ", algorithm.where(), ": ", name,
          " is INT4, not FP4, and is not supported");
  require(name != "NVFP4_SVD", algorithm.where(), ": NVFP4_SVD adds a low-rank branch, which is not supported");
  require(std::ranges::count(kAlgorithms, name) > 0, algorithm.where(), ": '", algorithm.string(),
          "' is not a supported algorithm");
}

const char* algorithm_of(const StoredLayer& layer) {
  switch (layer.info.format) {
    case Format::nvfp4:
      if (layer.info.has_pre_quant_scale) return "NVFP4_AWQ";
      return layer.info.has_input_scale ? "NVFP4" : "W4A16_NVFP4";
    case Format::mxfp4:
      return "W4A8_MXFP4_FP8";
    case Format::mxfp8:
      return "MXFP8";
    case Format::int8:
      return "W8A16";
    default:
      if (layer.block_cols != 0) return "FP8_PB_WO";
      return layer.part_rows.size() > 1 ? "FP8_PER_CHANNEL_PER_TOKEN" : "FP8";
  }
}

Json describe_layer(const StoredLayer& layer) {
  Json scheme = Json::Object{{"quant_algo", algorithm_of(layer)}};
  if (layer.block_cols != 0) scheme.set("group_size", layer.block_cols);
  return scheme;
}

// In an AWQ file most layers have had their vector folded away, and are plain NVFP4 under the same name.
bool is_awq(const std::vector<Scheme>& schemes) {
  const auto count = [&](std::string_view part) {
    return std::ranges::count_if(schemes, [&](const Scheme& scheme) {
      return scheme.description["quant_algo"].string().find(part) != std::string::npos;
    });
  };
  return count("AWQ") > 0 && count("NVFP4") == std::ssize(schemes);
}

Json describe_layers(const WrittenLayers& layers) {
  const std::vector<Scheme> schemes = group_by_scheme(layers, describe_layer);
  if (is_awq(schemes)) {
    return Json::Object{
        {"quant_algo", "NVFP4_AWQ"}, {"group_size", kNvfp4Block}, {"has_zero_point", false}, {"pre_quant_scale", true}};
  }
  if (schemes.size() == 1) return schemes[0].description;
  Json::Object by_layer;
  for (const StoredLayer* layer : layers.quantised) by_layer.emplace_back(layer->name, describe_layer(*layer));
  return Json::Object{{"quant_algo", "MIXED_PRECISION"}, {"quantized_layers", by_layer}};
}

// Readers choose their loader by this name.
Json producer() { return Json::Object{{"name", "modelopt"}, {"version", "halfbyte-" HALFBYTE_VERSION}}; }

}  // namespace

void read_config(const Json& config, Declarations& declared) {
  const Json& settings = config["quantization"].is_null() ? config : config["quantization"];
  check_algorithm(settings["quant_algo"]);
  if (!settings["quantized_layers"].is_null()) {
    for (const auto& [layer, scheme] : settings["quantized_layers"].object()) check_algorithm(scheme["quant_algo"]);
  }
  if (settings["group_size"].is_number()) declared.group_size = settings["group_size"].integer();
  declared.swapped_nibbles |= settings["swap_weight_nibbles"].boolean_or(false);
  append_strings(settings["exclude_modules"], declared.exclusions);
  append_strings(settings["ignore"], declared.exclusions);
}

Claim claim(const TensorFiles& files, const std::string& tensor) {
  std::optional<std::string> name =
      strip_suffix(tensor, {".weight_scale", ".weight_scale_2", ".scale_weight", ".comfy_quant"});
  if (!name) {
    // Files cast to FP8 as a whole also hold norms and convolutions, which are no layers.
    const TensorEntry& entry = files.entry(tensor);
    if (!holds_codes(&entry) || (is_fp8(entry) && entry.shape.size() != 2)) return std::nullopt;
    name = strip_suffix(tensor, {".weight"});
    if (!name) return std::nullopt;
  }
  const auto either = [&](std::string_view usual, std::string_view other) {
    return !files.has(cat(*name, usual)) && files.has(cat(*name, other)) ? cat(*name, other) : cat(*name, usual);
  };
  return StoredLayer{.name = *name,
                     .codes = *name + ".weight",
                     .block_scales = either(".weight_scale", ".scale_weight"),
                     .global_scales = *name + ".weight_scale_2",
                     .input_scale = files.has(*name + ".input_scale_2") ? *name + ".input_scale_2"
                                                                        : either(".input_scale", ".scale_input"),
                     .bias = *name + ".bias"};
}

Claim claim_stack(const TensorFiles& files, const std::string& tensor) {
  const std::optional<std::string> name = strip_suffix(tensor, {"_weight_scale", "_weight_scale_2"});
  if (!name || !files.has(*name)) return std::nullopt;
  return StoredLayer{.name = *name,
                     .info = {.dialect = Dialect::modelopt},
                     .codes = *name,
                     .block_scales = *name + "_weight_scale",
                     .global_scales = *name + "_weight_scale_2",
                     .input_scale = *name + "_input_scale",
                     .bias = *name + "_bias",
                     .transposed = true};
}

void spell_shared(StoredLayer& layer) {
  const bool two_levels = layer.info.format == Format::nvfp4;
  layer.codes = layer.name + ".weight";
  if (layer.block_cols != 0) layer.block_scales = layer.name + ".weight_scale";
  if (!layer.part_rows.empty()) layer.global_scales = layer.name + (two_levels ? ".weight_scale_2" : ".weight_scale");
  if (layer.info.has_input_scale) layer.input_scale = layer.name + ".input_scale";
  if (layer.info.has_bias) layer.bias = layer.name + ".bias";
  if (layer.info.has_pre_quant_scale) layer.pre_quant_scale = layer.name + ".pre_quant_scale";
}

bool spell(StoredLayer& layer) {
  spell_shared(layer);
  const bool usual_blocks = layer.block_rows == 128 && layer.block_cols == 128;
  if (layer.info.format == Format::fp8 && layer.block_cols != 0 && !usual_blocks) return false;
  return layer.info.rotation_group == 0 && layer.code_dtype != DType::e5m2;
}

Json write_config(const WrittenLayers& layers) {
  Json config = describe_layers(layers);
  config.set("ignore", Json::Array(layers.dense.begin(), layers.dense.end()));
  config.set("producer", producer());
  config.set("quant_method", "modelopt");
  return config;
}

Json write_sidecar(const WrittenLayers& layers) {
  Json settings = describe_layers(layers);
  settings.set("kv_cache_quant_algo", {});
  settings.set("exclude_modules", Json::Array(layers.dense.begin(), layers.dense.end()));
  return Json::Object{{"producer", producer()}, {"quantization", settings}};
}

}  // namespace halfbyte::io::modelopt
