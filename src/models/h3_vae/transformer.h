// The network that decodes one tile of a video. It takes several tiles at once, which do not see each other.
#pragma once

#include <functional>
#include <optional>

#include "models/h3_vae/inventory.h"
#include "models/h3_vae/video_vae.h"
#include "nn/linear.h"
#include "ops/vae.h"

namespace halfbyte::models::h3_vae {

/// In latents.
struct TileSize {
  int64_t frames;
  int64_t height;
  int64_t width;

  int64_t tokens() const { return frames * height * width; }
  /// The tokens are followed by the register tokens and a row of zeros.
  int64_t rows(const VideoConfig& config) const { return tokens() + config.register_tokens + 1; }
};

class Transformer {
 public:
  /// What is the same for every batch of up to some number of tiles of one size.
  struct Constants {
    int64_t tile_rows;
    Tensor rotation;
    Tensor suffixes;  ///< [tiles, values after a tile's tokens]
  };

  /// Reads all but the blocks, each of which is read when it first runs. `vae` must outlive it.
  Transformer(Context& ctx, const VideoVae& vae);

  /// A bound on the device memory of all weights.
  static int64_t weight_bytes(const VideoVae& vae, const Options& options);
  /// Bounds on what `forward` takes from the arena: for each row, and once.
  static int64_t row_bytes(const VideoConfig& config, DType dtype);
  static int64_t scratch_bytes(const VideoConfig& config);

  /// That of the GEMMs and of the patches.
  DType dtype() const { return dtype_; }

  Constants constants(const TileSize& size, int64_t tiles) const;

  /// Writes each row's patch to `out`. The probe sees the first tile alone.
  /// latents: f32 [tiles * tile_rows, channels], not normalised; the rows after a tile's tokens do not matter
  void forward(const Tensor& latents, const Constants& constants, const Tensor& out, const nn::Probe& probe,
               const std::function<void()>& after_block);

 private:
  struct Block {
    nn::Linear qkv, out_proj, fc1, fc2;
    Tensor norm1, norm2, scale1, scale2;
  };

  Tensor vector(const std::string& name) const;
  const Block& block(int64_t index);
  Tensor embed(const Tensor& latents, const Constants& constants) const;
  Tensor attend(const Block& block, const Tensor& normed, const Constants& constants) const;
  /// A branch's result stays pending, so that the next norm can add it in the same pass.
  void run_block(const Block& block, const Tensor& stream, Update& pending, const Constants& constants) const;

  Context& ctx_;
  const VideoVae& vae_;
  const VideoConfig& config_;
  VideoNames names_;
  DType dtype_;
  nn::Linear post_quant_, embedder_, proj_out_;
  Tensor out_gain_, out_bias_, unit_gain_;
  std::vector<std::optional<Block>> blocks_;
};

}  // namespace halfbyte::models::h3_vae
