// What `convert` does to H3's parts so that ComfyUI, which reads no config, loads them.
#include <algorithm>

#include "core/error.h"
#include "io/tensor_files.h"
#include "models/h3/family.h"
#include "models/h3/qkv_order.h"
#include "models/h3/reader.h"
#include "models/h3/schedule.h"
#include "models/naming.h"
#include "models/qwen_vl/config.h"

namespace halfbyte::models::h3 {
namespace {

using io::ArrangedPlan, io::RowPiece;

std::string class_of(const io::Checkpoint& source) {
  const Json& name = source.config()["_class_name"];
  return name.is_string() ? name.string() : "";
}

bool has_fused_qkv(const io::Checkpoint& source) {
  return std::ranges::any_of(source.layers(), [](const std::string& name) { return name.ends_with("attn.qkv_proj"); });
}

void reorder(const io::StoredLayer& layer, const std::string& name, const std::vector<RowRun>& runs,
             ArrangedPlan& plan) {
  std::vector<RowPiece> pieces;
  pieces.reserve(runs.size());
  for (const RowRun& run : runs) pieces.push_back({&layer, run.begin, run.end});
  plan.arrangement->assemble(name, pieces);
}

// ComfyUI takes what differs from the released model's settings from the header.
void drop_config(const io::Checkpoint& source, ArrangedPlan& plan) {
  if (!class_of(source).starts_with("MiniMaxH3")) return;
  const Config usual;
  Json changed;
  for (const auto& [key, value] : {std::pair("norm_eps", usual.norm_eps), std::pair("qk_norm_eps", usual.qk_norm_eps),
                                   std::pair("final_norm_eps", usual.final_norm_eps)}) {
    const Json& setting = source.config()[key];
    if (static_cast<float>(setting.number_or(value)) != value) changed.set(key, setting);
  }
  if (!changed.is_null()) plan.output.metadata.emplace("config", Json(Json::Object{{"transformer", changed}}).dump());
  plan.output.config = {};
}

// ComfyUI takes RoPE's size from this tensor, and it stands for the config's rope_theta.
void add_rope_frequencies(const io::Checkpoint& source, const Layout& layout, ArrangedPlan& plan) {
  const std::string name = cat(layout.prefix, kRopeFrequencies);
  if (source.has(name)) return;
  plan.new_tensors.push_back(
      {plan.arrangement->name_in_output(name), Tensor::from(usual_rope_frequencies(layout.config))});
}

// Of the prefixes that we read, ComfyUI strips only "model.diffusion_model.".
std::map<std::string, std::string> foreign_prefixes() { return {{"transformer", ""}, {"diffusion_model", ""}}; }

void take_original_names(const io::Checkpoint& source, ArrangedPlan& plan) {
  const Reader reader(source, std::nullopt);
  reader.require_whole();
  std::map<std::string, std::string> names = foreign_prefixes();
  const std::string prefix = reader.layout().prefix.starts_with("model.") ? reader.layout().prefix : "";
  for (const auto& [name, module] : reader.modules()) {
    const nn::TensorTable parts = reader.tensors(module);
    const nn::TensorSpec& first = parts[0];
    names[first.stored] = prefix + (first.is_layer() ? name : first.name);
    if (parts.size() > 1) {
      std::vector<RowPiece> bands;
      for (const nn::TensorSpec& part : parts)
        bands.push_back({&source.stored(part.stored), 0, source.info(part.stored).rows});
      plan.arrangement->assemble(first.stored, bands);
    } else if (!first.row_order.empty()) {
      reorder(source.stored(first.stored), first.stored, first.row_order, plan);
    }
  }
  plan.arrangement->rename(std::move(names));
  add_rope_frequencies(source, reader.layout(), plan);
  drop_config(source, plan);
  if (reader.config().basis_inputs > 0) plan.notes.push_back(cat("ComfyUI cannot load a model with ", kTimeBasis));
  declare_banded(plan.output.metadata, false);
  plan.notes.emplace_back("diffusers' names became ComfyUI's, with q, k and v joined and the halves of fc1 exchanged");
}

void make_bands(const io::Checkpoint& source, ArrangedPlan& plan) {
  for (const std::string& name : source.layers()) {
    if (!name.ends_with("attn.qkv_proj")) continue;
    const int64_t head_rows = qkv_head_rows(source, name);
    require(head_rows > 0, source.files().where(source.stored(name).codes),
            " has no q_norm that divides it into heads, so it cannot be put in ComfyUI's order");
    const int64_t rows = source.info(name).rows;
    const Module module{name, {}, Module::Kind::qkv, rows};
    const Config sizes{.heads = rows / (3 * head_rows), .head_dim = head_rows};
    reorder(source.stored(name), name, reordering(module, sizes, false, QkvOrder::interleaved), plan);
  }
  plan.notes.emplace_back("the rows of q, k and v were put in ComfyUI's three bands");
}

void arrange_fused(const io::Checkpoint& source, const QkvVerdict& verdict, bool for_comfy, ArrangedPlan& plan) {
  io::CheckpointPlan& out = plan.output;
  const bool would_imply_an_order =
      out.dialect == io::Dialect::comfy || has_minimax_config(source) || (out.single_file && !source.is_single_file());
  if (!verdict.order && !would_imply_an_order) return;
  const QkvOrder order = require_qkv_order(source, verdict);
  plan.notes.push_back(cat("the source's QKV order is ", name_of(order), " (", verdict.reason, ")"));
  if (order == QkvOrder::interleaved && has_minimax_config(source) && !for_comfy) return;
  if (order == QkvOrder::interleaved) make_bands(source, plan);
  if (for_comfy) plan.arrangement->rename(foreign_prefixes());
  const auto shows_heads = [&](const std::string& name) { return qkv_head_rows(source, name) > 0; };
  if (has_both_ends(source) && std::ranges::any_of(source.layers(), shows_heads))
    add_rope_frequencies(source, find_layout(source, order), plan);
  drop_config(source, plan);
  declare_banded(out.metadata, verdict.is_assumed);
}

// ComfyUI tells H3's encoder from Qwen3-VL 4B and 8B by these very names, so those two keep their own.
void rename_encoder(const io::Checkpoint& source, ArrangedPlan& plan) {
  const std::string root = text_root(source);
  const int64_t hidden = source.has_layer(root + "embed_tokens") ? source.info(root + "embed_tokens").cols : 0;
  if (hidden == 2560 || hidden == 4096 || root.empty()) return;
  plan.arrangement->rename(
      {{root.substr(0, root.size() - 1), "model"}, {"model.visual", "visual"}, {root + "visual", "visual"}});
}

}  // namespace

bool arrange(const io::Checkpoint& source, std::optional<io::Dialect> dialect, std::optional<QkvOrder> qkv_order,
             ArrangedPlan& plan) {
  io::CheckpointPlan& out = plan.output;
  if (is_h3(source)) keep_declared_sampling(source, out.metadata);
  const auto is_for_comfy = [&] { return out.single_file || dialect.value_or(out.dialect) == io::Dialect::comfy; };
  if ((is_h3(source) || has_minimax_config(source)) && has_fused_qkv(source)) {
    const QkvVerdict verdict = judge_qkv_order(source, qkv_order);
    // ComfyUI's dialect would claim an order that nothing shows.
    if (!verdict.order && !dialect && !out.single_file && out.dialect == io::Dialect::comfy)
      out.dialect = io::Dialect::modelopt;
    arrange_fused(source, verdict, is_for_comfy(), plan);
    return true;
  }
  require(!qkv_order, source.path(), " is no H3 denoiser with a fused qkv_proj, so it takes no --qkv-order");
  if (!is_for_comfy()) return false;
  if (is_h3(source)) {
    take_original_names(source, plan);
  } else if (qwen_vl::is_encoder(source)) {
    rename_encoder(source, plan);
  } else {
    require(out.dialect != io::Dialect::comfy || class_of(source).find("MiniMaxH3") == std::string::npos ||
                !source.has_layer("decoder.proj_in"),
            source.path(),
            " is H3's video VAE under diffusers' names, which ComfyUI cannot load. Convert ComfyUI's own ",
            "file of it, or choose another dialect");
    return false;
  }
  return true;
}

}  // namespace halfbyte::models::h3
