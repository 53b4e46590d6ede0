// ParoQuant's MXFP4: Quark's tensors, and beside them a rotation for each layer that has a `theta`.
#include <algorithm>

#include "io/dialects/dialects.h"
#include "io/rotations.h"

namespace halfbyte::io::paroquant {
namespace {

constexpr int kBits = 4;

[[noreturn]] void refuse_variant(const std::string& path, const std::string& where, const std::string& variant) {
  fail(where, ": ParoQuant in ", variant, " is not supported, only in MXFP4. Its rotations carry over, so convert the ",
       "model that it was made from: halfbyte convert BASE_MODEL -o DIR --to paro-mxfp4 --rotations ", path);
}

}  // namespace

void refuse_other_variants(const std::string& path, const Json& config, std::string_view method) {
  if (!method.starts_with("paroquant") || method == kMethod) return;
  const std::string variant = method == "paroquant"         ? cat("INT", config["bits"].integer_or(kBits))
                              : method == "paroquant_mxfp6" ? "MXFP6"
                                                            : "another format";
  refuse_variant(path, config.where(), cat(variant, " (quant_method '", method, "')"));
}

void refuse_other_variants(const TensorFiles& files) {
  for (const std::string& tensor : files.names()) {
    const std::optional<std::string> layer = strip_suffix(tensor, {".pairs"});
    if (!layer) continue;
    if (files.has(*layer + ".qweight")) refuse_variant(files.path(), files.where(*layer + ".qweight"), "INT4");
    const TensorEntry* codes = files.find(*layer + ".weight");
    const Shape& pairs = files.entry(tensor).shape;
    const bool has_six_bits = holds_codes(codes) && codes->shape.size() == 2 && pairs.size() == 2 && codes->bytes > 0 &&
                              pairs[1] % 4 == 0 && codes->shape[1] == pairs[1] / 4 * 3;
    if (has_six_bits) refuse_variant(files.path(), files.where(codes->name), "MXFP6");
  }
}

void check_group_size(const Json& config) {
  const Json& size = config["group_size"];
  require(size.integer_or(kRotationGroup) == kRotationGroup, size.where(), " is ", size.dump(),
          ", but only ParoQuant's groups of ", kRotationGroup, " channels are supported");
}

void read_config(const Json& config, Declarations& declared) {
  check_group_size(config);
  const auto expect = [&](std::string_view key, const Json& value) {
    require(config[key].is_null() || config[key].dump() == value.dump(), config[key].where(), " is ",
            config[key].dump(), ", but ", kMethod, " has ", value.dump());
  };
  expect("bits", kBits);
  expect("format", "mxfp4");
  expect("mxfp4_block", kMxBlock);
  declared.rotation_rounds = config["krot"].integer_or(kMostRotationRounds);
  require(declared.rotation_rounds >= 1 && declared.rotation_rounds <= kMostRotationRounds, config["krot"].where(),
          " is ", declared.rotation_rounds, ", but a rotation has 1 to ", kMostRotationRounds, " rounds");
}

void attach_rotation(const TensorFiles& files, StoredLayer& layer) {
  const std::vector<std::string> names = rotation_tensors(layer.name);
  const auto present = std::ranges::find_if(names, [&](const std::string& name) { return files.has(name); });
  if (present == names.end()) return;
  if (layer.info.format != Format::mxfp4 || layer.info.experts > 0 || !layer.pre_quant_scale.empty()) {
    files.refuse(*present, " belongs to a ParoQuant rotation, which needs one MXFP4 matrix with no pre_quant_scale, ",
                 "but ", layer.codes, " is ", layer.format_name(), " ", files.entry(layer.codes).shape,
                 layer.pre_quant_scale.empty() ? "" : " and has one");
  }
  layer.info.rotation_rounds = measure_rotation(files, layer.name, layer.stored_cols);
  layer.info.dialect = Dialect::paroquant;
  layer.others.insert(layer.others.end(), names.begin(), names.end());
}

bool spell(StoredLayer& layer) {
  modelopt::spell_shared(layer);
  return layer.info.format == Format::mxfp4 && !layer.info.has_pre_quant_scale;
}

Json write_config(const WrittenLayers& layers) {
  int64_t rounds = 0;
  for (const StoredLayer* layer : layers.quantised) rounds = std::max(rounds, layer->info.rotation_rounds);
  return Json::Object{{"quant_method", kMethod},
                      {"format", "mxfp4"},
                      {"bits", kBits},
                      {"group_size", kRotationGroup},
                      {"krot", rounds > 0 ? rounds : kMostRotationRounds}};
}

}  // namespace halfbyte::io::paroquant
