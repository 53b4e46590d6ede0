// LoRA files, whatever wrote them. Which layer a module's name means is the model's to say.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/tensor.h"

namespace halfbyte::io {

/// All that a file holds under one name. Tensors are finite floats on the host, or absent.
struct LoraModule {
  std::string name;                 ///< as in the file, without the suffix
  std::vector<std::string> keys{};  ///< its tensors
  Tensor down{};                    ///< A: [rank, inputs]
  Tensor up{};                      ///< B: [outputs, rank]
  double scale = 1;                 ///< of B A: alpha / rank, or alpha / sqrt(rank) for rsLoRA
  std::string scale_source{};       ///< where alpha came from
  Tensor diff{};                    ///< added to the weight
  Tensor diff_b{};                  ///< added to the bias
  bool has_adapter_name = false;    ///< its keys have PEFT's ".default"
};

struct LoraFile {
  std::string path;
  int64_t tensors = 0;
  std::vector<LoraModule> modules{};
  std::vector<std::string> unknown_keys{};  ///< with no suffix that a LoRA has
};

/// `path` is a safetensors file, or a folder that PEFT or diffusers saved. Alpha is the first of: `alpha`; the module's
/// `.alpha`; PEFT's configuration, in the metadata or beside the file; the metadata's `alpha`, if no module has its
/// own; the rank.
LoraFile read_lora(const std::string& path, std::optional<double> alpha = {});

}  // namespace halfbyte::io
