#include "jobs/framework_weights.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "interop/flat_linear.h"
#include "io/rotations.h"
#include "io/stored_layer.h"
#include "jobs/families.h"
#include "models/deepseek_v4/model.h"
#include "models/deepseek_v4/reader.h"
#include "models/h3/reader.h"
#include "models/qwen/reader.h"

namespace halfbyte::jobs {
namespace {

namespace h3 = models::h3;
namespace v4 = models::deepseek_v4;

Options host_options(const Choices& choices, Defaults defaults = {}) {
  defaults.cpu.precision = defaults.gpu.precision = Precision::w4a16;
  Options options = resolve_as_asked(choices, defaults);
  options.device = Device::cpu();
  return options;
}

Defaults defaults_of(const io::Checkpoint& checkpoint) {
  return h3::is_h3(checkpoint) ? family_of(checkpoint).defaults : Defaults{};
}

void require_finite(const Tensor& values, const Shape& shape, const std::string& name) {
  require(values.dtype() == DType::f32 && values.shape() == shape, name, " is ", name_of(values.dtype()), " ",
          values.shape(), ", but the layer needs floats of ", shape);
  require(std::ranges::all_of(values.floats(), [](float value) { return std::isfinite(value); }), name,
          " holds NaN or infinity");
}

void check_rotation(const PairRotation& rotation, int64_t cols, const std::string& name) {
  require(cols % kRotationGroup == 0, name, " has ", cols, " inputs on this rank, but ParoQuant rotates groups of ",
          kRotationGroup, " channels. Use fewer ranks");
  const Tensor& pairs = rotation.pairs;
  require(pairs.dtype() == DType::i16 && pairs.shape() == Shape{pairs.rows(), cols} && pairs.rows() >= 1 &&
              pairs.rows() <= kMostRotationRounds,
          name, ".pairs is ", name_of(pairs.dtype()), " ", pairs.shape(), ", but the layer needs i16 [krot, ", cols,
          "], with a krot of 1 to ", kMostRotationRounds);
  const std::string fault = io::fault_of_pairs(pairs);
  require(fault.empty(), name, ".pairs", fault);
  require_finite(rotation.theta, {pairs.rows(), cols / 2}, name + ".theta");
  require_finite(rotation.channel_scales, {cols}, name + ".channel_scales");
}

LinearWeights checked_layer(Format format, const LoadedProjection& loaded, ThreadPool& threads) {
  const auto& [name, codes, block_scales, global_scale, pre_quant_scale, rotation] = loaded;
  const int64_t cols = 2 * codes.cols();
  const int64_t block = io::block_cols_of(format);
  HB_ASSERT(codes.dtype() == DType::u8 && block_scales.dtype() == DType::u8 && block_scales.is_contiguous());
  require(cols % block == 0 && block_scales.shape() == Shape{codes.rows(), cols / block}, name, " has block scales ",
          block_scales.shape(), ", but ", name_of(format), " ", Shape{codes.rows(), cols}, " has one for ", block,
          " inputs");
  const auto* scales = block_scales.data<uint8_t>();
  const uint8_t nan = format == Format::nvfp4 ? 0x7F : 0xFF;
  require(std::none_of(scales, scales + block_scales.size(), [nan](uint8_t scale) { return (scale & nan) == nan; }),
          name, " has a block scale that is NaN");
  require(std::isfinite(global_scale) && global_scale >= 0, name, " has the global scale ", global_scale,
          ", but a weight's scale must be finite and positive");
  if (pre_quant_scale) require_finite(pre_quant_scale, {cols}, name + ".pre_quant_scale");
  if (rotation) check_rotation(rotation, cols, name);
  const Tensor global_scales = Tensor::from(std::vector<float>(codes.rows(), global_scale));
  return {.matrix = QuantMatrix::pack({format, codes, block_scales, global_scales}, threads),
          .pre_quant_scale = pre_quant_scale,
          .rotation = rotation};
}

/// As transformers holds it; absent if the checkpoint lacks it.
Tensor stored_tensor(const io::Checkpoint& checkpoint, const std::string& name, const Shape& expected) {
  namespace qwen = models::qwen;
  if (!checkpoint.has(name)) return {};
  const bool is_offset_norm = name.ends_with("norm.weight") && !name.ends_with("linear_attn.norm.weight");
  if (is_offset_norm && qwen::has_mlx_norms(checkpoint)) {
    Tensor gain = checkpoint.floats(name, expected);
    for (int64_t i = 0; i < gain.size(); ++i) gain.data<float>()[i] -= 1;
    return gain;
  }
  const Shape stored = qwen::stored_shape(checkpoint, name, expected);
  const Tensor tensor = checkpoint.tensor(name, stored);
  return stored == expected ? tensor : tensor.reshape(expected);
}

}  // namespace

FrameworkWeights::FrameworkWeights(const std::string& path, const Choices& choices)
    : checkpoint_(open_checkpoint(path, choices)),
      ctx_(host_options(choices, defaults_of(checkpoint_))),
      root_(models::qwen::key_root(checkpoint_)) {
  require(choices.qkv_order.empty() || h3::is_h3(checkpoint_), path, " is no H3 denoiser, which alone has a qkv_order");
  if (v4::is_deepseek_v4(checkpoint_)) deepseek_ = std::make_shared<v4::TransformersNames>(checkpoint_);
  if (!h3::is_h3(checkpoint_)) return;
  const auto order = parse_given(choices.qkv_order, io::parse_qkv_order);
  h3_ = std::make_shared<h3::Reader>(checkpoint_, order);
}

Json FrameworkWeights::h3_config() const {
  if (!h3_) return {};
  h3_->require_whole();
  const h3::Config& config = h3_->config();
  require(!config.has_gates, h3_->checkpoint().path(), " is a FastH3 model, whose gates (", h3::kGate,
          ") diffusers does not have. Run it with halfbyte.load");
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
                      {"final_norm_eps", static_cast<double>(config.final_norm_eps)}};
}

