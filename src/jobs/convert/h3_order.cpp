#include "jobs/convert/h3_order.h"

#include <algorithm>

#include "core/error.h"
#include "io/tensor_files.h"

namespace halfbyte::jobs {
namespace {

using io::Dialect;

// Under any prefix, and in any block.
bool any_ends_with(const std::vector<std::string>& names, std::string_view end) {
  return std::ranges::any_of(names, [&](const std::string& name) { return name.ends_with(end); });
}

bool has_minimax_config(const io::Checkpoint& source) {
  const Json& class_name = source.config()["_class_name"];
  return class_name.is_string() && class_name.string() == "MiniMaxH3DiTModel";
}

// A pruned MiniMax-H3 is always in bands; only a full one has two possible orders.
bool is_full_h3(const io::Checkpoint& source) {
  if (any_ends_with(source.names(), "adaln_t_table")) return false;
  return has_minimax_config(source) ||
         (any_ends_with(source.layers(), "adaln_proj.linear") && any_ends_with(source.layers(), "attn.qkv_proj"));
}

}  // namespace

bool is_h3_extract(const io::Checkpoint& source) {
  const bool has_both_ends =
      any_ends_with(source.layers(), "video_patch_proj") && any_ends_with(source.layers(), "final_layer.video_out");
  return is_full_h3(source) && !has_minimax_config(source) && source.is_single_file() &&
         source.dialect() != Dialect::comfy && !has_both_ends;
}

bool needs_qkv_bands(const io::Checkpoint& source, const io::CheckpointPlan& output) {
  if (!is_full_h3(source)) return false;
  const bool is_original = has_minimax_config(source);
  const bool is_comfy = source.dialect() == Dialect::comfy;
  const bool wants_bands = output.dialect == Dialect::comfy || output.single_file;
  require(output.dialect != Dialect::comfy || !is_h3_extract(source), source.path(),
          ": the order of MiniMax-H3's q, k and v rows is in doubt, as it holds only part of a model, and the comfy "
          "dialect would declare it banded. Convert to a folder with --dialect modelopt, which leaves the order to "
          "--qkv-order");
  require(is_original ? !(is_comfy && source.is_single_file()) : is_comfy || source.is_single_file() || !wants_bands,
          source.path(),
          ": the order of MiniMax-H3's q, k and v rows is in doubt. Keep MiniMax's own files in a "
          "folder with their config.json, and name a ComfyUI file by itself, away from that config");
  return is_original && wants_bands;
}

int64_t qkv_head_rows(const io::Checkpoint& source, const io::StoredLayer& layer) {
  constexpr std::string_view kFused = "qkv_proj";
  if (!layer.name.ends_with(kFused)) return 0;
  const std::string norm = layer.name.substr(0, layer.name.size() - kFused.size()) + "q_norm.weight";
  const int64_t head_rows = element_count(source.shape(norm));
  require(head_rows > 0 && layer.info.rows % (3 * head_rows) == 0 && !layer.info.has_bias,
          source.files().where(layer.codes), " is not q, k and v without a bias in heads of ", head_rows,
          " rows, so it cannot be put in ComfyUI's order");
  return head_rows;
}

}  // namespace halfbyte::jobs
