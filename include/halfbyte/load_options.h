#pragma once

#include <string>

namespace halfbyte {

/// How to run, in the words of the command's flags. An empty string takes the model's default for the device.
struct LoadOptions {
  std::string device{};      ///< "auto", "cpu", "cuda" or "cuda:N"
  std::string dtype{};       ///< "f32" or "bf16"
  std::string precision{};   ///< "w4a16", "w4a8" or "w4a4"
  std::string recipe{};      ///< which w4a8: "int8-block", "int8-hadamard" or "e4m3-token"
  std::string kernels{};     ///< "best", "portable", "generic" or "reference"
  std::string layout{};      ///< settles a checkpoint whose tensors fit several dialects
  int threads = 0;           ///< 0 for every core
  std::string max_memory{};  ///< DeepSeek-V4: such as "60G", for its weights; routed experts beyond it are streamed
  bool fp8_cache = false;    ///< DeepSeek-V4: cache rows in E4M3
};

}  // namespace halfbyte
