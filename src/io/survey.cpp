#include "io/survey.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <set>

#include "io/dialects/dialects.h"
#include "io/layer_shapes.h"
#include "io/limits.h"

namespace halfbyte::io {
namespace {

using Layers = decltype(Survey::layers);

// Names that prove a dialect come before the names that several share.
constexpr std::array kClaims{compressed_tensors::claim, mlx::claim,      gpt_oss::claim,      deepseek::claim,
                             modelopt::claim_stack,     modelopt::claim, gpt_oss::claim_dense};

struct Foreign {
  std::string_view suffix;
  std::string_view owner;
};

// Tensors that change what a layer means, in ways that are not implemented.
constexpr std::array<Foreign, 5> kForeign{{{".qweight", "GPTQ or AWQ's INT4"},
                                           {"._weight_qdata", "torchao"},
                                           {".weight.absmax", "bitsandbytes"},
                                           {".svdquant_lora_a", "SVDQuant's low-rank branch"},
                                           {".weight_g_idx", "GPTQ's column order"}}};

void refuse_foreign(const TensorFiles& files, const std::string& tensor) {
  for (const Foreign& foreign : kForeign) {
    if (tensor.ends_with(foreign.suffix))
      files.refuse(tensor, " belongs to ", foreign.owner, ", which is not supported");
  }
}

Claim claim_dense(const TensorFiles& files, const std::string& tensor) {
  const std::optional<std::string> name = strip_suffix(tensor, {".weight"});
  const TensorEntry& entry = files.entry(tensor);
  const bool is_stack = entry.shape.size() == 3 && tensor.find("experts") != std::string::npos;
  if (!name || (entry.shape.size() != 2 && !is_stack) || entry.bytes == 0) return std::nullopt;
  return StoredLayer{.name = *name, .codes = tensor, .bias = *name + ".bias"};
}

Layers claim_layers(const TensorFiles& files) {
  Layers layers;
  paroquant::refuse_other_variants(files);
  for (const std::string& tensor : files.names()) refuse_foreign(files, tensor);
  const auto apply = [&](Claim (*claim)(const TensorFiles&, const std::string&)) {
    for (const std::string& tensor : files.names()) {
      if (const Claim layer = claim(files, tensor)) layers.emplace(layer->name, *layer);
    }
  };
  std::ranges::for_each(kClaims, apply);
  apply(claim_dense);
  return layers;
}

// A model may simply have been cast to FP8. That is believed only if nothing in it hints at scales.
void accept_unscaled_fp8(const TensorFiles& files, const Declarations& declared, Survey& found) {
  if (declared.dialect != Dialect::plain || !declared.old_fp8_flag.empty()) return;
  std::vector<StoredLayer*> unscaled;
  for (auto& [name, layer] : found.layers) {
    const TensorEntry* codes = files.find(layer.codes);
    if (codes == nullptr || !is_fp8(*codes)) continue;
    if (files.has(layer.block_scales) || files.has(layer.input_scale) || declared.markers.contains(name)) return;
    unscaled.push_back(&layer);
  }
  for (StoredLayer* layer : unscaled) layer->block_scales = layer->global_scales = "";
  if (!unscaled.empty())
    found.notes.push_back(cat(unscaled.size(), " FP8 layer(s) have no scale, and are taken as they are"));
}

// True for the layers whose names do not tell their byte order.
bool needs_layout(const StoredLayer& layer) {
  return layer.info.dialect == Dialect::plain &&
         (layer.info.format == Format::nvfp4 || layer.info.format == Format::mxfp8);
}

Layout layout_from_shapes(const TensorFiles& files, const std::vector<const StoredLayer*>& layers, Survey& found) {
  for (const StoredLayer* layer : layers) {
    const bool swizzled = block_scales_fit(files, *layer, true);
    const bool row_major = block_scales_fit(files, *layer, false);
    if (swizzled && row_major) continue;
    found.evidence.push_back(cat("there is no marker or config, but the shape of ", layer->block_scales, " is ",
                                 swizzled ? "padded, as ComfyUI's are" : "not padded, as ComfyUI's would be",
                                 "; the nibble order is assumed to match, and --layout overrides it"));
    return swizzled ? Layout::comfy : Layout::modelopt;
  }
  files.refuse(layers[0]->block_scales,
               " fits two layouts, and there is no marker or config to tell them apart: ModelOpt's (low nibble first, "
               "row-major scales) and ComfyUI's (high nibble first, swizzled scales). The wrong one gives noise, so "
               "choose with --layout modelopt or --layout comfy");
}

Layout choose_layout(const TensorFiles& files, const Declarations& declared, Layout choice, Survey& found) {
  std::vector<const StoredLayer*> open;
  for (const auto& [name, layer] : found.layers) {
    if (needs_layout(layer)) open.push_back(&layer);
  }
  if (choice != Layout::automatic && !open.empty()) {
    found.evidence.push_back(cat("the layout ", name_of(choice), " was chosen with --layout"));
    return choice;
  }
  if (choice != Layout::automatic)
    found.notes.emplace_back("--layout has no effect: no layer's byte order is in doubt");
  if (!declared.marker_source.empty()) {
    require(!declared.config_in_header || open.empty(), files.path(),
            " has both a ComfyUI marker and a ModelOpt quantization_config in its header, so its nibbles may or may "
            "not have been swapped. Choose with --layout modelopt or --layout modelopt-swizzled (as ModelOpt exports "
            "it) or --layout comfy (if it was converted for ComfyUI)");
    found.evidence.push_back(declared.marker_source);
    return Layout::comfy;
  }
  if (declared.dialect != Dialect::plain) {
    found.evidence.push_back(declared.source);
    if (declared.swapped_nibbles) found.evidence.emplace_back("the config sets swap_weight_nibbles");
    return declared.swapped_nibbles ? Layout::modelopt_swapped : Layout::modelopt;
  }
  return open.empty() ? Layout::modelopt : layout_from_shapes(files, open, found);
}

void apply_layout(const Declarations& declared, Layout layout, StoredLayer& layer) {
  if (layer.info.format == Format::dense || layer.info.dialect != Dialect::plain) return;
  if (needs_layout(layer)) {
    layer.swizzled = layout == Layout::comfy || layout == Layout::modelopt_swizzled;
    layer.high_nibble_first =
        is_fp4(layer.info.format) && (layout == Layout::comfy || layout == Layout::modelopt_swapped);
  }
  if (layer.swizzled || declared.markers.contains(layer.name)) layer.padded_to = comfy::padding_of(layer.info.format);
  const bool own_names = declared.dialect == Dialect::quark || declared.dialect == Dialect::paroquant ||
                         (declared.dialect != Dialect::plain && !is_fp4(layer.info.format));
  if (layout == Layout::comfy) {
    layer.info.dialect = Dialect::comfy;
  } else if (own_names) {
    layer.info.dialect = declared.dialect;
  } else if (!layer.block_scales.empty() || !layer.global_scales.empty()) {
    layer.info.dialect = Dialect::modelopt;
  }
}

bool is_all_zero(const TensorFiles& files, const std::string& tensor) {
  const Tensor bytes = files.bytes(tensor, 0, files.entry(tensor).bytes);
  return std::all_of(bytes.data<char>(), bytes.data<char>() + bytes.size(), [](char byte) { return byte == 0; });
}

// A tensor that is loaded and ignored gives wrong output and no error.
void account_for_tensors(const TensorFiles& files, StoredLayer& layer) {
  const std::vector<std::string> known = layer.tensors();
  for (const std::string& tensor : files.names_under(layer.name + ".")) {
    if (std::ranges::count(known, tensor) > 0 || may_lie_under_layer(tensor)) continue;
    if (!tensor.ends_with("_zero_point") || !is_all_zero(files, tensor)) {
      files.refuse(tensor, " lies under a quantised layer, but ", name_of(layer.info.format), " in the ",
                   name_of(layer.info.dialect), " dialect has no use for it; ignoring it could give wrong output");
    }
    layer.others.push_back(tensor);
  }
}

// The dialect of the rotated layers, or else of the FP4 ones: NVIDIA's DeepSeek files keep DeepSeek's FP8 beside their
// own NVFP4.
void name_dialect(const Declarations& declared, Survey& found) {
  const StoredLayer* first = nullptr;
  std::map<Dialect, int64_t> counts;
  for (const auto& [name, layer] : found.layers) {
    if (layer.info.format == Format::dense) continue;
    ++counts[layer.info.dialect];
    const auto rank = [](const LayerInfo& info) { return std::pair(info.rotation_rounds == 0, info.format); };
    if (first == nullptr || rank(layer.info) < rank(first->info)) first = &layer;
  }
  if (first == nullptr) {
    found.evidence = {"no layer is quantised"};
    if (declared.dialect != Dialect::plain) found.notes.push_back(declared.source + ", but no layer is quantised");
    return;
  }
  found.dialect = first->info.dialect;
  std::string sample = cat(first->name, " is ", name_of(first->info.format));
  if (is_fp4(first->info.format)) sample += first->high_nibble_first ? ", high nibble first" : ", low nibble first";
  if (first->is_microscaled()) sample += cat(", with ", first->swizzled ? "swizzled" : "row-major", " block scales");
  if (first->info.format == Format::nvfp4 && !first->global_scales.empty())
    sample += cat(" and a global scale that ", first->reciprocal ? "divides" : "multiplies");
  if (first->info.rotation_rounds > 0)
    sample += cat(" and a rotation of ", first->info.rotation_rounds, " round(s) of pairs");
  found.evidence.push_back(sample);
  for (const auto& [dialect, count] : counts) {
    if (dialect != found.dialect)
      found.evidence.push_back(cat(count, " layer(s) are in the ", name_of(dialect), " dialect"));
  }
}

/// A config's shell patterns. They only lead to a note, so those past the first few hundred wildcards go unchecked.
class Exclusions {
 public:
  explicit Exclusions(const std::vector<std::string>& patterns) : names_(patterns.begin(), patterns.end()) {
    constexpr size_t kMostWildcards = 256;
    for (const std::string& pattern : patterns) {
      const bool is_wild =
          pattern.find_first_of("*?[") != std::string::npos && std::ssize(pattern) <= kLongestNameBytes;
      if (is_wild && wildcards_.size() < kMostWildcards) wildcards_.push_back(pattern);
    }
  }

