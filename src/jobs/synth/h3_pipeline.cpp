#include "jobs/synth/h3_pipeline.h"

#include <cmath>

#include "core/error.h"
#include "io/staging.h"
#include "jobs/synth/h3.h"
#include "jobs/synth/h3_vae.h"
#include "models/qwen_vl/config.h"

namespace halfbyte::jobs {
namespace {

namespace qwen_vl = models::qwen_vl;

constexpr int64_t kBytes = 256;
/// In Qwen's vocabulary <|vision_start|> comes this far after <|endoftext|>.
constexpr int64_t kVisionStartOffset = 9;
constexpr float kGainDeviation = 0.05F;
constexpr float kBiasDeviation = 0.02F;

Json tiny_text_config(int64_t layers) {
  Json config = qwen_vl::released_config(layers);
  const auto change = [&](const char* section, const Json::Object& sizes) {
    Json changed = config[section];
    for (const auto& [key, size] : sizes) changed.set(key, size);
    config.set(section, changed);
  };
  change("text_config", {{"hidden_size", kTinyH3.text_width},
                         {"intermediate_size", 128},
                         {"num_attention_heads", 2},
                         {"num_key_value_heads", 1},
                         {"vocab_size", kBytes + 64}});
  change("vision_config", {{"depth", 3},
                           {"hidden_size", 144},
                           {"num_heads", 2},
                           {"intermediate_size", 64},
                           {"num_position_embeddings", 25},
                           {"deepstack_visual_indexes", Json::Array{0, 1}}});
  config.set("vision_start_token_id", kBytes + kVisionStartOffset);
  config.set("vision_end_token_id", kBytes + kVisionStartOffset + 1);
  config.set("image_token_id", kBytes + kVisionStartOffset + 3);
  return config;
}

void add_dense_module(const qwen_vl::Module& module, SynthInventory& inventory) {
  const bool is_norm = module.kind == qwen_vl::Module::Kind::norm;
  const auto inputs = static_cast<float>(element_count({module.shape.begin() + 1, module.shape.end()}));
  inventory.tensors.push_back({module.name + ".weight", module.shape, DType::bf16, is_norm ? 1.0F : 0.0F,
                               is_norm ? kGainDeviation : 1 / std::sqrt(inputs)});
  if (module.has_bias)
    inventory.tensors.push_back({module.name + ".bias", {module.shape[0]}, DType::bf16, 0, kBiasDeviation});
}

/// As ComfyUI's AWQ file, but for its embedding, which is bf16 here.
SynthInventory describe_text_encoder(const qwen_vl::Config& config, Format format) {
  SynthInventory inventory{.dialect = io::Dialect::comfy};
  for (const qwen_vl::Module& module : text_modules(config)) {
    if (module.kind != qwen_vl::Module::Kind::layer) {
      add_dense_module(module, inventory);
      continue;
    }
    inventory.layers.push_back({module.name, module.shape[0], module.shape[1]});
    if (format == Format::nvfp4 && (module.name.ends_with("o_proj") || module.name.ends_with("down_proj")))
      inventory.tensors.push_back(
          {module.name + ".pre_quant_scale", {module.shape[1]}, DType::bf16, 1, kGainDeviation});
  }
  for (const qwen_vl::Module& module : vision_modules(config)) add_dense_module(module, inventory);
  return inventory;
}

/// GPT-2's alphabet gives each byte a visible character: its own if it has one, and else the next from U+0100 on.
Json byte_vocabulary(int64_t end_of_text) {
  Json::Object vocabulary;
  int64_t spare = kBytes;
  for (int64_t byte = 0; byte < kBytes; ++byte) {
    const bool is_visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    const int64_t code = is_visible ? byte : spare++;
    const std::string two_bytes{static_cast<char>(0xC0 | code >> 6), static_cast<char>(0x80 | (code & 0x3F))};
    vocabulary.emplace_back(code < 0x80 ? std::string(1, static_cast<char>(code)) : two_bytes, byte);
  }
  vocabulary.emplace_back("<|endoftext|>", end_of_text);
  return vocabulary;
}

SynthResult write_pipeline(bool is_tiny, const std::string& output, const SynthOptions& options,
                           const Progress& progress) {
  require(!output.ends_with(".safetensors"), "this preset is a folder of several files; name a folder, not ", output);
  h3::Config denoiser = is_tiny ? kTinyH3 : h3::Config{};
  if (options.layers > 0) denoiser.blocks = options.layers;
  const Json text_json = is_tiny ? tiny_text_config(denoiser.blocks) : qwen_vl::released_config(denoiser.blocks);
  const qwen_vl::Config text = qwen_vl::Config::read(text_json);
  const std::vector<std::pair<std::string, SynthInventory>> parts{
      {"diffusion_models/denoiser.safetensors", describe_h3(denoiser)},
      {"text_encoders/text_encoder.safetensors", describe_text_encoder(text, options.format)},
      {"vae/video_vae.safetensors", describe_video_vae(is_tiny ? tiny_video_vae() : models::h3_vae::VideoConfig{})},
      {"vae/audio_vae.safetensors", describe_audio_vae(is_tiny ? tiny_audio_vae() : models::h3_vae::AudioConfig{})}};

  io::Staging folder(output, io::Staging::Kind::folder);
  SynthResult total{output};
  int64_t written = 0;
  for (const auto& [name, inventory] : parts) {
    const SynthResult part = synth(inventory, cat(folder.path(), "/", name), options, [&](int64_t done, int64_t all) {
      constexpr int64_t kSteps = 1000;
      if (progress) progress(kSteps * written + kSteps * done / all, kSteps * std::ssize(parts));
    });
    total = {output, total.tensors + part.tensors, total.weights + part.weights, total.bytes + part.bytes};
    ++written;
  }
  if (is_tiny) io::write_text_file(folder.path() + "/text_encoders/config.json", text_json.dump(2));
  io::write_text_file(folder.path() + "/tokenizer/vocab.json",
                      byte_vocabulary(text.picture_start_token - kVisionStartOffset).dump());
  io::write_text_file(folder.path() + "/tokenizer/merges.txt", "#version: 0.2\n");
  folder.publish();
  return total;
}

}  // namespace

SynthResult synth_h3_pipeline(const std::string& output, const SynthOptions& options, const Progress& progress) {
  return write_pipeline(false, output, options, progress);
}

SynthResult synth_tiny_h3_pipeline(const std::string& output, const SynthOptions& options, const Progress& progress) {
  return write_pipeline(true, output, options, progress);
}

}  // namespace halfbyte::jobs
