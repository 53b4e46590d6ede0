// A checkpoint's tensors under DeepSeek's own names, whichever names and formats the files use.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "core/context.h"
#include "io/checkpoint.h"
#include "nn/linear.h"

namespace halfbyte::models::deepseek_v4 {

/// What transformers calls the tensor or layer that DeepSeek calls `name`.
std::string transformers_name(std::string_view name);

/// Finds a checkpoint's tensors and layers by the names that any version of transformers gives them.
class TransformersNames {
 public:
  explicit TransformersNames(const io::Checkpoint& checkpoint);

  /// The name in the files, or `name` itself for what they lack.
  std::string stored_name(const std::string& name) const;

 private:
  std::map<std::string, std::string> stored_;
};

/// True for a tensor or layer of the draft blocks, which only speculative decoding needs.
bool is_draft(std::string_view name);

/// What has been put on the device.
struct Loaded {
  int64_t bytes = 0;
  std::vector<Recipe> recipes;  ///< of every linear layer, with repeats
};

/// Reads names under a prefix: `reader.under("layers.3.attn.").linear({{"wq_b", rows}}, cols)`.
/// A tensor that is missing or misshapen is an error. Copies share `loaded`, which outlives them, as does `ctx`.
class Reader {
 public:
  struct Part {
    std::string_view name;
    int64_t rows;
  };

  Reader(Context& ctx, io::Checkpoint checkpoint, Loaded& loaded);

  Reader under(std::string_view prefix) const;
  Context& context() const { return *ctx_; }
  const io::Checkpoint& checkpoint() const { return checkpoint_; }

  /// The name in the files of a tensor, or of a layer (without ".weight"). For one that is missing, the likeliest.
  std::string stored_name(std::string_view name) const;
  bool has(std::string_view name) const;

  /// A small tensor as f32 on the device, such as "q_norm.weight" or "compressor.ape".
  Tensor floats(std::string_view name, const Shape& shape) const;
  /// One layer on the host, in the format that its own tensors have.
  LinearWeights weights(std::string_view name, int64_t rows, int64_t cols) const;
  /// Layers that read the same input, side by side on the device. Each keeps its format and its global scale.
  nn::Linear linear(const std::vector<Part>& parts, int64_t cols) const;

  /// These move what is on the host to the device, and count it.
  nn::Linear place(const std::vector<LinearWeights>& parts) const;
  QuantMatrix place(const QuantMatrix& matrix) const;
  Tensor place(const Tensor& tensor) const;
  /// For a layer that has placed itself.
  void count(int64_t bytes, Recipe recipe) const;

 private:
  Context* ctx_;
  io::Checkpoint checkpoint_;
  Loaded* loaded_;
  std::string prefix_;
};

}  // namespace halfbyte::models::deepseek_v4
