// What is particular to each dialect; one source file each.
//
//   read_config    takes what matters from a `quantization_config`, and refuses what is not supported
//   claim          names the tensors of the layer that `tensor` belongs to, if it is spelled in this dialect
//   spell          names the tensors of a layer to be written and sets their byte order; false if it cannot be held
//   write_config   the `quantization_config` for such layers
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/declarations.h"
#include "io/stored_layer.h"

namespace halfbyte::io {

using Claim = std::optional<StoredLayer>;

/// The layers of a checkpoint that is being written.
struct WrittenLayers {
  std::vector<const StoredLayer*> quantised;
  std::vector<std::string> dense;
};

/// Layers that one entry of a config describes.
struct Scheme {
  Json description;
  Json::Array layers;
};

/// `layers` grouped by what `describe` says of each, the largest group first.
std::vector<Scheme> group_by_scheme(const WrittenLayers& layers, Json (*describe)(const StoredLayer& layer));
/// `tensor` without the first of `suffixes` that it ends with.
std::optional<std::string> strip_suffix(std::string_view tensor, std::initializer_list<std::string_view> suffixes);
/// `name` if the checkpoint has such a tensor, and otherwise an empty string.
std::string if_present(const TensorFiles& files, std::string name);
/// True for U8, I8, F4 and the 8-bit floats.
bool holds_codes(const TensorEntry* entry);

namespace modelopt {
void read_config(const Json& config, Declarations& declared);
/// `weight`, `weight_scale` and `weight_scale_2`, which Quark, ComfyUI and 8-bit compressed-tensors layers share.
Claim claim(const TensorFiles& files, const std::string& tensor);
Claim claim_stack(const TensorFiles& files, const std::string& tensor);
/// Gives a layer those shared names.
void spell_shared(StoredLayer& layer);
bool spell(StoredLayer& layer);
Json write_config(const WrittenLayers& layers);
/// The contents of `hf_quant_config.json`.
Json write_sidecar(const WrittenLayers& layers);
}  // namespace modelopt

namespace compressed_tensors {
void read_config(const Json& config, Declarations& declared);
Claim claim(const TensorFiles& files, const std::string& tensor);
bool spell(StoredLayer& layer);
Json write_config(const WrittenLayers& layers);
}  // namespace compressed_tensors

namespace comfy {
void read_markers(const TensorFiles& files, Declarations& declared);
/// Packed integers look like other formats, so their marker decides. This sets the format and names the tensors.
void name_packed_tensors(const TensorFiles& files, const Declarations& declared, StoredLayer& layer);
/// Checks a layer whose format is known against its marker, if it has one, and takes the marker's settings.
void apply_marker(const TensorFiles& files, const Declarations& declared, StoredLayer& layer);
/// The multiple that ComfyUI pads both sizes of a weight to.
int64_t padding_of(Format format);
bool spell(StoredLayer& layer);
/// The contents of the layer's `comfy_quant` tensor.
std::string write_marker(const StoredLayer& layer);
}  // namespace comfy

namespace quark {
void read_config(const Json& config, Declarations& declared);
bool spell(StoredLayer& layer);
Json write_config(const WrittenLayers& layers);
}  // namespace quark

namespace gpt_oss {
void read_config(const Json& config, Declarations& declared);
Claim claim(const TensorFiles& files, const std::string& tensor);
/// Its unquantised stacks, which are [experts, inputs, outputs] and known by the name of their bias.
Claim claim_dense(const TensorFiles& files, const std::string& tensor);
bool spell(StoredLayer& layer);
Json write_config(const WrittenLayers& layers);
}  // namespace gpt_oss

namespace deepseek {
void read_config(const Json& config, Declarations& declared);
Claim claim(const TensorFiles& files, const std::string& tensor);
}  // namespace deepseek

namespace auto_round {
void read_config(const Json& config, Declarations& declared);
}  // namespace auto_round

namespace mlx {
/// MLX's config names no method.
bool is_config(const Json& config);
void read_config(const Json& config, Declarations& declared);
Claim claim(const TensorFiles& files, const std::string& tensor);
/// Sets the format and the columns of a layer whose `stored_cols` still counts U32 words.
void measure(const TensorFiles& files, StoredLayer& layer);
}  // namespace mlx

namespace paroquant {
constexpr std::string_view kMethod = "paroquant_mxfp4";

/// These refuse INT4 and MXFP6, by a config's lower-case `method` or by the tensors, and say what to do instead.
void refuse_other_variants(const std::string& path, const Json& config, std::string_view method);
void refuse_other_variants(const TensorFiles& files);
/// Refuses a config of any variant whose rotations have groups of another size.
void check_group_size(const Json& config);
void read_config(const Json& config, Declarations& declared);
/// Gives a layer whose format is known its rotation, if it has one.
void attach_rotation(const TensorFiles& files, StoredLayer& layer);
bool spell(StoredLayer& layer);
Json write_config(const WrittenLayers& layers);
}  // namespace paroquant

}  // namespace halfbyte::io
