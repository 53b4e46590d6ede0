// DeepSeek, and others under the quant_method "fp8": FP8 in blocks, and MXFP4 whose codes are declared I8. Read only.
#include "io/dialects/dialects.h"

namespace halfbyte::io::deepseek {

void read_config(const Json& config, Declarations& declared) {
  read_fp8_block(config["weight_block_size"], declared);
  append_strings(config["modules_to_not_convert"], declared.exclusions);
  append_strings(config["ignored_layers"], declared.exclusions);
}

Claim claim(const TensorFiles& files, const std::string& tensor) {
  const std::optional<std::string> name = strip_suffix(tensor, {".weight_scale_inv", ".scale"});
  if (!name) return std::nullopt;
  // Many dense modules have a parameter called `scale`.
  const bool surely_a_block_scale = !tensor.ends_with(".scale") || files.entry(tensor).dtype == DType::e8m0;
  if (!surely_a_block_scale && !holds_codes(files.find(*name + ".weight"))) return std::nullopt;
  // Despite its name, `weight_scale_inv` multiplies.
  return StoredLayer{.name = *name,
                     .info = {.dialect = Dialect::deepseek},
                     .codes = *name + ".weight",
                     .block_scales = tensor,
                     .input_scale = *name + ".input_scale",
                     .bias = *name + ".bias"};
}

}  // namespace halfbyte::io::deepseek
