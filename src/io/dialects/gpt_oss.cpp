// gpt-oss: stacks of MXFP4 experts, with each block of 16 bytes on an axis of its own. Read only.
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

}  // namespace halfbyte::io::gpt_oss
