// The audio VAE's layers by name. Each call reads its weights into the arena, and lets them go.
#pragma once

#include <string>

#include "core/host_memory.h"
#include "io/checkpoint.h"
#include "models/h3_vae/inventory.h"
#include "nn/linear.h"

namespace halfbyte::models::h3_vae {

/// Activations are f32 [tracks * length, width].
class AudioLayers {
 public:
  AudioLayers(Context& ctx, const io::Checkpoint& checkpoint, int64_t tracks)
      : ctx_(ctx), checkpoint_(checkpoint), tracks_(tracks) {}

  /// A bound on the arena for `inventory`'s layers, if `live_values` activations exist at a time.
  static int64_t bytes(const Inventory& inventory, int64_t live_values);

  /// Keeps the length. `base` is added unless it is absent.
  Tensor convolve(const std::string& name, const Tensor& x, int64_t dilation = 1, const Tensor& base = {}) const;
  /// These divide and multiply the length by `stride`.
  Tensor downsample(const std::string& name, const Tensor& x, int64_t stride) const;
  Tensor upsample(const std::string& name, const Tensor& x, int64_t stride) const;

  /// The encoder's activation, and the decoder's, whose parameters are logarithms.
  Tensor snake(const std::string& name, const Tensor& x) const;
  Tensor oversampled_snake(const std::string& name, const Tensor& x) const;

  Tensor layer_norm(const std::string& name, const Tensor& x) const;
  Tensor linear(const std::string& name, const Tensor& x, const Tensor& base = {}) const;
  Tensor linear(const LinearWeights& weights, const Tensor& x, const Tensor& base = {}) const;

 private:
  Tensor vector(const std::string& name) const;
  nn::Linear place(const LinearWeights& weights) const;
  Tensor slide(const LinearWeights& weights, const Tensor& x, int64_t stride, int64_t dilation,
               const Tensor& base) const;

  Context& ctx_;
  const io::Checkpoint& checkpoint_;
  int64_t tracks_;
  ReusedHostMemory reuse_;
};

/// Host f32 [items, rows, cols] as [items, cols, rows].
Tensor transposed_items(const Tensor& x);

}  // namespace halfbyte::models::h3_vae
