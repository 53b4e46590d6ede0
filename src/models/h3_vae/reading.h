// What the two VAEs read alike: their settings, their latents' statistics and their convolutions.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"
#include "io/checkpoint.h"
#include "nn/linear.h"

namespace halfbyte::models::h3_vae {

/// Each layout keeps its settings in other documents and under other names.
class Settings {
 public:
  using Keys = std::initializer_list<std::string_view>;

  /// The JSON under `header_key` in the file's header, and then the config.
  Settings(const io::Checkpoint& checkpoint, const std::string& header_key);
  /// Earlier documents win. Null adds nothing.
  void add(Json document);
  /// The document at `path` in the checkpoint's folder, or null.
  Json file(std::string_view path) const;

  /// Null if no document has any of `keys`.
  const Json& find(Keys keys) const;
  /// These keep `value` if none has, and otherwise refuse what is not positive or is absurdly large.
  void read(Keys keys, int64_t& value) const;
  void read(Keys keys, float& value) const;
  void read(Keys keys, std::vector<int64_t>& values) const;
  static std::vector<int64_t> sizes(const Json& list);

  /// Keeps `value` unless the tensor `name` is there, in any of its forms, and has that axis.
  void measure(const std::string& name, size_t axis, int64_t& value) const;
  /// From a document, or else from the tensors of these names, which may have been rounded.
  void read_statistics(int64_t channels, std::vector<float>& mean, std::vector<float>& deviation) const;

 private:
  std::vector<float> statistic(std::string_view name, int64_t channels) const;

  const io::Checkpoint& checkpoint_;
  std::vector<Json> documents_;
};

/// A float tensor as a host f32 vector, whatever its shape.
Tensor read_vector(const io::Checkpoint& checkpoint, const std::string& name);

/// The weights of the convolution `layer`: as stored, or in f32 after their weight normalisation.
Tensor read_kernel(const io::Checkpoint& checkpoint, const std::string& layer, ThreadPool& threads);

/// That convolution as `nn::convolve` takes it, on the host.
LinearWeights read_convolution(const io::Checkpoint& checkpoint, const std::string& layer, ThreadPool& threads);

/// A caller's tensor of any float type as a contiguous host f32 one. Throws, naming `what`, unless it is finite.
Tensor finite_input(const Tensor& values, std::string_view what);

/// A dense matrix of `dtype` on the device for the caller to fill, whose scales of 1 are still on the host.
QuantMatrix empty_dense(Context& ctx, int64_t rows, int64_t cols, DType dtype);

/// A copy of `tensor` in memory of its own on the device, in order with the context's work; itself if it is there.
Tensor keep_on_device(Context& ctx, const Tensor& tensor);
/// Likewise a layer's tensors. Such a copy waits for a kernel that fills the weights, as a GEMM would not: it reads
/// them early.
nn::Linear keep_on_device(Context& ctx, const std::vector<LinearWeights>& parts);

/// The last `taps` of a convolution with a bias, on the device in `dtype`, with zeros for any `inputs` that it lacks.
/// Its values are not checked.
nn::Linear load_convolution(Context& ctx, const io::Checkpoint& checkpoint, const std::string& layer, int64_t taps,
                            int64_t inputs, DType dtype);

}  // namespace halfbyte::models::h3_vae
