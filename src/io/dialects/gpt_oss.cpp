// gpt-oss: stacks of MXFP4 experts, with each block of 16 bytes on an axis of its own.
#include "io/dialects/dialects.h"

namespace halfbyte::io::gpt_oss {

void read_config(const Json& config, Declarations& declared) {
  append_strings(config["modules_to_not_convert"], declared.exclusions);
}

Claim claim(const TensorFiles& files, const std::string& tensor) {
  const std::optional<std::string> name = strip_suffix(tensor, {"_blocks", "_scales", ".blocks", ".scales"});
  const TensorEntry& entry = files.entry(tensor);
  if (!name || !(holds_codes(&entry) || entry.dtype == DType::e8m0)) return std::nullopt;
  // transformers has `gate_up_proj_blocks` and `gate_up_proj_bias`; OpenAI has `mlp1_weight.blocks` and `mlp1_bias`.
  const std::string stem = tensor.substr(0, name->size() + 1);
  const std::string bias = strip_suffix(*name, {"_weight"}).value_or(*name) + "_bias";
  return StoredLayer{.name = *name,
                     .info = {.dialect = Dialect::gpt_oss},
                     .codes = stem + "blocks",
                     .block_scales = stem + "scales",
                     .bias = files.has(bias) ? bias : *name + ".bias"};
}

Claim claim_dense(const TensorFiles& files, const std::string& tensor) {
  if (!strip_suffix(tensor, {"experts.gate_up_proj", "experts.down_proj"})) return std::nullopt;
  const TensorEntry& entry = files.entry(tensor);
  const TensorEntry* bias = files.find(tensor + "_bias");
  if (bias == nullptr || entry.shape.size() != 3 || entry.bytes == 0 || !is_wide_float(entry)) return std::nullopt;
  if (bias->shape != Shape{entry.shape[0], entry.shape[2]}) return std::nullopt;
  return StoredLayer{.name = tensor, .codes = tensor, .bias = bias->name, .transposed = true};
}

bool spell(StoredLayer& layer) {
  layer.codes = layer.name + "_blocks";
  layer.block_scales = layer.name + "_scales";
  if (layer.info.has_bias) layer.bias = layer.name + "_bias";
  return layer.info.format == Format::mxfp4 && layer.info.experts > 0 && !layer.info.has_pre_quant_scale;
}

Json write_config(const WrittenLayers& layers) {
  return Json::Object{{"quant_method", "mxfp4"},
                      {"modules_to_not_convert", Json::Array(layers.dense.begin(), layers.dense.end())}};
}

}  // namespace halfbyte::io::gpt_oss
