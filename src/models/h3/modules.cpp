#include "models/h3/modules.h"

#include <cmath>

#include "core/error.h"

namespace halfbyte::models::h3 {
namespace {

using enum Module::Kind;

void add_block(std::vector<Module>& modules, const Config& config, const std::string& prefix,
               const std::string& diffusers_prefix, bool has_adaln) {
  const int64_t hidden = config.hidden;
  std::vector<Module> block{
      {"norm1", {"norm1"}, gain, hidden},
      {"attn.qkv_proj", {"attn.to_q", "attn.to_k", "attn.to_v"}, qkv, 3 * config.inner(), hidden},
      {"attn.q_norm", {"attn.norm_q"}, gain, config.head_dim},
      {"attn.k_norm", {"attn.norm_k"}, gain, config.head_dim},
      {"attn.out_proj", {"attn.to_out.0"}, projection, hidden, config.inner()},
      {"norm2", {"norm2"}, gain, hidden},
      {"mlp.fc1", {"ff.net.0.proj"}, fc1, 2 * config.ffn, hidden},
      {"mlp.fc2", {"ff.net.2"}, projection, hidden, config.ffn},
  };
  if (has_adaln) {
    block.push_back({std::string(kAdaln), {std::string(kAdaln)}, adaln, config.adaln_width(), config.time_width});
    if (config.has_gates) block.push_back(gate_module(config));
  }
  for (Module& module : block) {
    module.name.insert(0, prefix);
    for (std::string& name : module.diffusers_names) name.insert(0, diffusers_prefix);
    modules.push_back(module);
  }
}

}  // namespace

std::string block_prefix(int64_t index) { return cat("blocks.", index, "."); }

std::string refiner_prefix(int64_t index) { return cat("token_refiner.blocks.", index, "."); }

Module gate_module(const Config& config) {
  return {std::string(kGate), {std::string(kGate)}, projection, config.inner(), config.hidden};
}

std::vector<Module> modules_of(const Config& config) {
  const int64_t hidden = config.hidden;
  std::vector<Module> modules{
      {"video_patch_proj", {"proj_in"}, precise, hidden, config.video_row_width()},
      {"audio_patch_proj", {"audio_proj_in"}, precise, hidden, config.audio_channels},
      {"condition_proj", {"context_embedder"}, text_in, hidden, config.text_width},
      {"token_refiner.final_norm", {"token_refiner.final_norm"}, gain, hidden},
      {"final_layer.norm", {"norm_out.norm"}, gain, hidden},
      {"final_layer.adaln_proj.linear", {"norm_out.linear"}, adaln, 2 * hidden, config.time_width},
      {"final_layer.video_out", {"proj_out"}, precise, config.video_row_width(), hidden},
      {"final_layer.audio_out", {"audio_proj_out"}, precise, config.audio_channels, hidden},
  };
  if (!config.is_pruned()) {
    const int64_t middle = config.time_hidden;
    const int64_t outputs = config.basis_inputs > 0 ? config.basis_inputs : config.time_width;
    modules.push_back({"time_embedder.proj_in", {"time_embedder.linear_1"}, precise, middle, config.sinusoid_width});
    modules.push_back({"time_embedder.proj_out", {"time_embedder.linear_2"}, precise, outputs, middle});
    if (const std::string name(kTimeBasis); config.basis_inputs > 0)
      modules.push_back({name, {name}, basis, config.time_width, outputs});
  }
  for (int64_t index = 0; index < config.refiner_blocks; ++index) {
    add_block(modules, config, refiner_prefix(index), cat("token_refiner.refiner_blocks.", index, "."), false);
  }
  for (int64_t index = 0; index < config.blocks; ++index) {
    add_block(modules, config, block_prefix(index), cat("transformer_blocks.", index, "."), true);
  }
  return modules;
}

std::vector<float> usual_rope_frequencies(const Config& config) {
  std::vector<float> frequencies(config.rope_frequencies);
  for (int64_t i = 0; i < config.rope_frequencies; ++i) {
    const double exponent = static_cast<double>(i) / static_cast<double>(config.rope_frequencies);
    frequencies[i] = 1 / static_cast<float>(std::pow(config.rope_base, exponent));
  }
  return frequencies;
}

std::vector<RowRun> reordering(const Module& module, const Config& config, bool has_diffusers_name, QkvOrder order) {
  if (module.kind == fc1 && has_diffusers_name) return {{config.ffn, 2 * config.ffn}, {0, config.ffn}};
  if (module.kind != qkv || has_diffusers_name || order == QkvOrder::banded) return {};
  std::vector<RowRun> runs;
  for (int64_t band = 0; band < 3; ++band) {
    for (int64_t head = 0; head < config.heads; ++head) {
      const int64_t begin = (3 * head + band) * config.head_dim;
      runs.push_back({begin, begin + config.head_dim});
    }
  }
  return runs;
}

}  // namespace halfbyte::models::h3
