#include "models/qwen_vl/config.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "core/error.h"
#include "io/tensor_files.h"
#include "models/naming.h"
#include "models/qwen/family.h"
#include "models/settings.h"

namespace halfbyte::models::qwen_vl {
namespace {

constexpr int64_t kLeastPixels = 65'536;
constexpr int64_t kMostPixels = 16'777'216;

int64_t size_of(const Json& value) { return size_setting(value, 1 << 16); }

int64_t pixel_bound(const Json& preprocessor, const char* key, const char* size_key, int64_t usual) {
  const Json& bound = preprocessor[key].is_null() ? preprocessor["size"][size_key] : preprocessor[key];
  return bound.is_null() ? usual : size_setting(bound, INT32_MAX);
}

/// One number for all colours, or one for each.
void read_colours(const Json& setting, double least, std::array<float, 3>& values) {
  if (setting.is_null()) return;
  require(!setting.is_array() || setting.array().size() == 3, setting.where(), " must have three entries");
  for (size_t colour = 0; colour < 3; ++colour) {
    const Json& value = setting.is_array() ? setting.array()[colour] : setting;
    values.at(colour) = static_cast<float>(number_setting(&value, 0, least, 1e6));
  }
}

void apply_preprocessor(const Json& preprocessor, VisionConfig& vision) {
  constexpr int64_t kBicubic = 3;
  for (const auto& [key, size] : {std::pair{"patch_size", vision.patch},
                                  {"temporal_patch_size", vision.patch_frames},
                                  {"merge_size", vision.merge}}) {
    require(preprocessor[key].integer_or(size) == size, preprocessor[key].where(), " is not the vision tower's ", size);
  }
  require(preprocessor["resample"].integer_or(kBicubic) == kBicubic, preprocessor["resample"].where(),
          " is not 3, and only bicubic resampling is supported");
  const bool resizes = preprocessor["do_resize"].boolean_or(true);
  vision.least_pixels = resizes ? pixel_bound(preprocessor, "min_pixels", "shortest_edge", kLeastPixels) : 1;
  vision.most_pixels = resizes ? pixel_bound(preprocessor, "max_pixels", "longest_edge", kMostPixels) : INT32_MAX;
  if (!preprocessor["do_rescale"].boolean_or(true)) {
    vision.full_scale = 1;
  } else if (const Json& factor = preprocessor["rescale_factor"]; !factor.is_null()) {
    vision.full_scale = static_cast<float>(1 / number_setting(&factor, 0, 1e-6, 1e6));
  }
  if (preprocessor["do_normalize"].boolean_or(true)) {
    read_colours(preprocessor["image_mean"], -1e6, vision.pixel_mean);
    read_colours(preprocessor["image_std"], 1e-6, vision.pixel_std);
  } else {
    vision.pixel_mean.fill(0);
    vision.pixel_std.fill(1);
  }
}

VisionConfig read_vision(const Json& json, const Json& preprocessor) {
  const int64_t positions = size_of(json.at("num_position_embeddings"));
  VisionConfig vision{.blocks = size_of(json.at("depth")),
                      .width = size_of(json.at("hidden_size")),
                      .heads = size_of(json.at("num_heads")),
                      .ffn = size_of(json.at("intermediate_size")),
                      .patch = size_setting(json.at("patch_size"), 256),
                      .patch_frames = size_setting(json.at("temporal_patch_size"), 16),
                      .merge = size_setting(json.at("spatial_merge_size"), 16),
                      .position_side = std::llround(std::sqrt(positions)),
                      .deepstack = {}};
  apply_preprocessor(preprocessor, vision);
  require(vision.width % (4 * vision.heads) == 0, json.where(), ": ", vision.heads, " heads do not divide the width ",
          vision.width, " into multiples of 4");
  require(vision.position_side * vision.position_side == positions, json["num_position_embeddings"].where(), " is ",
          positions, ", which is no square");
  require(json["hidden_act"].string_or("gelu_pytorch_tanh") == "gelu_pytorch_tanh", json["hidden_act"].where(),
          " must be gelu_pytorch_tanh");
  for (const Json& block : json.at("deepstack_visual_indexes").array())
    vision.deepstack.push_back(
        size_setting(block, vision.blocks - 1, vision.deepstack.empty() ? 0 : vision.deepstack.back() + 1));
  return vision;
}

std::array<int64_t, 3> read_sections(const Json& text) {
  const Json& scaling = text["rope_scaling"]["mrope_section"];
  const Json& sections = scaling.is_null() ? text["rope_parameters"]["mrope_section"] : scaling;
  if (sections.is_null()) return {24, 20, 20};
  require(sections.array().size() == 3, sections.where(), " must have three entries");
  return {size_of(sections.array()[0]), size_of(sections.array()[1]), size_of(sections.array()[2])};
}

/// The index of the language layer that holds the tensor, or -1.
int64_t layer_of(std::string_view name) {
  constexpr std::string_view kStem = "layers.";
  const size_t place = name.find(kStem);
  int64_t index = -1;
  if (place != std::string_view::npos) std::from_chars(name.data() + place + kStem.size(), name.end(), index);
  return index;
}

bool has_vl_config(const io::Checkpoint& checkpoint) {
  const Json& type = checkpoint.config()["model_type"];
  return type.is_string() && type.string() == "qwen3_vl";
}

nn::TensorSpec biased_layer(const char* name, int64_t rows, int64_t cols) {
  return {.name = name, .shape = {rows, cols}, .role = nn::TensorRole::dense, .bias = nn::Bias::required};
}

nn::TensorTable layer_norm(int64_t width) {
  return {nn::parameter("weight", {width}, {1, 0.05F}), nn::parameter("bias", {width}, {0, 0.02F})};
}

void add_merger(const Config& config, const std::string& prefix, int64_t norm_width, nn::TensorTable& table) {
  const int64_t width = config.vision.merged_width();
  nn::append(table, prefix + "norm.", layer_norm(norm_width));
  nn::append(table, prefix,
             {biased_layer("linear_fc1", width, width), biased_layer("linear_fc2", config.text.hidden, width)});
}

Json read_processor(const io::Checkpoint& checkpoint, const char* key, const char* file) {
  const auto read = [](const std::string& path) { return io::path_exists(path) ? Json::read_file(path) : Json(); };
  for (const char* folder : {"/../processor/", "/"}) {
    // transformers 5 saves all of a processor's settings in one file, and prefers that one.
    Json settings = read(cat(checkpoint.folder(), folder, "processor_config.json"))[key];
    if (settings.is_null()) settings = read(cat(checkpoint.folder(), folder, file));
    if (!settings.is_null()) return settings;
  }
  return {};
}

}  // namespace

Json read_preprocessor(const io::Checkpoint& checkpoint) {
  return read_processor(checkpoint, "image_processor", "preprocessor_config.json");
}

Json released_config(int64_t layers) {
  const Json text =
      Json::Object{{"hidden_size", 5120},       {"intermediate_size", 25600},        {"num_hidden_layers", layers},
                   {"num_attention_heads", 64}, {"num_key_value_heads", 8},          {"head_dim", 128},
                   {"vocab_size", 151936},      {"max_position_embeddings", 262144}, {"rms_norm_eps", 1e-6},
                   {"rope_theta", 5e6}};
  const Json vision = Json::Object{{"depth", 27},
                                   {"hidden_size", 1152},
                                   {"num_heads", 16},
                                   {"intermediate_size", 4304},
                                   {"patch_size", 16},
                                   {"temporal_patch_size", 2},
                                   {"spatial_merge_size", 2},
                                   {"num_position_embeddings", 2304},
                                   {"deepstack_visual_indexes", Json::Array{8, 16, 24}}};
  return Json::Object{{"model_type", "qwen3_vl"},        {"text_config", text},           {"vision_config", vision},
                      {"vision_start_token_id", 151652}, {"vision_end_token_id", 151653}, {"image_token_id", 151655}};
}

Config Config::read(const Json& config, const Json& preprocessor) {
  qwen::Config text = qwen::Config::read(config);
  text.windows.resize(static_cast<size_t>(std::min(text.layers(), kConditioningLayers)));
  const auto token = [&](const char* key) {
    return static_cast<int32_t>(size_setting(config.at(key), text.vocabulary - 1, 0));
  };
  // Only a prompt with a clip needs it to be in the vocabulary.
  const Json& clip_token = config["video_token_id"];
  return {
      text,
      read_sections(config.at("text_config")),
      token("image_token_id"),
      clip_token.is_null() ? token("image_token_id") + 1 : static_cast<int32_t>(size_setting(clip_token, INT32_MAX, 0)),
      token("vision_start_token_id"),
      token("vision_end_token_id"),
      read_vision(config.at("vision_config"), preprocessor),
      "model.",
      "visual."};
}

Config Config::of(const io::Checkpoint& checkpoint) {
  require(is_encoder(checkpoint), checkpoint.path(), " is not H3's text encoder: it has no Qwen3-VL layers");
  int64_t stored = 1;
  for (const std::string& name : checkpoint.names()) stored = std::max(stored, layer_of(name) + 1);
  const int64_t layers = checkpoint.is_single_file() ? std::min(stored, kConditioningLayers) : kConditioningLayers;
  Config config = has_vl_config(checkpoint) ? read(checkpoint.config(), read_preprocessor(checkpoint))
                                            : read(released_config(layers));
  const Json clips = read_processor(checkpoint, "video_processor", "video_preprocessor_config.json");
  VisionConfig& vision = config.vision;
  vision.least_clip_pixels = pixel_bound(clips, "min_pixels", "shortest_edge", vision.least_clip_pixels);
  vision.most_clip_pixels = pixel_bound(clips, "max_pixels", "longest_edge", vision.most_clip_pixels);
  config.text_root = models::text_root(checkpoint);
  if (!checkpoint.files().names_under("model.visual.").empty()) config.vision_root = "model.visual.";
  return config;
}

bool is_encoder(const io::Checkpoint& checkpoint) {
  const auto is_deepstack = [](const std::string& name) {
    return name.find("visual.deepstack_merger_list.") != std::string::npos;
  };
  return checkpoint.has(models::text_root(checkpoint) + "layers.0.self_attn.q_norm.weight") &&
         (has_vl_config(checkpoint) || std::ranges::any_of(checkpoint.names(), is_deepstack));
}

bool reads_tensor(std::string_view name, bool with_pictures) {
  if (name.find("visual.") != std::string_view::npos) return with_pictures;
  const int64_t layer = layer_of(name);
  return layer >= 0 ? layer < kConditioningLayers : name.find("embed_tokens.") != std::string_view::npos;
}

nn::TensorTable text_tensors(const Config& config) {
  nn::TensorTable table = qwen::tensors_of(config.text, config.text_root);
  table.erase(std::ranges::find(table, nn::TensorRole::embedding, &nn::TensorSpec::role) + 1, table.end());
  return table;
}

nn::TensorTable vision_tensors(const Config& config) {
  const VisionConfig& vision = config.vision;
  const int64_t width = vision.width;
  const Shape patch{width, 3, vision.patch_frames, vision.patch, vision.patch};
  nn::TensorTable table{
      nn::parameter("patch_embed.proj.weight", patch, {0, nn::fan_in_deviation(element_count(patch) / width)}),
      nn::parameter("patch_embed.proj.bias", {width}, {0, 0.02F}),
      {.name = "pos_embed",
       .shape = {vision.position_side * vision.position_side, width},
       .role = nn::TensorRole::embedding,
       .init = {0, nn::fan_in_deviation(width)}}};
  for (int64_t index = 0; index < vision.blocks; ++index) {
    const std::string block = cat("blocks.", index, ".");
    for (const char* norm : {"norm1.", "norm2."}) nn::append(table, block + norm, layer_norm(width));
    nn::append(table, block,
               {biased_layer("attn.qkv", 3 * width, width), biased_layer("attn.proj", width, width),
                biased_layer("mlp.linear_fc1", vision.ffn, width), biased_layer("mlp.linear_fc2", width, vision.ffn)});
  }
  add_merger(config, "merger.", width, table);
  for (size_t index = 0; index < vision.deepstack.size(); ++index)
    add_merger(config, cat("deepstack_merger_list.", index, "."), vision.merged_width(), table);
  for (nn::TensorSpec& spec : table) spec.stored = config.vision_root + spec.name;
  return table;
}

}  // namespace halfbyte::models::qwen_vl
