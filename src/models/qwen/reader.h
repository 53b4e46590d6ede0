#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "io/checkpoint.h"
#include "models/qwen/adapters.h"
#include "models/qwen/config.h"
#include "nn/linear.h"

namespace halfbyte::models::qwen {

/// Reads the weights under one prefix, such as "model.layers.3.", to the host. A tensor that is missing or misshapen
/// is an error. The context, the checkpoint and the config must outlive it.
class Reader {
 public:
  struct Part {
    const char* name;
    int64_t rows;
  };

  Reader(Context& ctx, const io::Checkpoint& checkpoint, const Config& config, std::string prefix,
         Adapters* adapters = nullptr)
      : ctx_(ctx), checkpoint_(checkpoint), config_(config), prefix_(std::move(prefix)), adapters_(adapters) {}
  virtual ~Reader() = default;

  Context& ctx() const { return ctx_; }
  const std::string& prefix() const { return prefix_; }
  const Config& config() const { return config_; }

  Tensor floats(std::string_view name, const Shape& shape) const;
  /// What the norm `name` multiplies by, in f32.
  Tensor gain(std::string_view name, int64_t size) const;
  /// Dense f16 weights become bf16 if the activations are, as a product would round them on every call.
  LinearWeights weights(std::string_view name, int64_t rows, int64_t cols, bool bias = false) const;
  /// Layers that read the same input, as one. A subclass may fetch them in another way.
  virtual nn::Linear linear(std::initializer_list<Part> parts, int64_t cols, bool bias) const;

  /// What the LoRAs add to the layer `name`, whose outputs start at `first_row` of a merged layer.
  std::vector<nn::LowRank> updates(std::string_view name, int64_t rows, int64_t cols, int64_t first_row = 0) const;
  /// `layer` with `updates` as its branch, which goes to the context's device at once.
  nn::Linear adapted(nn::Linear layer, const std::vector<nn::LowRank>& updates) const;

 private:
  Context& ctx_;
  const io::Checkpoint& checkpoint_;
  const Config& config_;
  std::string prefix_;
  Adapters* adapters_;
};

/// What stands before "embed_tokens" and "layers.N." in the text model's names. Part of a model is enough.
std::string key_root(const io::Checkpoint& checkpoint);

/// "lm_head", which a multimodal model may keep under its text model.
std::string head_name(const io::Checkpoint& checkpoint);

/// MLX saves Qwen3.5's norms with their offset of 1 already added, and its filters as [channels, taps, 1]. As in MLX,
/// the filters' shape tells.
bool has_mlx_norms(const io::Checkpoint& checkpoint);
/// The shape under which the checkpoint holds the elements that transformers gives `shape`.
Shape stored_shape(const io::Checkpoint& checkpoint, std::string_view name, Shape shape);

/// True for a tensor that a run on text may leave unread.
bool is_needless(std::string_view name);

}  // namespace halfbyte::models::qwen
