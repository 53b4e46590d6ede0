#include "jobs/convert/h3_parts.h"

#include <algorithm>

#include "core/error.h"
#include "io/tensor_files.h"
#include "models/h3/reader.h"
#include "models/h3/schedule.h"
#include "models/qwen/reader.h"
#include "models/qwen_vl/config.h"

namespace halfbyte::jobs {
namespace {

namespace h3 = models::h3;

std::string class_of(const io::Checkpoint& source) {
  const Json& name = source.config()["_class_name"];
  return name.is_string() ? name.string() : "";
}

bool has_fused_qkv(const io::Checkpoint& source) {
  return std::ranges::any_of(source.layers(), [](const std::string& name) { return name.ends_with("attn.qkv_proj"); });
}

void reorder(const io::StoredLayer& layer, const std::string& name, const std::vector<h3::RowRun>& runs,
             ConvertPlan& plan) {
  std::vector<RowPiece> pieces;
  pieces.reserve(runs.size());
  for (const h3::RowRun& run : runs) pieces.push_back({&layer, run.begin, run.end});
  plan.arrangement->assemble(name, pieces);
}

// ComfyUI takes what differs from the released model's settings from the header.
void drop_config(const io::Checkpoint& source, ConvertPlan& plan) {
  if (!class_of(source).starts_with("MiniMaxH3")) return;
  const h3::Config usual;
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
void add_rope_frequencies(const io::Checkpoint& source, const h3::Layout& layout, ConvertPlan& plan) {
  const std::string name = cat(layout.prefix, h3::kRopeFrequencies);
  if (source.has(name)) return;
  plan.new_tensors.push_back(
      {plan.arrangement->name_in_output(name), Tensor::from(h3::usual_rope_frequencies(layout.config))});
}

// Of the prefixes that we read, ComfyUI strips only "model.diffusion_model.".
std::map<std::string, std::string> foreign_prefixes() { return {{"transformer", ""}, {"diffusion_model", ""}}; }

void take_original_names(const io::Checkpoint& source, ConvertPlan& plan) {
  const h3::Reader reader(source, std::nullopt);
  reader.require_whole();
  std::map<std::string, std::string> names = foreign_prefixes();
  const std::string prefix = reader.layout().prefix.starts_with("model.") ? reader.layout().prefix : "";
  for (const auto& [name, module] : reader.modules()) {
    const std::vector<std::string> stored = reader.stored_names(module);
    names[stored[0]] = prefix + name;
    if (stored.size() > 1) {
      std::vector<RowPiece> bands;
      bands.reserve(stored.size());
      for (const std::string& part : stored) bands.push_back({&source.stored(part), 0, source.info(part).rows});
      plan.arrangement->assemble(stored[0], bands);
    } else if (const auto runs = h3::reordering(module, reader.config(), true, h3::QkvOrder::banded); !runs.empty()) {
      reorder(source.stored(stored[0]), stored[0], runs, plan);
    }
  }
  plan.arrangement->rename(std::move(names));
  add_rope_frequencies(source, reader.layout(), plan);
  drop_config(source, plan);
  h3::declare_banded(plan.output.metadata, false);
  plan.notes.emplace_back("diffusers' names became ComfyUI's, with q, k and v joined and the halves of fc1 exchanged");
}

void make_bands(const io::Checkpoint& source, ConvertPlan& plan) {
  for (const std::string& name : source.layers()) {
    if (!name.ends_with("attn.qkv_proj")) continue;
    const int64_t head_rows = h3::qkv_head_rows(source, name);
    require(head_rows > 0, source.files().where(source.stored(name).codes),
            " has no q_norm that divides it into heads, so it cannot be put in ComfyUI's order");
    const int64_t rows = source.info(name).rows;
    const h3::Module module{name, {}, h3::Module::Kind::qkv, rows};
    const h3::Config sizes{.heads = rows / (3 * head_rows), .head_dim = head_rows};
    reorder(source.stored(name), name, h3::reordering(module, sizes, false, h3::QkvOrder::interleaved), plan);
  }
  plan.notes.emplace_back("the rows of q, k and v were put in ComfyUI's three bands");
}

void arrange_fused(const io::Checkpoint& source, const h3::QkvVerdict& verdict, bool for_comfy, ConvertPlan& plan) {
  io::CheckpointPlan& out = plan.output;
  const bool would_imply_an_order = out.dialect == io::Dialect::comfy || h3::has_minimax_config(source) ||
                                    (out.single_file && !source.is_single_file());
  if (!verdict.order && !would_imply_an_order) return;
  const h3::QkvOrder order = h3::require_qkv_order(source, verdict);
  plan.notes.push_back(cat("the source's QKV order is ", name_of(order), " (", verdict.reason, ")"));
  if (order == h3::QkvOrder::interleaved && h3::has_minimax_config(source) && !for_comfy) return;
  if (order == h3::QkvOrder::interleaved) make_bands(source, plan);
  if (for_comfy) plan.arrangement->rename(foreign_prefixes());
  const auto shows_heads = [&](const std::string& name) { return h3::qkv_head_rows(source, name) > 0; };
  if (h3::has_both_ends(source) && std::ranges::any_of(source.layers(), shows_heads))
    add_rope_frequencies(source, h3::find_layout(source, order), plan);
  drop_config(source, plan);
  h3::declare_banded(out.metadata, verdict.is_assumed);
}

// ComfyUI tells H3's encoder from Qwen3-VL 4B and 8B by these very names, so those two keep their own.
void rename_encoder(const io::Checkpoint& source, ConvertPlan& plan) {
  const std::string root = models::qwen::key_root(source);
  const int64_t hidden = source.has_layer(root + "embed_tokens") ? source.info(root + "embed_tokens").cols : 0;
  if (hidden == 2560 || hidden == 4096 || root.empty()) return;
  plan.arrangement->rename(
      {{root.substr(0, root.size() - 1), "model"}, {"model.visual", "visual"}, {root + "visual", "visual"}});
}

}  // namespace

std::optional<h3::QkvVerdict> judge_h3(const io::Checkpoint& source, const ConvertOptions& options) {
  const bool is_fused = (h3::is_h3(source) || h3::has_minimax_config(source)) && has_fused_qkv(source);
  require(is_fused || !options.qkv_order, source.path(),
          " is no H3 denoiser with a fused qkv_proj, so it takes no --qkv-order");
  if (!is_fused) return std::nullopt;
  return h3::judge_qkv_order(source,
                             options.qkv_order ? std::optional(h3::parse_qkv_order(*options.qkv_order)) : std::nullopt);
}

void arrange_h3(const io::Checkpoint& source, const std::optional<h3::QkvVerdict>& verdict, bool for_comfy,
                ConvertPlan& plan) {
  if (h3::is_h3(source)) h3::keep_declared_sampling(source, plan.output.metadata);
  if (verdict) {
    arrange_fused(source, *verdict, for_comfy, plan);
  } else if (for_comfy && h3::is_h3(source)) {
    take_original_names(source, plan);
  } else if (for_comfy && models::qwen_vl::is_encoder(source)) {
    rename_encoder(source, plan);
  } else if (plan.output.dialect == io::Dialect::comfy && !class_of(source).empty()) {
    require(
        class_of(source).find("MiniMaxH3") == std::string::npos || !source.has_layer("decoder.proj_in"), source.path(),
        " is H3's video VAE under diffusers' names, which ComfyUI cannot load. Convert ComfyUI's own file of it, or "
        "choose another dialect");
    plan.notes.push_back(cat("the tensors keep the names of ", class_of(source), ", which ComfyUI may not know"));
  }
}

}  // namespace halfbyte::jobs
