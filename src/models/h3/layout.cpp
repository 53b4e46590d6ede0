#include "models/h3/layout.h"

#include <algorithm>
#include <charconv>

#include "core/error.h"
#include "models/h3/qkv_order.h"

namespace halfbyte::models::h3 {
namespace {

constexpr int64_t kMostBlocks = 1024;

/// The number that follows `stem` in `name`, or -1.
int64_t index_after(std::string_view name, std::string_view stem) {
  int64_t index = -1;
  if (name.starts_with(stem)) std::from_chars(name.data() + stem.size(), name.data() + name.size(), index);
  return index;
}

struct FirstBlock {
  Layout layout;
  int64_t index;
};

/// Finds a block by its AdaLN layer or its attention, in either naming and under any usual prefix.
std::optional<FirstBlock> find_block(const io::Checkpoint& checkpoint) {
  for (const char* prefix : {"", "model.diffusion_model.", "diffusion_model.", "transformer."}) {
    for (const bool is_diffusers : {false, true}) {
      const std::string stem = cat(prefix, is_diffusers ? "transformer_blocks." : "blocks.");
      for (const std::string& layer : checkpoint.layers()) {
        const int64_t index = index_after(layer, stem);
        if (index < 0 || layer != cat(stem, index, is_diffusers ? ".attn.to_q" : ".attn.qkv_proj")) continue;
        const std::string block = cat(stem, index, ".");
        if (checkpoint.has_layer(cat(block, kAdaln)) || checkpoint.has(cat(prefix, kTimeTable)) ||
            checkpoint.has_layer(cat(prefix, is_diffusers ? "audio_proj_in" : "audio_patch_proj"))) {
          return FirstBlock{{prefix, is_diffusers}, index};
        }
      }
    }
  }
  return std::nullopt;
}

/// Reads sizes from shapes.
class Sizes {
 public:
  Sizes(const io::Checkpoint& checkpoint, const Layout& layout) : checkpoint_(checkpoint), layout_(layout) {}

  std::string name(std::string_view original, std::string_view diffusers) const {
    return cat(layout_.prefix, layout_.has_diffusers_names ? diffusers : original);
  }

  int64_t count(const std::string& stem) const {
    int64_t highest = -1;
    for (const std::string& key : checkpoint_.names()) {
      highest = std::max(highest, index_after(key, stem));
      require(highest < kMostBlocks, checkpoint_.path(), ": ", key, " has a block number above ", kMostBlocks - 1);
    }
    return highest + 1;
  }

  /// Each leaves `size` alone if the checkpoint lacks the tensor.
  void length(const std::string& key, int64_t& size) const {
    if (checkpoint_.has(key)) size = positive(key, element_count(checkpoint_.shape(key)), 1);
  }
  void rows(const std::string& layer, int64_t& size, int64_t unit = 1) const {
    if (checkpoint_.has_layer(layer)) size = positive(layer, checkpoint_.info(layer).rows, unit);
  }
  void cols(const std::string& layer, int64_t& size, int64_t unit = 1) const {
    if (checkpoint_.has_layer(layer)) size = positive(layer, checkpoint_.info(layer).cols, unit);
  }

 private:
  int64_t positive(const std::string& key, int64_t extent, int64_t unit) const {
    require(extent > 0 && extent % unit == 0, checkpoint_.path(), ": ", key, " has an extent of ", extent,
            ", but H3 needs a positive multiple of ", unit);
    return extent / unit;
  }

