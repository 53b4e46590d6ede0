// LoRA and LoKr files, whatever wrote them. Which layer a module's name means is the model's to say.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/tensor.h"
#include "core/thread_pool.h"
#include "io/lora_settings.h"

namespace halfbyte::io {

/// All that a file holds under one name. Tensors are floats on the host, or absent, and all but `alpha` are finite.
///
///   LoRA: W += scale * up down        LoKr: W += scale * kron(outer_up outer_down, up down)
///
/// A LoKr may store either side whole, and then has no `down` or no `outer_down`.
struct LoraModule {
  std::string name;                 ///< as in the file, without the suffix and PyTorch's wrappers
  std::vector<std::string> keys{};  ///< its tensors
  Tensor down{};                    ///< A: [rank, inputs]
  Tensor up{};                      ///< B: [outputs, rank]
  Tensor outer_down{};              ///< LoKr's w1_b
  Tensor outer_up{};                ///< LoKr's w1_a, or w1
  Tensor alpha{};                   ///< already in `scale`
  double scale = 1;
  std::string scale_source{};     ///< for people to read
  Tensor diff{};                  ///< added to the weight
  Tensor diff_b{};                ///< added to the bias
  Tensor up_bias{};               ///< PEFT's `lora_bias`: added to the outputs, times `scale`
  Tensor set_weight{};            ///< takes the weight's place
  Tensor set_bias{};              ///< takes the bias's place
  Tensor weights{};               ///< [count, outputs, inputs]: several, which take the weight's place in turn
  Tensor biases{};                ///< [count, outputs]
  Shape reshape{};                ///< ComfyUI: the weight is padded with zeros to this shape before the update
  bool has_adapter_name = false;  ///< its keys have PEFT's ".default"

  bool is_lokr() const { return static_cast<bool>(outer_up); }
  /// What alpha is divided by. 0 for a LoKr with both sides whole.
  int64_t rank() const;
};

struct LoraFile {
  std::string path;
  int64_t tensors = 0;
  LoraSettings settings{};
  std::vector<LoraModule> modules{};
  std::vector<std::string> unknown_keys{};  ///< with no suffix that an adapter has
};

/// `path` is a safetensors file, or a folder with one. `alpha` overrides the file's. Throws, naming the tensor or the
/// setting, for an adapter that is no side branch.
LoraFile read_lora(const std::string& path, ThreadPool& threads, std::optional<double> alpha = {});
/// The same from copies of `tensors`, on any device, under the keys that a file would have. `name` stands for its path.
LoraFile read_lora(const std::string& name, const std::map<std::string, Tensor>& tensors, ThreadPool& threads,
                   std::optional<double> alpha = {});

}  // namespace halfbyte::io
