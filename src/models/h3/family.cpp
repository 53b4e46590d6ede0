#include "models/h3/family.h"

#include <algorithm>

#include "core/error.h"
#include "models/h3/reader.h"

namespace halfbyte::models::h3 {
namespace {

/// The stored rows of diffusers' layer `index` of a module that has its original name.
std::vector<RowRun> diffusers_rows(const Module& module, int64_t index, const Layout& layout) {
  const Config& config = layout.config;
  // Exchanging fc1's halves is its own inverse.
  if (module.kind != Module::Kind::qkv) return reordering(module, config, true, QkvOrder::banded);
  const std::vector<RowRun> heads = reordering(module, config, false, layout.qkv_order);
  if (heads.empty()) return {{index * config.inner(), (index + 1) * config.inner()}};
  return {heads.begin() + index * config.heads, heads.begin() + (index + 1) * config.heads};
}

nn::TensorTable framework_tensors(const io::Checkpoint& checkpoint, std::optional<QkvOrder> order) {
  const Reader reader(checkpoint, order);
  const Layout& layout = reader.layout();
  nn::TensorTable table;
  if (layout.config.is_pruned()) table.emplace_back(tensors_of(layout).front()).name = "time_embedder.table";
  for (const auto& [name, module] : reader.modules()) {
    const nn::TensorTable stored = reader.tensors(module);
    for (int64_t index = 0; reader.has(module) && index < std::ssize(module.diffusers_names); ++index) {
      nn::TensorSpec& spec = table.emplace_back(stored.at(layout.has_diffusers_names ? index : 0));
      spec.name = cat(module.diffusers_names[index], spec.is_layer() ? "" : ".weight");
      spec.row_order = layout.has_diffusers_names ? std::vector<RowRun>() : diffusers_rows(module, index, layout);
    }
  }
  return table;
}

/// The arguments of diffusers' transformer, and two more for halfbyte.torch: `time_table_rows` and `inv_freq`.
Json framework_config(const io::Checkpoint& checkpoint) {
  const Reader reader(checkpoint, QkvOrder::banded);  // the order changes no size
  reader.require_whole();
  const Config& config = reader.config();
  require(!config.has_gates, checkpoint.path(), " is a FastH3 model, whose gates (", kGate,
          ") diffusers does not have. Run it with halfbyte.load");
  require(config.basis_inputs == 0, checkpoint.path(), " has ", kTimeBasis,
          ", which diffusers does not. Run it with halfbyte.load");
  Json::Array frequencies;
  for (const double frequency : reader.rope_frequencies()) frequencies.emplace_back(frequency);
  // A pruned model has no time embedder, but diffusers builds one.
  return Json::Object{{"num_attention_heads", config.heads},
                      {"attention_head_dim", config.head_dim},
                      {"hidden_size", config.hidden},
                      {"num_layers", config.blocks},
                      {"num_refiner_layers", config.refiner_blocks},
                      {"ffn_dim", config.ffn},
                      {"in_channels", config.video_channels},
                      {"audio_in_channels", config.audio_channels},
                      {"text_dim", config.text_width},
                      {"freq_dim", std::max<int64_t>(config.sinusoid_width, 2)},
                      {"time_embed_hidden_dim", std::max<int64_t>(config.time_hidden, 1)},
                      {"time_embed_dim", config.time_width},
                      {"rope_freq_dim", config.rope_frequencies},
                      {"rope_theta", config.rope_base},
                      {"norm_eps", static_cast<double>(config.norm_eps)},
                      {"qk_norm_eps", static_cast<double>(config.qk_norm_eps)},
                      {"final_norm_eps", static_cast<double>(config.final_norm_eps)},
                      {"time_table_rows", config.time_table_rows},
                      {"inv_freq", frequencies}};
}

}  // namespace

Family family() {
  return {.name = "h3",
          .kind = Family::Kind::video,
          .recognises = is_h3,
          .defaults = {.cpu = {DType::f32, Precision::w4a8, Recipe::int8_block},
                       .gpu = {DType::bf16, Precision::w4a8, Recipe::int8_hadamard}},
          .options = {"lora", "max_memory", "attention", "qkv_order", "sparse"},
          .tensors = [](const io::Checkpoint& checkpoint) { return tensors_of(find_sizes(checkpoint)); },
          .presets = presets(),
          .stages = stages(),
          .open_layers = open_layers,
          .framework_tensors = framework_tensors,
          .framework_config = framework_config,
          .arrange = arrange};
}

}  // namespace halfbyte::models::h3