  const io::Checkpoint& checkpoint_;
  const Layout& layout_;
};

void read_time_sizes(const io::Checkpoint& checkpoint, const Sizes& sizes, Config& config) {
  const std::string table = sizes.name(kTimeTable, kTimeTable);
  config.time_table_rows = 0;
  if (checkpoint.has(table)) {
    const Shape& shape = checkpoint.shape(table);
    require(shape.size() == 2 && shape[0] >= 2 && shape[1] > 0, checkpoint.path(), ": ", table, " is ", shape,
            ", but must be a matrix of two rows or more");
    config.time_table_rows = shape[0];
    config.time_width = shape[1];
    return;
  }
  const std::string first = sizes.name("time_embedder.proj_in", "time_embedder.linear_1");
  sizes.cols(first, config.sinusoid_width, 2);
  config.sinusoid_width *= 2;
  sizes.rows(first, config.time_hidden);
  sizes.rows(sizes.name("time_embedder.proj_out", "time_embedder.linear_2"), config.time_width);
  if (const std::string basis = sizes.name(kTimeBasis, kTimeBasis); checkpoint.has_layer(basis)) {
    sizes.cols(basis, config.basis_inputs);
    sizes.rows(basis, config.time_width);
  }
}

void read_constants(const Json& json, Config& config) {
  const auto positive = [&](std::string_view key, double fallback) {
    const double value = json[key].number_or(fallback);
    require(value > 0, json[key].where(), " must be positive, not ", value);
    return value;
  };
  config.norm_eps = static_cast<float>(positive("norm_eps", config.norm_eps));
  config.qk_norm_eps = static_cast<float>(positive("qk_norm_eps", config.qk_norm_eps));
  config.final_norm_eps = static_cast<float>(positive("final_norm_eps", config.final_norm_eps));
  config.rope_base = positive("rope_theta", config.rope_base);
  config.rope_frequencies =
      json["rope_freq_dim"].integer_or(json["rope_inv_freq_len"].integer_or(config.rope_frequencies));
  if (const Json& patch = json["patch_size"]; !patch.is_null()) {
    Shape extents;
    for (const Json& extent : patch.array()) extents.push_back(extent.integer());
    require(extents == Shape{1, kPatch, kPatch}, patch.where(), " is ", extents, ", but only [1, 2, 2] is supported");
  }
}

Config read_config(const io::Checkpoint& checkpoint, const Layout& layout, int64_t first_block) {
  const Sizes sizes(checkpoint, layout);
  const std::string stem = sizes.name("blocks.", "transformer_blocks.");
  const auto in_block = [&](std::string_view original, std::string_view diffusers) {
    return cat(stem, first_block, ".", layout.has_diffusers_names ? diffusers : original);
  };
  Config config;
  // What shapes cannot show comes from config.json, if it is the denoiser's own, and from where ComfyUI looks.
  if (checkpoint.config()["_class_name"].string_or("").starts_with("MiniMaxH3"))
    read_constants(checkpoint.config(), config);
  if (const auto header = checkpoint.metadata().find("config"); header != checkpoint.metadata().end())
    read_constants(Json::parse(header->second, cat(checkpoint.path(), ": the header's config"))["transformer"], config);
  config.blocks = sizes.count(stem);
  config.refiner_blocks = sizes.count(sizes.name("token_refiner.blocks.", "token_refiner.refiner_blocks."));
  const std::string qkv = in_block("attn.qkv_proj", "attn.to_q");
  sizes.cols(qkv, config.hidden);
  sizes.rows(sizes.name("video_patch_proj", "proj_in"), config.hidden);
  sizes.length(in_block("attn.q_norm.weight", "attn.norm_q.weight"), config.head_dim);
  sizes.rows(qkv, config.heads, (layout.has_diffusers_names ? 1 : 3) * config.head_dim);
  sizes.rows(in_block("mlp.fc1", "ff.net.0.proj"), config.ffn, 2);
  sizes.cols(in_block(kAdaln, kAdaln), config.time_width);
  sizes.cols(sizes.name("video_patch_proj", "proj_in"), config.video_channels, kPatch * kPatch);
  sizes.cols(sizes.name("audio_patch_proj", "audio_proj_in"), config.audio_channels);
  sizes.cols(sizes.name("condition_proj", "context_embedder"), config.text_width);
  sizes.length(sizes.name(kRopeFrequencies, kRopeFrequencies), config.rope_frequencies);
  read_time_sizes(checkpoint, sizes, config);
  config.has_gates =
      std::ranges::any_of(checkpoint.layers(), [](const std::string& layer) { return layer.ends_with(kGate); });
  require(config.rope_frequencies > 0 && config.rope_frequencies <= config.head_dim / 6, checkpoint.path(), ": ",
          config.rope_frequencies, " RoPE frequencies on three axes do not fit heads of ", config.head_dim);
  return config;
}

void refuse_variants(const io::Checkpoint& checkpoint, const Layout& layout) {
  constexpr std::string_view kVdn = "VDN-H3's linear attention branch";
  constexpr std::array<std::pair<std::string_view, std::string_view>, 4> kVariants{
      {{".linear_attention.", kVdn}, {".to_out_linear.", kVdn}, {".softmax_gate.", kVdn}, {"vsa2", "the vsa2 router"}}};
  for (const std::string& key : checkpoint.names()) {
    for (const auto& [mark, variant] : kVariants) {
      require(key.find(mark) == std::string::npos, checkpoint.path(), ": ", key, " belongs to ", variant,
              ", which is not supported");
    }
  }
  const Sizes sizes(checkpoint, layout);
  const auto refuse_bank = [&](const std::string& head, int64_t width) {
    int64_t rows = width;
    sizes.rows(head, rows);
    require(rows == width || rows % width != 0, checkpoint.path(), ": ", head, " has ", rows, " rows, a bank of ",
            rows / width,
            " output heads, as in FastH3 Omni, which is not supported. PDD's banks run as adapters, with --lora");
  };
  refuse_bank(sizes.name("final_layer.video_out", "proj_out"), layout.config.video_row_width());
  refuse_bank(sizes.name("final_layer.audio_out", "audio_proj_out"), layout.config.audio_channels);
}

void settle_qkv_order(const io::Checkpoint& checkpoint, std::optional<QkvOrder> chosen, Layout& layout) {
  if (layout.has_diffusers_names) {
    require(chosen != QkvOrder::interleaved, checkpoint.path(),
            " stores q, k and v apart, so --qkv-order interleaved cannot apply");
    layout.qkv_evidence = "q, k and v are stored apart";
    return;
  }
  const QkvVerdict verdict = judge_qkv_order(checkpoint, chosen);
  layout.qkv_order = require_qkv_order(checkpoint, verdict);
  layout.qkv_evidence = verdict.reason;
}

}  // namespace

bool is_h3(const io::Checkpoint& checkpoint) { return find_block(checkpoint).has_value(); }

void require_h3(const io::Checkpoint& checkpoint) {
  require(is_h3(checkpoint), checkpoint.path(), " is not a MiniMax-H3 denoiser: it has no block with both ",
          "attn.qkv_proj (or attn.to_q) and adaln_proj.linear");
}

Layout find_sizes(const io::Checkpoint& checkpoint) {
  require_h3(checkpoint);
  const FirstBlock block = find_block(checkpoint).value_or(FirstBlock{});
  Layout layout = block.layout;
  layout.config = read_config(checkpoint, layout, block.index);
  refuse_variants(checkpoint, layout);
  return layout;
}

Layout find_layout(const io::Checkpoint& checkpoint, std::optional<QkvOrder> chosen_order) {
  Layout layout = find_sizes(checkpoint);
  settle_qkv_order(checkpoint, chosen_order, layout);
  return layout;
}

std::vector<std::string> Layout::stored_names(const Module& module) const {
  std::vector<std::string> names = has_diffusers_names ? module.diffusers_names : std::vector{module.name};
  for (std::string& name : names) name.insert(0, prefix);
  return names;
}

nn::TensorTable tensors_of(const Module& module, const Layout& layout) {
  const std::vector<std::string> names = layout.stored_names(module);
  if (module.kind == Module::Kind::gain) {
    nn::TensorSpec gain = nn::norm_weight(module.name, module.rows);
    gain.stored = names[0] + ".weight";
    return {gain};
  }
  const bool is_projection = module.name.starts_with("blocks.") && module.kind != Module::Kind::adaln;
  nn::TensorTable table;
  for (const std::string& name : names) {
    table.push_back({.name = names.size() == 1 ? module.name : name,
                     .shape = {module.rows / std::ssize(names), module.cols},
                     .role = is_projection ? nn::TensorRole::projection : nn::TensorRole::dense,
                     .group = module.name,
                     .bias = module.has_bias() ? nn::Bias::required : nn::Bias::optional,
                     .full_precision = module.runs_in_f32(),
                     .row_order = reordering(module, layout.config, layout.has_diffusers_names, layout.qkv_order),
                     .stored = name});
  }
  return table;
}

nn::TensorTable tensors_of(const Layout& layout) {
  const Config& config = layout.config;
  nn::TensorTable table;
  if (config.is_pruned()) {
    table.push_back(
        nn::parameter(std::string(kTimeTable), {config.time_table_rows, config.time_width}, {.dtype = DType::f32}));
    table.back().stored = cat(layout.prefix, kTimeTable);
  }
  for (const Module& module : modules_of(config)) nn::append(table, "", tensors_of(module, layout));
  return table;
}

}  // namespace halfbyte::models::h3
