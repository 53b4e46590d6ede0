#include "models/h3_vae/transformer.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "core/error.h"
#include "core/transfer.h"
#include "models/h3_vae/reading.h"
#include "nn/direct_upload.h"
#include "nn/tensor_table.h"
#include "nn/weight_store.h"
#include "ops/attention.h"
#include "ops/elementwise.h"

namespace halfbyte::models::h3_vae {
namespace {

using Runs = std::vector<nn::RowRun>;

/// A stored layer, with its rows in the order of `runs`.
struct Part {
  std::string name;
  Runs runs;
};

/// The layers that, side by side, give all of q, then k, then v. In q and k, half of the channels that RoPE leaves
/// alone follow each half of those that it turns. The scores are the same, and RoPE then spans a head, as tuned kernels
/// want.
std::vector<Part> qkv_parts(const VideoConfig& config, const std::string& block,
                            const std::vector<std::string>& names) {
  const int64_t pairs = config.rope_pairs, middle = pairs + config.head_dim / 2;
  const Runs turned{{0, pairs}, {2 * pairs, middle}, {pairs, 2 * pairs}, {middle, config.head_dim}};
  const bool is_fused = names.size() == 1;
  std::vector<Part> parts;
  for (int64_t band = 0; band < 3; ++band) {
    if (band == 0 || !is_fused) parts.push_back({block + names[band], {}});
    for (int64_t head = 0; head < config.heads; ++head) {
      const int64_t first = (is_fused ? 3 * head + band : head) * config.head_dim;
      for (const auto& [begin, end] : band < 2 ? turned : Runs{{0, config.head_dim}}) {
        if (begin < end) parts.back().runs.push_back({first + begin, first + end});
      }
    }
  }
  return parts;
}

/// Dense layers of one shape as one matrix of `dtype`. The device reorders and rounds them.
QuantMatrix join_dense(Context& ctx, const std::vector<LinearWeights>& layers, const std::vector<Part>& parts,
                       DType dtype) {
  const QuantMatrix& first = layers[0].matrix;
  const bool is_ready = parts.size() == 1 && parts[0].runs.size() == 1 && first.codes.dtype() == dtype;
  if (is_ready) return first;
  QuantMatrix joined = empty_dense(ctx, std::ssize(layers) * first.rows, first.cols, dtype);
  int64_t row = 0;
  for (size_t i = 0; i < layers.size(); ++i) {
    const Tensor stored = nn::upload_codes(ctx, layers[i].matrix.codes);
    for (const auto& [begin, end] : parts[i].runs) {
      const Tensor source = stored.slice_rows(begin, end), target = joined.codes.slice_rows(row, row + end - begin);
      stored.dtype() == dtype ? ctx.copy(source, target) : ops::convert(ctx, source, target);
      row += end - begin;
    }
  }
  return joined;
}

/// `parts`, which have one shape, side by side on the device. GEMMs in 16 bits would round other weights on every
/// call, so those are rounded here.
nn::Linear load_layer(Context& ctx, const io::Checkpoint& checkpoint, const std::vector<Part>& parts,
                      DType activations) {
  std::vector<LinearWeights> layers;
  std::vector<Tensor> biases;
  bool is_plain = true;
  for (const Part& part : parts) {
    LinearWeights& layer = layers.emplace_back(nn::read_for_upload(ctx, checkpoint, part.name));
    layer.full_precision = true;
    biases.push_back(layer.bias = nn::reorder_rows(layer.bias, part.runs));
    is_plain &= layer.matrix.format == Format::dense && !layer.pre_quant_scale && !layer.rotation &&
                can_join(layer.matrix, layers[0].matrix);
  }
  for (size_t i = 0; !is_plain && i < parts.size(); ++i) {
    std::vector<RowRange> ranges;
    for (const auto& [begin, end] : parts[i].runs) ranges.push_back({&layers[i].matrix, begin, end});
    if (ranges.size() > 1) layers[i].matrix = gather_rows(ranges, ctx.threads());
  }
  if (is_plain) {
    const DType dtype = activations != DType::f32 ? activations : layers[0].matrix.codes.dtype();
    layers = {{join_dense(ctx, layers, parts, dtype), join_rows(biases)}};
  }
  nn::Linear joined = keep_on_device(ctx, layers);
  for (const Part& part : parts) checkpoint.require_unchanged(part.name);
  return joined;
}

nn::Linear load_whole(Context& ctx, const io::Checkpoint& checkpoint, const std::string& name, DType activations) {
  return load_layer(ctx, checkpoint, {{name, {{0, checkpoint.info(name).rows}}}}, activations);
}

/// One tile's `HeadTransform::rotation`, for heads in the order of `qkv_parts`. Each axis spans -1 to 1, and the rows
/// after the tokens stand at 0.
Tensor tile_rotation(const VideoConfig& config, const TileSize& size) {
  const int64_t axis_pairs = config.rope_pairs / 3;
  Tensor table = Tensor::zeros({size.rows(config), config.head_dim / 2, 2}, DType::f32);
  for (int64_t i = 0; i < table.size(); i += 2) table.data<float>()[i] = 1;
  const Shape lengths{size.frames, size.height, size.width}, steps{size.height * size.width, size.width, 1};
  for (int64_t pair = 0; pair < config.rope_pairs; ++pair) {
    const int64_t length = lengths[pair / axis_pairs], step = steps[pair / axis_pairs];
    const double frequency = std::pow(config.rope_theta, -static_cast<double>(pair % axis_pairs) / axis_pairs);
    for (int64_t row = 0; row < table.rows(); ++row) {
      const double place = row < size.tokens() ? static_cast<double>(2 * (row / step % length) + 1) / length - 1 : 0;
      table.row<float>(row)[2 * pair] = static_cast<float>(std::cos(2 * std::numbers::pi * place * frequency));
      table.row<float>(row)[2 * pair + 1] = static_cast<float>(std::sin(2 * std::numbers::pi * place * frequency));
    }
  }
  return table;
}

/// f16 has three more bits than bf16 at the same speed, and the model was made for its range. A quantised file errs by
/// more than either.
DType gemm_dtype(Context& ctx, const VideoVae& vae) {
  const VideoConfig& config = vae.config();
  const io::Checkpoint& checkpoint = vae.checkpoint();
  const auto is_plain = [&](const std::string& name) {
    const io::LayerInfo& layer = checkpoint.info(name);
    return layer.format == Format::dense && !layer.has_pre_quant_scale && layer.rotation_rounds == 0;
  };
  const bool suits_f16 = config.head_dim == kF16HeadDim && config.ffn % kF16Channels == 0 &&
                         config.patch_values() % kF16Channels == 0 &&
                         std::ranges::all_of(checkpoint.layers(), is_plain);
  return ctx.dtype() == DType::bf16 && suits_f16 && ops::offers_f16(ctx) ? DType::f16 : ctx.dtype();
}

}  // namespace

Transformer::Transformer(Context& ctx, const VideoVae& vae)
    : ctx_(ctx),
      vae_(vae),
      config_(vae.config()),
      names_{vae.has_diffusers_names()},
      dtype_(gemm_dtype(ctx, vae)),
      post_quant_(ctx, {read_convolution(vae.checkpoint(), "post_quant_conv", ctx.threads())}),
      embedder_(load_whole(ctx, vae.checkpoint(), names_.embedder(), DType::f32)),
      proj_out_(load_whole(ctx, vae.checkpoint(), "decoder.proj_out", dtype_)),
      out_gain_(vector("decoder.norm_out.weight")),
      out_bias_(vector("decoder.norm_out.bias")),
      unit_gain_(Tensor::from(std::vector<float>(config_.head_dim, 1)).to(ctx.device())),
      blocks_(config_.blocks) {
  post_quant_.move_to(ctx.device());
}

int64_t Transformer::weight_bytes(const VideoVae& vae, const Options& options) {
  int64_t total = 0;
  for (const Parameter& parameter : video_decoder_inventory(vae.config(), {vae.has_diffusers_names()}).parameters) {
    const std::string layer = parameter.name.substr(0, parameter.name.rfind('.'));
    int64_t bytes = 4 * element_count(parameter.shape);
    if (parameter.kind == Parameter::Kind::matrix && vae.checkpoint().has_layer(layer)) {
      const io::LayerInfo& info = vae.checkpoint().info(layer);
      const bool is_rounded = info.format == Format::dense && options.dtype == DType::bf16 &&
                              layer != VideoNames{vae.has_diffusers_names()}.embedder();
      bytes = is_rounded ? bytes / 2 : info.resident_bytes;
      total += 4 * info.rows;  // the global scales
    }
    total += nn::allocated_bytes(options.device, bytes);
  }
  return total;
}

// The stream, and at worst the norm, both halves of fc1, their product, its rotated copy and fc2's result.
int64_t Transformer::row_bytes(const VideoConfig& config, DType dtype) {
  const int64_t block = (6 * config.width() + 4 * config.ffn) * element_bytes(dtype);
  return 4 * (config.width() + config.latent_channels + config.head_dim) + std::max(block, 8 * config.width());
}

// The widest weight in f32, as it arrives or as a GEMM expands it; and a GEMM's sums and workspace.
int64_t Transformer::scratch_bytes(const VideoConfig& config) {
  constexpr int64_t kGemmBytes = int64_t{160} << 20;
  return 4 * config.width() * std::max({2 * config.ffn, 3 * config.width(), config.patch_values()}) + kGemmBytes;
}

Tensor Transformer::vector(const std::string& name) const {
  return keep_on_device(ctx_, read_vector(vae_.checkpoint(), name));
}

const Transformer::Block& Transformer::block(int64_t index) {
  std::optional<Block>& block = blocks_[index];
  if (block) return *block;
  const std::string prefix = VideoNames::block(index);
  const io::Checkpoint& checkpoint = vae_.checkpoint();
  const int64_t ffn = config_.ffn;
  const Part fc1{prefix + names_.fc1(), names_.is_diffusers ? Runs{{ffn, 2 * ffn}, {0, ffn}} : Runs{{0, 2 * ffn}}};
  return block.emplace(Block{
      load_layer(ctx_, checkpoint, qkv_parts(config_, prefix, names_.qkv()), dtype_),
      load_whole(ctx_, checkpoint, prefix + names_.out_proj(), dtype_), load_layer(ctx_, checkpoint, {fc1}, dtype_),
      load_whole(ctx_, checkpoint, prefix + names_.fc2(), dtype_), vector(prefix + "norm1.weight"),
      vector(prefix + "norm2.weight"), vector(prefix + "scale1"), vector(prefix + "scale2")});
}

Transformer::Constants Transformer::constants(const TileSize& size, int64_t tiles) const {
  const auto repeated = [&](const Tensor& one) {
    return upload(ctx_, join_rows(std::vector<Tensor>(static_cast<size_t>(tiles), one)));
  };
  const Tensor suffix = join_rows(
      {read_vector(vae_.checkpoint(), "decoder.register_tokens"), Tensor::zeros({config_.width()}, DType::f32)});
  return {size.rows(config_), repeated(tile_rotation(config_, size)), repeated(suffix.reshape({1, suffix.size()}))};
}

Tensor Transformer::embed(const Tensor& latents, const Constants& constants) const {
  Tensor stream = ctx_.empty({latents.rows(), config_.width()}, DType::f32);
  embedder_(ctx_, RowSource::plain(post_quant_(ctx_, RowSource::plain(latents))), stream);
  const Tensor tiles = stream.reshape({latents.rows() / constants.tile_rows, constants.tile_rows * config_.width()});
  ctx_.copy(constants.suffixes.slice_rows(0, tiles.rows()),
            tiles.slice_cols(tiles.cols() - constants.suffixes.cols(), tiles.cols()));
  return stream;
}

Tensor Transformer::attend(const Block& block, const Tensor& normed, const Constants& constants) const {
  const Tensor qkv = block.qkv(ctx_, RowSource::plain(normed));
  const auto band = [&, width = config_.width()](int64_t i) { return qkv.slice_cols(i * width, (i + 1) * width); };
  const HeadTransform transform{unit_gain_, unit_gain_, config_.norm_eps, constants.rotation.slice_rows(0, qkv.rows())};
  return ops::attention(ctx_, {band(0), band(1), band(2), config_.head_dim},
                        {.transform = transform, .sequence_rows = constants.tile_rows});
}

void Transformer::run_block(const Block& block, const Tensor& stream, Update& pending,
                            const Constants& constants) const {
  const auto norm = [&](const Tensor& gain) {
    return ops::update_and_norm(ctx_, stream, std::exchange(pending, {}), gain, config_.norm_eps, dtype_);
  };
  pending = {block.out_proj(ctx_, RowSource::plain(attend(block, norm(block.norm1), constants))), block.scale1};
  pending = {block.fc2(ctx_, block.fc1.swiglu(ctx_, RowSource::plain(norm(block.norm2)))), block.scale2};
}

void Transformer::forward(const Tensor& latents, const Constants& constants, const Tensor& out, const nn::Probe& probe,
                          const std::function<void()>& after_block) {
  const Tensor stream = embed(latents, constants);
  Update pending;
  const auto show = [&](const std::string& stage) {
    if (!probe.wants(stage)) return;
    ops::update_stream(ctx_, stream, std::exchange(pending, {}));
    probe(ctx_, stage, stream.slice_rows(0, constants.tile_rows));
  };
  show("tile0.tokens");
  for (int64_t index = 0; index < config_.blocks; ++index) {
    run_block(block(index), stream, pending, constants);
    show(cat("tile0.block.", index));
    after_block();
  }
  ops::update_stream(ctx_, stream, std::exchange(pending, {}));
  const Tensor normed = ctx_.empty(stream.shape(), dtype_);
  ops::convert(ctx_, ops::layer_norm(ctx_, stream, out_gain_, out_bias_, config_.norm_eps), normed);
  proj_out_(ctx_, RowSource::plain(normed), out);
}

}  // namespace halfbyte::models::h3_vae
