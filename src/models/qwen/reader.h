#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "io/checkpoint.h"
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

  Reader(Context& ctx, const io::Checkpoint& checkpoint, const Config& config, std::string prefix)
      : ctx_(ctx), checkpoint_(checkpoint), config_(config), prefix_(std::move(prefix)) {}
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

 private:
  Context& ctx_;
  const io::Checkpoint& checkpoint_;
  const Config& config_;
  std::string prefix_;
};

/// What stands before "embed_tokens" and "layers.N." in the text model's names. Part of a model is enough.
std::string key_root(const io::Checkpoint& checkpoint);

}  // namespace halfbyte::models::qwen
