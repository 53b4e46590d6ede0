// DAC's strided convolutions, and then one block of causal attention that narrows them to the latents' channels.
#include <algorithm>

#include "core/arena.h"
#include "core/error.h"
#include "core/scalar.h"
#include "core/transfer.h"
#include "models/h3_vae/audio_layers.h"
#include "models/h3_vae/audio_vae.h"
#include "models/h3_vae/reading.h"
#include "ops/attention.h"
#include "ops/elementwise.h"

namespace halfbyte::models::h3_vae {
namespace {

// A unit holds its input and two results, with one more for gaps. Attention has q, k, v, a cache and a result.
int64_t work_bytes(const AudioConfig& config, int64_t latents) {
  int64_t length = config.hop(), width = config.encoder_width, largest = length * width;
  for (const int64_t stride : config.encoder_strides) largest = std::max(largest, (length /= stride) * (width *= 2));
  return AudioLayers::bytes(audio_encoder_inventory(config), std::max(5 * largest, 10 * config.trunk_width) * latents);
}

Tensor trunk(const AudioLayers& layers, const AudioConfig& config, Tensor x, const Progress& progress) {
  const int64_t levels = std::ssize(config.encoder_strides);
  x = layers.convolve("encoder.block.0", x);
  for (int64_t index = 1; index <= levels; ++index) {
    const std::string level = cat("encoder.block.", index, ".block.");
    for (int64_t unit = 0, dilation = 1; unit < kUnitsPerStride; ++unit, dilation *= 3) {
      Tensor h = layers.convolve(cat(level, unit, ".block.1"), layers.snake(cat(level, unit, ".block.0"), x), dilation);
      h = layers.snake(cat(level, unit, ".block.2"), h);
      x = layers.convolve(cat(level, unit, ".block.3"), h, 1, x);
    }
    x = layers.snake(cat(level, kUnitsPerStride), x);
    x = layers.downsample(cat(level, kUnitsPerStride + 1), x, config.encoder_strides[index - 1]);
    if (progress) progress(index, levels);
  }
  return layers.convolve(cat("encoder.block.", levels + 2), layers.snake(cat("encoder.block.", levels + 1), x));
}

/// i32 [count] of `function(index)` on the device.
template <class Function>
Tensor indices(Context& ctx, int64_t count, const Function& function) {
  std::vector<int32_t> values(static_cast<size_t>(count));
  for (int64_t i = 0; i < count; ++i) values[i] = static_cast<int32_t>(function(i));
  return upload(ctx, Tensor::from(values));
}

Tensor causal_attention(Context& ctx, const Tensor& qkv, int64_t tracks, int64_t head_count) {
  const int64_t width = qkv.cols() / 3, length = qkv.rows() / tracks;
  const Heads heads{qkv.slice_cols(0, width), qkv.slice_cols(width, 2 * width), qkv.slice_cols(2 * width, 3 * width),
                    width / head_count};
  const TokenPositions places{indices(ctx, qkv.rows(), [&](int64_t row) { return row / length; }),
                              indices(ctx, qkv.rows(), [&](int64_t row) { return row % length; })};
  const Shape cache_shape{head_count, qkv.rows(), heads.head_dim};
  const KvCache cache{ctx.empty(cache_shape, DType::f32), ctx.empty(cache_shape, DType::f32),
                      indices(ctx, tracks, [&](int64_t track) { return track * length; })};
  ops::append_to_cache(ctx, heads, places, cache);
  return ops::cached_attention(ctx, heads.q, places, cache);
}

/// The mean over the heads, and then over runs of a head's channels, as a layer.
LinearWeights pooling(const AudioConfig& config) {
  const int64_t head_dim = config.trunk_width / config.heads, channels = config.latent_channels;
  const Tensor weights = Tensor::zeros({channels, config.trunk_width}, DType::f32);
  for (int64_t channel = 0; channel < channels; ++channel) {
    const int64_t begin = channel * head_dim / channels, count = ceil_div((channel + 1) * head_dim, channels) - begin;
    for (int64_t head = 0; head < config.heads; ++head)
      std::fill_n(weights.row<float>(channel) + head * head_dim + begin, count,
                  1 / static_cast<float>(count * config.heads));
  }
  return {QuantMatrix::dense(weights)};
}

LinearWeights read_qkv(const io::Checkpoint& checkpoint, ThreadPool& threads) {
  LinearWeights qkv = checkpoint.linear("pre_block.attn.qkv", threads);
  const auto bias = [&](const char* name) { return read_vector(checkpoint, cat("pre_block.attn.", name)); };
  qkv.bias = join_rows({bias("q_bias"), bias("zero_k_bias"), bias("v_bias")});
  return qkv;
}

/// a * b, as a residual of zeros in which each row has its own gate.
Tensor multiply(Context& ctx, const Tensor& a, const Tensor& b) {
  const Tensor zeros = ctx.empty(a.shape(), a.dtype());
  ctx.fill_zero(zeros);
  return ops::add_residual(ctx, {zeros, a, indices(ctx, a.rows(), [](int64_t row) { return row; })}, b);
}

Tensor add_mlp(Context& ctx, const AudioLayers& layers, const Tensor& y) {
  const Tensor h = layers.layer_norm("pre_block.mlp.norm", layers.layer_norm("pre_block.norm2", y));
  const Tensor gate = ops::gelu(ctx, layers.linear("pre_block.mlp.w0", h), Gelu::tanh);
  return layers.linear("pre_block.mlp.w2", multiply(ctx, gate, layers.linear("pre_block.mlp.w1", h)), y);
}

}  // namespace

int64_t AudioVae::encoder_bytes(int64_t latent_frames) const { return work_bytes(config_, 2 * latent_frames); }

Tensor AudioVae::encode(Context& ctx, const Tensor& waveform, const Progress& progress, const nn::Probe& probe) const {
  check_encoder();
  require(waveform.rank() == 2 && waveform.size() > 0, "the waveform is ", waveform.shape(),
          ", but [tracks, samples] is needed");
  const int64_t tracks = waveform.rows(), length = ceil_div(waveform.cols(), config_.hop());
  const Tensor padded = Tensor::zeros({tracks, length * config_.hop()}, DType::f32);
  copy(finite_input(waveform, "the waveform"), padded.slice_cols(0, waveform.cols()));
  ctx.arena().reserve(work_bytes(config_, tracks * length));

  const AudioLayers layers(ctx, checkpoint_, tracks);
  const Tensor x =
      probe(ctx, "trunk", trunk(layers, config_, upload(ctx, padded.reshape({padded.size(), 1})), progress));
  const Tensor qkv = layers.linear(read_qkv(checkpoint_, ctx.threads()), layers.layer_norm("pre_block.norm1", x));
  const Tensor pooled = layers.linear(pooling(config_), causal_attention(ctx, qkv, tracks, config_.heads));
  const Tensor y = layers.linear("pre_block.attn.proj", pooled,
                                 layers.linear("pre_block.proj", layers.layer_norm("pre_block.norm3", x)));
  const Tensor mean = ctx.download(layers.convolve("mean_proj", probe(ctx, "pre_block", add_mlp(ctx, layers, y))));

  const int64_t channels = config_.latent_channels;
  auto* values = mean.data<float>();
  for (int64_t i = 0; i < mean.size(); ++i)
    values[i] = (values[i] - config_.latents_mean[i % channels]) / config_.latents_std[i % channels];
  return transposed_items(mean.reshape({tracks, length, channels}));
}

}  // namespace halfbyte::models::h3_vae
