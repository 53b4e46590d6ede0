// MLX: the usual codes declared as U32, and `scales` as U8. Its NVFP4 has no global scale. Read only.
#include "io/dialects/dialects.h"

namespace halfbyte::io::mlx {
namespace {

void check_mode(const Json& settings) {
  const std::string mode = settings["mode"].string_or("affine");
  require(mode != "affine", settings.where(), " has no quant_method, and describes MLX's affine INT",
          settings["bits"].dump(), ", which is not FP4 and is not supported");
  require(mode == "mxfp4" || mode == "nvfp4" || mode == "mxfp8", settings["mode"].where(), " is '", mode,
          "', but the modes of MLX that are supported are mxfp4, nvfp4 and mxfp8");
}

}  // namespace

bool is_config(const Json& config) {
  return config.is_object() && config["quant_method"].is_null() && config["bits"].is_number();
}

// Single layers may have modes of their own, which their tensors show.
void read_config(const Json& config, Declarations& /*declared*/) { check_mode(config); }

Claim claim(const TensorFiles& files, const std::string& tensor) {
  const std::optional<std::string> name = strip_suffix(tensor, {".scales"});
  const TensorEntry* codes = name ? files.find(*name + ".weight") : nullptr;
  if (!name || codes == nullptr || codes->type != "U32") return std::nullopt;
  return StoredLayer{.name = *name,
                     .info = {.dialect = Dialect::mlx},
                     .codes = codes->name,
                     .block_scales = tensor,
                     .bias = *name + ".bias"};
}

void measure(const TensorFiles& files, StoredLayer& layer) {
  const TensorEntry& scales = files.entry(layer.block_scales);
  if (scales.type != "U8")
    files.refuse(scales.name, " is ", describe(scales), ", as MLX's affine integers have; they are not supported");
  const int64_t row_bytes = 4 * layer.stored_cols;
  for (const Format format : {Format::mxfp4, Format::nvfp4, Format::mxfp8}) {
    layer.info.format = format;
    layer.code_dtype = is_fp4(format) ? DType::u8 : DType::e4m3;
    layer.stored_cols = is_fp4(format) ? 2 * row_bytes : row_bytes;
    layer.block_cols = block_cols_of(format);
    if (layer.stored_cols % layer.block_cols == 0 && scales.shape == layer.stacked(layer.block_scale_shape())) return;
  }
  files.refuse(scales.name, " has the shape ", scales.shape, ", which fits none of mxfp4, nvfp4 and mxfp8, as ",
               layer.codes, " is ", describe(files.entry(layer.codes)));
}

}  // namespace halfbyte::io::mlx
