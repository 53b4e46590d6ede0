#include "models/qwen_vl/vision.h"

#include <cmath>

#include "core/error.h"
#include "core/transfer.h"
#include "models/qwen_vl/pictures.h"
#include "ops/attention.h"
#include "ops/elementwise.h"

namespace halfbyte::models::qwen_vl {
namespace {

constexpr float kEps = 1e-6F;

/// The tensor-core attention kernels take bf16 heads of 64 or 128, so the real tower's 72 are padded with zeros.
int64_t padded_head_dim(int64_t head_dim, DType dtype) {
  return dtype == DType::bf16 && head_dim > 64 && head_dim < 128 ? 128 : head_dim;
}

}  // namespace

VisionTower::VisionTower(Context& ctx, const io::Checkpoint& checkpoint, const Config& config)
    : ctx_(ctx),
      loader_(ctx, checkpoint, vision_tensors(config), {nn::Storage::arena}),
      config_(config),
      padded_head_dim_(padded_head_dim(config.vision.head_dim(), ctx.dtype())),
      patch_layer_(read_patch_layer()),
      learned_positions_(loader_.read_dense("pos_embed")),
      merger_(read_mlp("merger.norm", "merger.")) {
  for (int64_t index = 0; index < config.vision.blocks; ++index) {
    const std::string block = cat("blocks.", index, ".");
    blocks_.push_back({read_norm(block + "norm1"), loader_.linear(block + "attn.qkv"),
                       loader_.linear(block + "attn.proj"), read_mlp(block + "norm2", block + "mlp.")});
  }
  for (size_t index = 0; index < config.vision.deepstack.size(); ++index) {
    const std::string merger = cat("deepstack_merger_list.", index, ".");
    deepstack_mergers_.push_back(read_mlp(merger + "norm", merger));
  }
}

VisionTower::Norm VisionTower::read_norm(const std::string& name) const {
  return {loader_.floats(name + ".weight"), loader_.floats(name + ".bias")};
}

nn::Linear VisionTower::read_patch_layer() const {
  const Tensor weight = loader_.read_floats("patch_embed.proj.weight");
  const QuantMatrix matrix = QuantMatrix::dense(weight.reshape({weight.rows(), weight.cols()}).to(ctx_.dtype()));
  return loader_.place(nn::Linear(ctx_, {{matrix, loader_.read_floats("patch_embed.proj.bias")}}));
}

VisionTower::Mlp VisionTower::read_mlp(const std::string& norm, const std::string& prefix) const {
  return {read_norm(norm), loader_.linear(prefix + "linear_fc1"), loader_.linear(prefix + "linear_fc2")};
}

Tensor VisionTower::normalize(const Norm& norm, const Tensor& x) const {
  const int64_t width = norm.gain.size();
  return ops::layer_norm(ctx_, x.reshape({x.size() / width, width}), norm.gain, norm.bias, kEps);
}

Tensor VisionTower::resize_heads(const Tensor& x, int64_t from, int64_t to) const {
  if (from == to) return x;
  const int64_t heads = x.size() / from;
  const Tensor resized = ctx_.empty({heads, to}, x.dtype());
  if (to > from) ctx_.fill_zero(resized);
  const int64_t kept = std::min(from, to);
  ctx_.copy(x.reshape({heads, from}).slice_cols(0, kept), resized.slice_cols(0, kept));
  return resized.reshape({x.rows(), x.cols() / from * to});
}

Tensor VisionTower::run_block(const Block& block, const Tensor& x, const Tensor& rotation) const {
  const int64_t head_dim = config_.vision.head_dim();
  const Tensor qkv =
      resize_heads(block.qkv(ctx_, RowSource::plain(normalize(block.norm, x))), head_dim, padded_head_dim_);
  const int64_t width = qkv.cols() / 3;
  const Heads heads{qkv.slice_cols(0, width), qkv.slice_cols(width, 2 * width), qkv.slice_cols(2 * width, 3 * width),
                    padded_head_dim_};
  const Tensor mixed =
      resize_heads(ops::attention(ctx_, heads, {.transform = {.rotation = rotation}}), padded_head_dim_, head_dim);
  const Tensor h = block.proj.add_to(ctx_, {x}, RowSource::plain(mixed));
  const Tensor wide = block.mlp.fc1(ctx_, RowSource::plain(normalize(block.mlp.norm, h)));
  return block.mlp.fc2.add_to(ctx_, {h}, RowSource::plain(ops::gelu(ctx_, wide, Gelu::tanh)));
}

// A merger's norm spans one patch or the whole token, as the size of its gain says.
Tensor VisionTower::merge(const Mlp& merger, const Tensor& x) const {
  const int64_t width = config_.vision.merged_width();
  const Tensor tokens = normalize(merger.norm, x).reshape({x.size() / width, width});
  return merger.fc2(ctx_, RowSource::plain(ops::gelu(ctx_, merger.fc1(ctx_, RowSource::plain(tokens)), Gelu::erf)));
}

PictureFeatures VisionTower::see(const Tensor& picture, const std::function<void()>& poll,
                                 const nn::Probe& probe) const {
  const VisionConfig& vision = config_.vision;
  // Attention divides by the root of the padded size. RoPE covers every true channel of q and k, so it makes up for it.
  const auto amplitude = static_cast<float>(
      std::pow(static_cast<double>(padded_head_dim_) / static_cast<double>(vision.head_dim()), 0.25));
  const Patches patches = cut_patches(vision, picture, learned_positions_, amplitude, ctx_.threads());
  const auto put = [&](const Tensor& rows) { return ops::cast(ctx_, upload(ctx_, rows), ctx_.dtype()); };
  const Tensor rotation = upload(ctx_, patches.rotation);
  Tensor x = patch_layer_.add_to(ctx_, {put(patches.positions)}, RowSource::plain(put(patches.pixels)));
  x = probe(ctx_, "vision.tokens", x);

  PictureFeatures features;
  for (int64_t index = 0; index < vision.blocks; ++index) {
    x = run_block(blocks_[index], x, rotation);
    if (const size_t next = features.deepstack.size();
        next < vision.deepstack.size() && vision.deepstack[next] == index)
      features.deepstack.push_back(probe(ctx_, cat("vision.deepstack.", next), merge(deepstack_mergers_[next], x)));
    poll();
  }
  features.embeddings = probe(ctx_, "vision.embeds", merge(merger_, x));
  return features;
}

}  // namespace halfbyte::models::qwen_vl
