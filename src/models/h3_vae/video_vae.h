// H3's video VAE: a convolutional encoder and a transformer decoder, which work on overlapping tiles and on chunks of
// time. Latents here are normalised, as the denoiser has them, and all arguments and results are on the host.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "core/progress.h"
#include "io/checkpoint.h"
#include "models/h3_vae/video_config.h"
#include "nn/probe.h"

namespace halfbyte::models::h3_vae {

/// True for the keys of an H3 video VAE in any layout, or of a variant that `VideoVae` refuses by name.
bool is_video_vae(const io::Checkpoint& checkpoint);

/// In pixels and frames.
struct VideoSize {
  int64_t frames = 0;
  int64_t height = 0;
  int64_t width = 0;
};

/// A checkpoint and what its headers and configs say. It holds no weights.
class VideoVae {
 public:
  /// Throws for another model, an unsupported variant, a wrong config or missing latent statistics.
  explicit VideoVae(io::Checkpoint checkpoint);
  /// A file or a folder; the original layout's folder, whose weights are under `source`, too.
  static VideoVae open(const std::string& path);

  const io::Checkpoint& checkpoint() const { return checkpoint_; }
  const VideoConfig& config() const { return config_; }
  bool has_diffusers_names() const { return has_diffusers_names_; }
  /// In pixels. For small test models: any tiling but the trained one leaves a visible grid.
  void set_tiling(int64_t tile_size, int64_t tile_overlap);

  /// These read only headers, and throw, naming it, for a tensor that is missing, misshapen or unknown.
  void check_decoder() const;
  void check_encoder() const;

  /// Bounds on the memory of the context's device, weights included. The decoder takes less, down to
  /// `least_decoder_bytes`, when it is given a limit.
  int64_t decoder_bytes(const Options& options, const VideoSize& size) const;
  int64_t least_decoder_bytes(const Options& options, const VideoSize& size) const;
  int64_t encoder_bytes(const Options& options, const VideoSize& size) const;

 private:
  io::Checkpoint checkpoint_;
  bool has_diffusers_names_ = false;
  VideoConfig config_;
};

/// Takes the frames from `first` on: [count, height, width, 3], RGB. They are the sink's to keep. It is called on the
/// decoding thread, while a GPU works on the next chunk.
using FrameSink = std::function<void(int64_t first, const Tensor& frames)>;

struct VideoDecodeOptions {
  DType pixels = DType::u8;  ///< u8 for round(255 x), or f32 in [0, 1]
  int64_t max_bytes = 0;     ///< of device memory, weights included; 0 for no limit
  Progress progress{};
  /// Sees "tile0.tokens", "tile0.block.N" and "tile0.pixels" of the first chunk's first tile.
  nn::Probe probe{};
};

/// Its GEMMs run in the context's dtype, or in f16 for bf16 where the kernels and the file allow; its residual stream
/// in f32. Weights reach the device as the first chunk needs them, and leave with the decoder.
class VideoDecoder {
 public:
  /// Calls `check_decoder`.
  VideoDecoder(Context& ctx, const VideoVae& vae);
  ~VideoDecoder();
  VideoDecoder(const VideoDecoder&) = delete;
  VideoDecoder& operator=(const VideoDecoder&) = delete;

  /// Hands `config().frames_of(T)` frames to `sink`, in order, a chunk at a time. Throws if a pixel is not finite.
  /// latents: [channels, T, h, w] of any float type
  void decode(const Tensor& latents, const FrameSink& sink, const VideoDecodeOptions& options = {});
  /// All the frames in one tensor.
  Tensor decode_all(const Tensor& latents, const VideoDecodeOptions& options = {});

 private:
  class State;
  std::unique_ptr<State> state_;
};

/// Weights reach the device as they are needed, and leave with the encoder.
class VideoEncoder {
 public:
  /// Calls `check_encoder`. Without a `dtype` it runs in f32, as MiniMax's does, or in f16, as ComfyUI's
  /// does, if the context's is bf16 and its kernels offer that.
  VideoEncoder(Context& ctx, const VideoVae& vae, std::optional<DType> dtype = {});
  ~VideoEncoder();
  VideoEncoder(const VideoEncoder&) = delete;
  VideoEncoder& operator=(const VideoEncoder&) = delete;

  /// The mean and then the log variance, not normalised: f32 [2 * channels, latents_of(F), h, w].
  /// frames: [F, H, W, 3], u8 or f32 in [0, 1], with sides that are multiples of `space_ratio`
  Tensor moments(const Tensor& frames, const Progress& progress = {});

 private:
  class State;
  std::unique_ptr<State> state_;
};

/// The normalised mean of `moments`: f32 [channels, T, h, w].
Tensor mean_latents(const VideoConfig& config, const Tensor& moments);

/// A keyframe's latents: mean + deviation * noise, rounded to f16 and normalised.  noise: f32, shaped as the result
Tensor sampled_latents(const VideoConfig& config, const Tensor& moments, const Tensor& noise);

}  // namespace halfbyte::models::h3_vae
