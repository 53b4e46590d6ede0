// AMD Quark: ModelOpt's names and byte order, but NVFP4's activation scale is `input_scale_2`.
#include "io/dialects/dialects.h"

namespace halfbyte::io::quark {
namespace {

void check_stage(const Json& stage) {
  const std::string dtype = stage["dtype"].string_or("");
  require(dtype != "mx", stage.where(), ": the dtype 'mx' (blocks of 17 bytes) is not supported");
  require(!dtype.starts_with("fp6"), stage.where(), ": FP6 ('", dtype, "') is not supported");
  require(dtype.empty() || dtype == "fp4" || dtype == "int8" || dtype.starts_with("fp8") || dtype.ends_with("float16"),
          stage.where(), ": the dtype '", dtype, "' is not supported");
}

void check_scheme(const Json& scheme) {
  const Json& weight = scheme["weight"];
  if (!weight.is_array()) {
    check_stage(weight);
    return;
  }
  for (const Json& stage : weight.array()) check_stage(stage);
}

Json stage(const char* dtype, const char* scheme, const char* observer, bool dynamic) {
  const std::string_view name = scheme;
  return Json::Object{{"dtype", dtype},
                      {"qscheme", scheme},
                      {"ch_axis", name == "per_tensor" ? Json() : Json(name == "per_group" ? -1 : 0)},
                      {"group_size", {}},
                      {"symmetric", true},
                      {"round_method", "half_even"},
                      {"scale_type", "float"},
                      {"observer_cls", observer},
                      {"is_scale_quant", false},
                      {"is_dynamic", dynamic}};
}

Json fp4_stages(Format format, bool dynamic) {
  Json blocks = stage("fp4", "per_group", "PerBlockMXObserver", dynamic);
  blocks.set("group_size", block_cols_of(format));
  blocks.set("scale_format", format == Format::mxfp4 ? "e8m0" : "float32");
  if (format == Format::mxfp4) {
    blocks.set("scale_calculation_mode", "even");
    return blocks;
  }
  Json scales = stage("fp8_e4m3", "per_tensor", "PerTensorMinMaxObserver", false);
  scales.set("is_scale_quant", true);
  return Json::Array{blocks, scales};
}

Json eight_bit_stage(const StoredLayer& layer, bool per_row) {
  const char* fp8 = layer.code_dtype == DType::e5m2 ? "fp8_e5m2" : "fp8_e4m3";
  return stage(layer.info.format == Format::int8 ? "int8" : fp8, per_row ? "per_channel" : "per_tensor",
               per_row ? "PerChannelMinMaxObserver" : "PerTensorMinMaxObserver", false);
}

Json describe_layer(const StoredLayer& layer) {
  const Format format = layer.info.format;
  Json input;
  if (format == Format::mxfp4 || layer.info.has_input_scale) {
    input = is_fp4(format) ? fp4_stages(format, true) : eight_bit_stage(layer, false);
  }
  return Json::Object{
      {"weight", is_fp4(format) ? fp4_stages(format, false) : eight_bit_stage(layer, layer.part_rows.size() > 1)},
      {"input_tensors", input},
      {"output_tensors", {}},
      {"bias", {}},
      {"target_device", {}}};
}

}  // namespace

void read_config(const Json& config, Declarations& declared) {
  check_scheme(config["global_quant_config"]);
  for (const std::string_view key : {"layer_quant_config", "layer_type_quant_config"}) {
    if (config[key].is_null()) continue;
    for (const auto& [pattern, scheme] : config[key].object()) check_scheme(scheme);
  }
  const Json& storage = config["export"]["weight_format"];
  require(storage.string_or("real_quantized") == "real_quantized", storage.where(), " is ", storage.dump(),
          ", but only real_quantized is supported");
  append_strings(config["exclude"], declared.exclusions);
}

bool spell(StoredLayer& layer) {
  modelopt::spell_shared(layer);
  if (layer.info.format == Format::nvfp4 && layer.info.has_input_scale) layer.input_scale += "_2";
  const bool eight_bit_blocks = !is_fp4(layer.info.format) && layer.block_cols != 0;
  return layer.info.rotation_group == 0 && !layer.info.has_pre_quant_scale && !eight_bit_blocks;
}

Json write_config(const WrittenLayers& layers) {
  const std::vector<Scheme> schemes = group_by_scheme(layers, describe_layer);
  Json::Object overrides;
  for (size_t index = 1; index < schemes.size(); ++index) {
    for (const Json& name : schemes[index].layers) overrides.emplace_back(name.string(), schemes[index].description);
  }
  return Json::Object{{"quant_method", "quark"},
                      {"quant_mode", "eager_mode"},
                      {"algo_config", {}},
                      {"exclude", Json::Array(layers.dense.begin(), layers.dense.end())},
                      {"global_quant_config", schemes.at(0).description},
                      {"layer_quant_config", overrides},
                      {"layer_type_quant_config", Json::Object{}},
                      {"kv_cache_quant_config", Json::Object{}},
                      {"export", Json::Object{{"kv_cache_group", Json::Array{}},
                                              {"min_kv_scale", 0.0},
                                              {"pack_method", "reorder"},
                                              {"weight_format", "real_quantized"},
                                              {"weight_merge_groups", {}}}}};
}

}  // namespace halfbyte::io::quark