  bool contain(const std::string& layer) const {
    const auto matches = [&](const std::string& pattern) { return fnmatch(pattern.c_str(), layer.c_str(), 0) == 0; };
    return names_.contains(layer) || std::ranges::any_of(wildcards_, matches);
  }

 private:
  std::set<std::string> names_;
  std::vector<std::string> wildcards_;
};

void note_disagreements(const Declarations& declared, Survey& found) {
  const Exclusions exclusions(declared.exclusions);
  std::vector<std::string> excluded;
  bool has_fp4 = false;
  const StoredLayer* other_rounds = nullptr;
  bool group_size_seen = declared.group_size == 0;
  for (const auto& [name, layer] : found.layers) {
    if (layer.info.format == Format::dense) continue;
    if (layer.info.dialect == found.dialect && exclusions.contain(name)) excluded.push_back(name);
    has_fp4 |= is_fp4(layer.info.format);
    if (layer.info.rotation_rounds > 0 && layer.info.rotation_rounds != declared.rotation_rounds) other_rounds = &layer;
    group_size_seen |= layer.block_cols == declared.group_size;
    if (layer.is_microscaled() && layer.info.cols % layer.block_cols != 0) {
      found.notes.push_back(cat(name, " has ", layer.info.cols, " inputs, which are not whole blocks; it runs as f32"));
    }
  }
  if (!excluded.empty()) {
    found.notes.push_back(cat("the config excludes ", excluded.size(), " layer(s) that are quantised, such as ",
                              excluded[0], "; the tensors decide"));
  }
  if (other_rounds != nullptr && declared.rotation_rounds > 0) {
    found.notes.push_back(cat("the config's krot is ", declared.rotation_rounds, ", but ", other_rounds->name, " has ",
                              other_rounds->info.rotation_rounds, " round(s); the tensors decide"));
  }
  if (has_fp4 && !group_size_seen) {
    found.notes.push_back(
        cat("the config's group size is ", declared.group_size, ", which no layer has; the tensors decide"));
  }
}

}  // namespace

Survey survey(const TensorFiles& files, const Declarations& declared, Layout choice) {
  Survey found;
  found.notes = files.notes();
  found.layers = claim_layers(files);
  accept_unscaled_fp8(files, declared, found);
  for (auto& [name, layer] : found.layers) {
    const bool lacks_deepseek_scale = declared.dialect == Dialect::deepseek && !layer.block_scales.empty() &&
                                      !files.has(layer.block_scales) && !files.has(layer.global_scales);
    if (lacks_deepseek_scale && files.has(layer.codes)) {
      files.refuse(name + ".scale", " (or ", name, ".weight_scale_inv, or ", layer.block_scales,
                   ") is missing: ", layer.codes, " is ", describe(files.entry(layer.codes)), " and needs its scales");
    }
    comfy::name_packed_tensors(files, declared, layer);
    measure(files, declared, layer);
    comfy::apply_marker(files, declared, layer);
    paroquant::attach_rotation(files, layer);
  }
  const Layout layout = choose_layout(files, declared, choice, found);
  for (auto& [name, layer] : found.layers) {
    apply_layout(declared, layout, layer);
    if (layer.info.format != Format::dense) account_for_tensors(files, layer);
    complete(files, declared, layer);
  }
  name_dialect(declared, found);
  note_disagreements(declared, found);
  return found;
}

bool may_lie_under_layer(std::string_view tensor) {
  // A router keeps these beside its matrix, and its model accounts for them.
  return is_calibration_record(tensor) || strip_suffix(tensor, {".e_score_correction_bias", ".tid2eid"});
}

bool is_calibration_record(std::string_view tensor) {
  const bool is_for_attention =
      strip_suffix(tensor, {".k_scale", ".v_scale", ".q_scale", ".kv_scale", ".prob_scale", ".k_zero_point",
                            ".v_zero_point", ".q_zero_point", ".k_proj.k_bias", ".v_proj.v_bias", ".prob_output_scale",
                            ".prob_output_zero_point", ".k_cache.scale", ".v_cache.scale", ".k_global_scale",
                            ".v_global_scale", ".q_global_scale", "_bmm_quantizer._bias_value"})
          .has_value();
  return is_for_attention || strip_suffix(tensor, {"_proj.output_scale", "_proj.output_zero_point", ".input_zero_point",
                                                   "_quantizer._amax", "_quantizer._global_amax", ".weight_shape"});
}

}  // namespace halfbyte::io
