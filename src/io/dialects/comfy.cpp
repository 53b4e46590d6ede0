// ComfyUI: one file, a marker for each layer, high nibble first, swizzled block scales and padded weights.
#include <algorithm>
#include <array>
#include <bit>

#include "io/dialects/dialects.h"

namespace halfbyte::io::comfy {
namespace {

constexpr std::string_view kMarkerSuffix = ".comfy_quant";
constexpr std::string_view kUsualPrefix = "model.diffusion_model.";

struct Kind {
  std::string_view name;
  Format format;
  DType code_dtype;
};

constexpr std::array<Kind, 5> kKinds{{{"nvfp4", Format::nvfp4, DType::u8},
                                      {"float8_e4m3fn", Format::fp8, DType::e4m3},
                                      {"float8_e5m2", Format::fp8, DType::e5m2},
                                      {"mxfp8", Format::mxfp8, DType::e4m3},
                                      {"int8_tensorwise", Format::int8, DType::i8}}};

constexpr std::string_view kInt4Rows = "convrot_w4a4";
constexpr std::string_view kInt4Groups = "asym_w4a8_int8";
constexpr std::string_view kInt6Groups = "w6a8_int8";

bool is_packed(std::string_view kind) { return kind == kInt4Rows || kind == kInt4Groups || kind == kInt6Groups; }

// Empty if ComfyUI has no such format.
std::string_view kind_of(const StoredLayer& layer) {
  for (const Kind& kind : kKinds) {
    if (kind.format == layer.info.format && kind.code_dtype == layer.code_dtype) return kind.name;
  }
  return {};
}

Marker parse_marker(const Json& json) {
  const Json none;
  const Json& settings = json.is_string() ? none : json;
  const auto setting = [&](std::string_view key) -> const Json& {
    return settings[key].is_null() ? settings["params"][key] : settings[key];
  };
  Marker marker{json.where(), (json.is_string() ? json : json.at("format")).string(),
                setting("full_precision_matrix_mult").boolean_or(false)};
  if (marker.format == kInt4Groups || marker.format == kInt6Groups) {
    const int64_t cols = marker.group_cols = setting("group_size").integer_or(16);
    const bool is_fine = marker.format == kInt4Groups && (cols == 4 || cols == 8);
    require(is_fine || (cols > 0 && cols % 16 == 0), json.where(), ": group_size is ", cols,
            ", but must be a multiple of 16, or for 4 bits also 4 or 8");
  }
  // ComfyUI rotates packed integers whatever `convrot` says.
  if (is_packed(marker.format) || setting("convrot").boolean_or(false)) {
    marker.rotation_group = setting("convrot_groupsize").integer_or(256);
    const auto group = static_cast<uint64_t>(marker.rotation_group);
    require(marker.rotation_group >= 4 && std::has_single_bit(group) && std::countr_zero(group) % 2 == 0, json.where(),
            ": convrot_groupsize is ", marker.rotation_group, ", but must be a power of 4");
  }
  if (settings["orig_shape"].is_array()) {
    for (const Json& extent : settings["orig_shape"].array()) marker.true_shape.push_back(extent.integer());
  }
  return marker;
}

Marker read_marker_tensor(const TensorFiles& files, const std::string& name) {
  const Tensor bytes = files.bytes(name, 0, files.entry(name).bytes);
  const std::string_view text(bytes.data<char>(), static_cast<size_t>(bytes.size()));
  if (text.find_first_not_of('\0') == std::string_view::npos) {
    files.refuse(name, " holds only zero bytes where JSON should be; the file is damaged");
  }
  return parse_marker(Json::parse(text, files.where(name)));
}

// Headers exist whose names lack the tensors' prefix: this is the prefix under which most of them name codes.
std::string missing_prefix(const TensorFiles& files, const std::map<std::string, Marker>& listed) {
  std::map<std::string, int64_t> matches{{"", 0}};
  for (const std::string& tensor : files.names()) {
    const std::optional<std::string> layer = strip_suffix(tensor, {".weight"});
    if (!layer || !holds_codes(files.find(tensor))) continue;
    for (size_t start = 0; start < layer->size(); ++start) {
      const bool begins_word = start == 0 || (*layer)[start - 1] == '.';
      if (begins_word && listed.contains(layer->substr(start))) ++matches[layer->substr(0, start)];
    }
  }
  return std::ranges::max_element(matches, {}, [](const auto& match) { return match.second; })->first;
}

void read_header_markers(const TensorFiles& files, const std::string& text, Declarations& declared) {
  const Json metadata = Json::parse(text, files.where("_quantization_metadata"));
  std::map<std::string, Marker> listed;
  for (const auto& [layer, json] : metadata.at("layers").object()) {
    const bool extra_prefix = layer.starts_with(kUsualPrefix) && !files.has(layer + ".weight");
    listed[extra_prefix ? layer.substr(kUsualPrefix.size()) : layer] = parse_marker(json);
  }
  const std::string prefix = missing_prefix(files, listed);
  for (const auto& [layer, marker] : listed) {
    declared.markers[files.has(prefix + layer + ".weight") ? prefix + layer : layer] = marker;
  }
  declared.marker_source = "the header has ComfyUI's _quantization_metadata";
}

void apply_true_shape(const Marker& marker, StoredLayer& layer) {
  if (marker.true_shape.size() != 2) return;
  const int64_t padding = padding_of(layer.info.format);
  const auto fits = [&](int64_t size, int64_t stored) { return size > 0 && size <= stored && size > stored - padding; };
  require(fits(marker.true_shape[0], layer.stored_rows) && fits(marker.true_shape[1], layer.stored_cols), marker.where,
          " gives the shape ", marker.true_shape, ", but the weight holds ",
          Shape{layer.stored_rows, layer.stored_cols});
  layer.info.rows = marker.true_shape[0];
  layer.info.cols = marker.true_shape[1];
}

}  // namespace

void read_markers(const TensorFiles& files, Declarations& declared) {
  for (const std::string& tensor : files.names()) {
    if (const std::optional<std::string> layer = strip_suffix(tensor, {kMarkerSuffix})) {
      declared.markers[*layer] = read_marker_tensor(files, tensor);
      declared.marker_source = "layers have ComfyUI's comfy_quant markers";
    } else if (is_file_marker(tensor)) {
      declared.old_fp8_flag = tensor;
      declared.marker_source = cat(tensor, " marks one of ComfyUI's older FP8 files");
    }
  }
  const auto header = files.metadata().find("_quantization_metadata");
  if (header != files.metadata().end()) read_header_markers(files, header->second, declared);
  for (const auto& [layer, marker] : declared.markers) {
    require(std::ranges::count(kKinds, marker.format, &Kind::name) > 0 || is_packed(marker.format), marker.where,
            ": the format '", marker.format,
            "' is not supported; expected nvfp4, float8_e4m3fn, float8_e5m2, mxfp8, int8_tensorwise, ", kInt6Groups,
            ", ", kInt4Groups, " or ", kInt4Rows);
  }
}

void name_packed_tensors(const TensorFiles& files, const Declarations& declared, StoredLayer& layer) {
  const auto found = declared.markers.find(layer.name);
  if (found == declared.markers.end() || !is_packed(found->second.format)) {
    if (files.has(layer.name + ".weight_s_rel")) {
      files.refuse(layer.name + ".weight_s_rel", " belongs to ComfyUI's ", kInt4Groups, " or ", kInt6Groups,
                   ", but no marker of the layer names either");
    }
    return;
  }
  const Marker& marker = found->second;
  if (files.has(layer.name + ".weight_correction")) {
    files.refuse(layer.name + ".weight_correction",
                 " holds zero points, which are not supported; quantise the model symmetrically");
  }
  layer.info.format = marker.format == kInt6Groups ? Format::int6 : Format::int4;
  layer.twos_complement = marker.format == kInt4Rows;
  layer.block_cols = marker.group_cols;
  layer.block_scales = marker.format == kInt4Rows ? "" : layer.name + ".weight_s_rel";
  layer.global_scales = layer.name + (marker.format == kInt4Rows ? ".weight_scale" : ".weight_s_channel");
  if (marker.format == kInt4Groups) layer.codebook = if_present(files, layer.name + ".weight_codebook");
}

void apply_marker(const TensorFiles& files, const Declarations& declared, StoredLayer& layer) {
  if (!declared.old_fp8_flag.empty() && layer.info.format == Format::fp8) {
    layer.info.full_precision = element_count(files.entry(declared.old_fp8_flag).shape) == 2;
  }
  const auto found = declared.markers.find(layer.name);
  if (found == declared.markers.end()) return;
  const Marker& marker = found->second;
  require(is_packed(marker.format) || kind_of(layer) == marker.format, marker.where, " says ", marker.format,
          ", which contradicts the tensors: ", layer.codes, " is ", describe(files.entry(layer.codes)),
          ", and the layer is ", name_of(layer.info.format));
  if (marker.rotation_group != 0) {
    require(is_integer(layer.info.format) && layer.stored_cols % marker.rotation_group == 0, marker.where,
            " asks for convrot in groups of ", marker.rotation_group,
            ", which needs integer rows of whole groups, but ", layer.codes, " is ",
            describe(files.entry(layer.codes)));
  }
  layer.info.full_precision = marker.full_precision;
  layer.info.rotation_group = marker.rotation_group;
  apply_true_shape(marker, layer);
  if (files.has(cat(layer.name, kMarkerSuffix))) layer.others.push_back(cat(layer.name, kMarkerSuffix));
}

int64_t padding_of(Format format) {
  return format == Format::nvfp4 || format == Format::mxfp8 ? block_cols_of(format) : 1;
}

bool spell(StoredLayer& layer) {
  modelopt::spell_shared(layer);
  layer.others = {cat(layer.name, kMarkerSuffix)};
  layer.padded_to = padding_of(layer.info.format);
  layer.stored_rows = round_up(layer.info.rows, layer.padded_to);
  layer.high_nibble_first = layer.info.format == Format::nvfp4;
  layer.swizzled = layer.is_microscaled();
  const bool fp8_blocks = layer.info.format == Format::fp8 && layer.block_cols != 0;
  const bool several_scales = layer.part_rows.size() > 1 && layer.info.format != Format::int8;
  return !kind_of(layer).empty() && !fp8_blocks && !several_scales;
}

std::string write_marker(const StoredLayer& layer) {
  // Spaced as Python writes it, so that a file has the same size whichever program made it.
  std::string text = cat(R"({"format": ")", kind_of(layer), "\"");
  if (layer.info.full_precision) text += R"(, "full_precision_matrix_mult": true)";
  if (layer.info.rotation_group != 0)
    text += cat(R"(, "convrot": true, "convrot_groupsize": )", layer.info.rotation_group);
  if (layer.info.rows != layer.stored_rows && !layer.info.has_bias) {
    text += cat(R"(, "orig_shape": )", Shape{layer.info.rows, layer.info.cols});
  }
  return text + "}";
}

}  // namespace halfbyte::io::comfy
