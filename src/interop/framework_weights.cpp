#include "interop/framework_weights.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "io/mapped_file.h"
#include "io/rotations.h"
#include "io/stored_layer.h"
#include "io/tensor_files.h"
#include "models/naming.h"
#include "nn/direct_upload.h"

namespace halfbyte::interop {
namespace {

models::Defaults with_wide_inputs(const models::Family* family) {
  models::Defaults defaults = family == nullptr ? models::Defaults{} : family->defaults;
  defaults.cpu.precision = defaults.gpu.precision = Precision::w4a16;
  return defaults;
}

Options host_options(const LoadOptions& asked, const models::Family* family = nullptr) {
  Options options = runtime::resolve_as_asked(asked, with_wide_inputs(family));
  options.device = Device::cpu();
  return options;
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
  if (!checkpoint.has(name)) return {};
  const bool is_offset_norm = name.ends_with("norm.weight") && !name.ends_with("linear_attn.norm.weight");
  if (is_offset_norm && models::has_mlx_norms(checkpoint)) {
    Tensor gain = checkpoint.floats(name, expected);
    for (int64_t i = 0; i < gain.size(); ++i) gain.data<float>()[i] -= 1;
    return gain;
  }
  const Shape stored = models::stored_shape(checkpoint, name, expected);
  const Tensor tensor = checkpoint.tensor(name, stored);
  return stored == expected ? tensor : tensor.reshape(expected);
}

}  // namespace

FrameworkWeights::FrameworkWeights(const std::string& path, const LoadOptions& asked)
    : checkpoint_(runtime::open_checkpoint(path, asked)),
      family_(models::find_family(checkpoint_)),
      ctx_(host_options(asked, family_)),
      root_(models::text_root(checkpoint_)),
      asked_(asked) {
  runtime::require_applicable(asked, checkpoint_);
  if (family_ == nullptr || family_->framework_tensors == nullptr) return;
  for (const nn::TensorSpec& spec :
       family_->framework_tensors(checkpoint_, runtime::parse_given(asked.qkv_order, io::parse_qkv_order)))
    table_.emplace(spec.name, spec);
}

Json FrameworkWeights::model_config() const {
  return family_ == nullptr || family_->framework_config == nullptr ? Json() : family_->framework_config(checkpoint_);
}

/// Only an entry with a shape; the others merely rename.
const nn::TensorSpec* FrameworkWeights::find(const std::string& name) const {
  const auto found = table_.find(name);
  return found == table_.end() || found->second.shape.empty() ? nullptr : &found->second;
}

// transformers calls a text model "model", wherever the checkpoint keeps it.
std::string FrameworkWeights::stored_name(const std::string& name) const {
  if (const auto found = table_.find(name); found != table_.end()) return found->second.stored_name();
  constexpr std::string_view kHead = "lm_head";
  if (name.starts_with(kHead)) return models::head_name(checkpoint_) + name.substr(kHead.size());
  constexpr std::string_view kUsualRoot = "model.";
  if (checkpoint_.has(name) || checkpoint_.has_layer(name) || !name.starts_with(kUsualRoot)) return name;
  return root_ + name.substr(kUsualRoot.size());
}

void FrameworkWeights::alias(const std::string& name, const std::string& stored) {
  table_.emplace(name, nn::TensorSpec{.name = name, .shape = {}, .stored = stored});
}

bool FrameworkWeights::has_layer(const std::string& name) const { return checkpoint_.has_layer(stored_name(name)); }

bool FrameworkWeights::is_packed(const std::string& name) const {
  if (!has_layer(name)) return false;
  const io::LayerInfo& info = checkpoint_.info(stored_name(name));
  return info.format != Format::dense || info.has_pre_quant_scale;
}

LinearWeights FrameworkWeights::layer(const std::string& name, const io::LayerRequest& request) {
  const nn::TensorSpec* spec = find(name);
  if (spec == nullptr) return checkpoint_.linear(stored_name(name), ctx_.threads(), request);
  if (last_read_.first != spec->stored_name()) {
    nn::TensorSpec whole = *spec;
    whole.row_order.clear();
    last_read_ = {spec->stored_name(), nn::read_layer(checkpoint_, whole, ctx_.threads())};
  }
  return nn::reorder_rows(last_read_.second, spec->row_order, ctx_.threads());
}

std::optional<LinearWeights> FrameworkWeights::layer_on_gpu(const std::vector<std::string>& names,
                                                            const io::LayerRequest& request) {
  const nn::TensorSpec* spec = find(names[0]);
  std::vector<nn::StoredPart> parts;
  for (const std::string& name : names) {
    if (!has_layer(name) || (names.size() > 1 && find(name) != nullptr)) return std::nullopt;
    parts.push_back({stored_name(name), spec != nullptr ? spec->shape[0] : request.rows});
  }
  if (spec != nullptr) nn::check_stored(checkpoint_, *spec);
  if (spec == nullptr || last_uploaded_.first != parts[0].name) {
    last_uploaded_ = {};
    const auto whole = nn::read_to_device(*gpu_, checkpoint_, parts, spec != nullptr ? spec->shape[1] : request.cols);
    if (!whole) return std::nullopt;
    for (const nn::StoredPart& part : parts) {
      for (std::string& tensor : checkpoint_.stored(part.name).tensors()) uploaded_.insert(std::move(tensor));
    }
    if (spec == nullptr) return whole;
    last_uploaded_ = {parts[0].name, *whole};
  }
  last_uploaded_.second.full_precision |= spec->full_precision;
  return nn::reorder_on_device(*gpu_, last_uploaded_.second, spec->row_order);
}

bool FrameworkWeights::use_gpu(int64_t least_weights) {
  least_gpu_weights_ = least_weights;
  const Options checked = runtime::resolve(asked_, with_wide_inputs(family_));
  if (checked.device.is_gpu()) gpu_.emplace(checked);
  return gpu_.has_value();
}

void FrameworkWeights::upload(const Tensor& source, const Tensor& target) {
  upload_together(gpu_.value(), {io::upload_of(source, target)});
}

Tensor FrameworkWeights::view(const std::string& stored, const Shape& expected) {
  const io::TensorEntry* entry = checkpoint_.files().find(stored);
  if (!gpu_ || entry == nullptr || entry->shape != expected || expected.size() < 2 || !entry->dtype ||
      element_count(expected) < least_gpu_weights_ || entry->offset % element_bytes(*entry->dtype) != 0)
    return {};
  uploaded_.insert(stored);
  return checkpoint_.files().bytes(stored, 0, entry->bytes).reinterpret(*entry->dtype, expected);
}

PackedLayer FrameworkWeights::packed(const std::vector<std::string>& names, const io::LayerRequest& request, Rank rank,
                                     bool splits_inputs) {
  require(!names.empty(), "no layer of ", checkpoint_.path(), " was named");
  if (gpu_ && rank.count == 1 && request.expert == io::kAny && request.rows * request.cols >= least_gpu_weights_) {
    if (const auto joined = layer_on_gpu(names, request))
      return {FlatLinear::flatten(*gpu_, nn::Linear(ctx_, {*joined})), {}};
  }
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
  return {FlatLinear::flatten(ctx_, nn::Linear(ctx_, parts)), has_bias ? join_rows(biases) : Tensor()};
}

Tensor FrameworkWeights::tensor(const std::string& name, const Shape& expected) {
  if (const nn::TensorSpec* spec = find(name)) return checkpoint_.floats(spec->stored_name(), spec->shape);
  const std::string owner = name.substr(0, name.rfind('.'));
  if (find(owner) == nullptr) {
    const Tensor viewed = view(stored_name(name), expected);
    return viewed ? viewed : stored_tensor(checkpoint_, stored_name(name), expected);
  }
  if (gpu_ && name.ends_with(".weight") && element_count(expected) >= least_gpu_weights_) {
    if (const auto dense = layer_on_gpu({owner}, {})) return dense->matrix.codes;
  }
  const LinearWeights dense = layer(owner, {});
  return name.ends_with(".bias") ? dense.bias : dense.matrix.codes;
}

void FrameworkWeights::require_all_used() const {
  checkpoint_.files().require_unchanged();
  // A video model's table was held against the files when it was made.
  if (family_ != nullptr && family_->kind != models::Family::Kind::language) return;
  checkpoint_.require_all_used(
      [&](std::string_view name) { return uploaded_.contains(name) || models::is_unused_by_text(name); });
}

Tensor pack_projections(Format format, const std::vector<LoadedProjection>& projections, const LoadOptions& asked) {
  Context ctx(host_options(asked));
  std::vector<LinearWeights> parts;
  parts.reserve(projections.size());
  for (const LoadedProjection& projection : projections)
    parts.push_back(checked_layer(format, projection, ctx.threads()));
  return FlatLinear::flatten(ctx, nn::Linear(ctx, parts)).bytes;
}

}  // namespace halfbyte::interop