Tensor FrameworkWeights::h3_time_table() const {
  return h3_ && h3_->config().is_pruned() ? h3_->time_table() : Tensor();
}

Tensor FrameworkWeights::h3_rope_frequencies() const { return h3_ ? Tensor::from(h3_->rope_frequencies()) : Tensor(); }

std::optional<FrameworkWeights::H3Part> FrameworkWeights::find_h3(const std::string& name) const {
  if (!h3_) return std::nullopt;
  for (const auto& [original, module] : h3_->modules()) {
    const auto found = std::ranges::find(module.diffusers_names, name);
    if (found != module.diffusers_names.end() && h3_->has(module))
      return H3Part{original, found - module.diffusers_names.begin()};
  }
  return std::nullopt;
}

// transformers calls a text model "model", wherever the checkpoint keeps it.
std::string FrameworkWeights::stored_name(const std::string& name) const {
  if (deepseek_) return deepseek_->stored_name(name);
  constexpr std::string_view kHead = "lm_head";
  if (name.starts_with(kHead)) return models::qwen::head_name(checkpoint_) + name.substr(kHead.size());
  constexpr std::string_view kUsualRoot = "model.";
  if (checkpoint_.has(name) || checkpoint_.has_layer(name) || !name.starts_with(kUsualRoot)) return name;
  return root_ + name.substr(kUsualRoot.size());
}

bool FrameworkWeights::has_layer(const std::string& name) const {
  if (const auto part = find_h3(name)) return h3_->module(part->name).kind != h3::Module::Kind::gain;
  return checkpoint_.has_layer(stored_name(name));
}

bool FrameworkWeights::is_packed(const std::string& name) const {
  if (!has_layer(name)) return false;
  const auto part = find_h3(name);
  const std::vector<io::LayerInfo> infos =
      part ? h3_->infos(part->name) : std::vector{checkpoint_.info(stored_name(name))};
  const io::LayerInfo& info = infos.at(infos.size() > 1 && part ? part->index : 0);
  return info.format != Format::dense || info.has_pre_quant_scale;
}

LinearWeights FrameworkWeights::layer(const std::string& name, const io::LayerRequest& request) {
  const auto part = find_h3(name);
  if (!part) return checkpoint_.linear(stored_name(name), ctx_.threads(), request);
  if (last_read_ != part->name) {
    last_parts_ = h3_->linear(part->name, ctx_.threads());
    last_read_ = part->name;
  }
  if (last_parts_.size() > 1) return last_parts_.at(part->index);
  const h3::Module& module = h3_->module(part->name);
  const Rank third{part->index, std::ssize(module.diffusers_names)};
  if (third.count > 1) return split_outputs(last_parts_[0], third, ctx_.threads());
  // Exchanging two halves is its own inverse.
  return h3::reordered(last_parts_[0], h3::reordering(module, h3_->config(), true, h3::QkvOrder::banded),
                       ctx_.threads());
}

PackedLayer FrameworkWeights::packed(const std::vector<std::string>& names, const io::LayerRequest& request, Rank rank,
                                     bool splits_inputs) {
  require(!names.empty(), "no layer of ", checkpoint_.path(), " was named");
  std::vector<LinearWeights> parts;
  std::vector<Tensor> biases;
  bool has_bias = false;
  for (const std::string& name : names) {
    const LinearWeights whole = layer(name, request);
    const LinearWeights& part = parts.emplace_back(splits_inputs ? split_inputs(whole, rank, ctx_.threads())
                                                                 : split_outputs(whole, rank, ctx_.threads()));
    has_bias |= static_cast<bool>(part.bias);
    biases.push_back(part.bias ? part.bias : Tensor::zeros({part.matrix.rows}, DType::f32));
  }
  return {nn::FlatLinear::flatten(nn::Linear(ctx_, parts)), has_bias ? join_rows(biases) : Tensor()};
}

Tensor FrameworkWeights::tensor(const std::string& name, const Shape& expected) {
  if (!h3_) return stored_tensor(checkpoint_, stored_name(name), expected);
  const std::string owner = name.substr(0, name.rfind('.'));
  const auto part = find_h3(owner);
  if (!part) return {};
  if (!has_layer(owner)) return h3_->gain(part->name);
  const LinearWeights dense = layer(owner, {});
  return name.ends_with(".bias") ? dense.bias : dense.matrix.codes;
}

void FrameworkWeights::require_all_used() const {
  if (h3_) return;  // its reader has refused any stranger
  checkpoint_.require_all_used(deepseek_ ? v4::is_draft : models::qwen::is_needless);
}

Tensor pack_projections(Format format, const std::vector<LoadedProjection>& projections, const Choices& choices) {
  Context ctx(host_options(choices));
  std::vector<LinearWeights> parts;
  parts.reserve(projections.size());
  for (const LoadedProjection& projection : projections)
    parts.push_back(checked_layer(format, projection, ctx.threads()));
  return nn::FlatLinear::flatten(nn::Linear(ctx, parts));
}

}  // namespace halfbyte::jobs
