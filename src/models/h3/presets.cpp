#include <cmath>
#include <numbers>

#include "core/error.h"
#include "models/h3/family.h"
#include "models/h3/layout.h"
#include "models/h3_vae/presets.h"
#include "models/qwen_vl/config.h"

namespace halfbyte::models::h3 {
namespace {

using nn::TensorRole, nn::TensorSpec;

constexpr int64_t kBytes = 256;
/// In Qwen's vocabulary <|vision_start|> comes this far after <|endoftext|>.
constexpr int64_t kVisionStartOffset = 9;

/// Smooth curves over time, as a real table's are.
Tensor time_table(const Config& config) {
  Tensor table = Tensor::empty({config.time_table_rows, config.time_width}, DType::f32);
  for (int64_t row = 0; row < table.rows(); ++row) {
    const double time = static_cast<double>(row) / static_cast<double>(table.rows() - 1);
    for (int64_t k = 0; k < table.cols(); ++k)
      table.row<float>(row)[k] = static_cast<float>(std::cos(std::numbers::pi * static_cast<double>(k + 1) * time / 2));
  }
  return table;
}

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

/// As ComfyUI's AWQ file, but for its embedding, which is bf16 here.
SynthModel describe_text_encoder(const qwen_vl::Config& config, Format format) {
  SynthModel model{.dialect = io::Dialect::comfy, .tensors = qwen_vl::vision_tensors(config)};
  for (TensorSpec& spec : qwen_vl::text_tensors(config)) {
    if (spec.role == TensorRole::embedding) spec.init.deviation = nn::fan_in_deviation(spec.shape[1]);
    model.tensors.push_back(spec);
    if (format == Format::nvfp4 && (spec.name.ends_with("o_proj") || spec.name.ends_with("down_proj")))
      model.tensors.push_back(nn::parameter(spec.stored + ".pre_quant_scale", {spec.shape[1]}, {1, 0.05F}));
  }
  return model;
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

SynthModel describe_pipeline(const Config& denoiser, bool is_tiny, Format format) {
  const Json json = is_tiny ? tiny_text_config(denoiser.blocks) : qwen_vl::released_config(denoiser.blocks);
  const qwen_vl::Config text = qwen_vl::Config::read(json);
  SynthModel folder;
  const auto add = [&](const char* path, SynthModel part) { folder.parts.emplace_back(std::move(part)).path = path; };
  add("diffusion_models/denoiser.safetensors", describe_h3(denoiser));
  add("text_encoders/text_encoder.safetensors", describe_text_encoder(text, format));
  add("vae/video_vae.safetensors", describe_video_vae(is_tiny ? h3_vae::tiny_video_vae() : h3_vae::VideoConfig{}));
  add("vae/audio_vae.safetensors", describe_audio_vae(is_tiny ? h3_vae::tiny_audio_vae() : h3_vae::AudioConfig{}));
  folder.text_files = {{"tokenizer/vocab.json", byte_vocabulary(text.picture_start_token - kVisionStartOffset).dump()},
                       {"tokenizer/merges.txt", "#version: 0.2\n"}};
  if (is_tiny) folder.text_files["text_encoders/config.json"] = json.dump(2);
  return folder;
}

}  // namespace

SynthModel describe_h3(const Config& config) {
  HB_ASSERT(config.is_pruned());
  SynthModel model{.dialect = io::Dialect::comfy, .tensors = tensors_of({.config = config})};
  for (TensorSpec& spec : model.tensors) {
    if (spec.full_precision) spec.init.dtype = DType::f32;
    // Shifts, scales and gates then have a deviation of 0.36, of which 0.2 varies with time.
    if (spec.name.ends_with(kAdaln)) spec.init = {.deviation = 0.1F, .dtype = DType::f16, .bias_deviation = 0.3F};
    if (spec.name == kTimeTable) spec.init.values = time_table(config);
  }
  model.tensors.push_back(nn::parameter(std::string(kRopeFrequencies), {config.rope_frequencies},
                                        {.dtype = DType::f32, .values = Tensor::from(usual_rope_frequencies(config))}));
  return model;
}

SynthModel describe_h3_lora(const Config& config, int64_t rank) {
  SynthModel model{.dialect = io::Dialect::comfy};
  for (const TensorSpec& layer : tensors_of({.config = config})) {
    if (layer.role != TensorRole::projection) continue;
    nn::append(model.tensors, "diffusion_model." + layer.name,
               {nn::parameter(".lora_A.weight", {rank, layer.shape[1]}, {0, nn::fan_in_deviation(layer.shape[1])}),
                nn::parameter(".lora_B.weight", {layer.shape[0], rank}, {0, 0.1F * nn::fan_in_deviation(rank)})});
  }
  return model;
}

std::vector<Preset> presets() {
  const auto preset = [](std::string_view name, const Config& sizes, auto describe) {
    return Preset{name, sizes.blocks, [=](const PresetOptions& options) {
                    Config config = sizes;
                    config.blocks = options.layers;
                    return describe(config, options.format);
                  }};
  };
  const auto denoiser = [](const Config& config, Format /*format*/) { return describe_h3(config); };
  const auto lora = [](const Config& config, Format /*format*/) { return describe_h3_lora(config, 64); };
  const auto fast = [](Config config, Format /*format*/) {
    config.has_gates = true;
    return describe_h3(config);
  };
  const auto pipeline = [](const Config& config, Format format) {
    return describe_pipeline(config, config.hidden == kTinyH3.hidden, format);
  };
  return {preset("h3", {}, denoiser),           preset("h3-lora", {}, lora),
          preset("h3-tiny", kTinyH3, denoiser), preset("h3-tiny-lora", kTinyH3, lora),
          preset("h3-fast", {}, fast),          preset("h3-tiny-fast", kTinyH3, fast),
          preset("h3-pipeline", {}, pipeline),  preset("h3-pipeline-tiny", kTinyH3, pipeline)};
}

}  // namespace halfbyte::models::h3
