#pragma once

#include <string>

namespace halfbyte {

/// How to run, in the words of the command's flags. An empty string takes the model's default for the device.
/// Every struct of this library may gain members at its end, so name those that you set: `{.device = "cpu"}`.
struct LoadOptions {
  std::string device{};      ///< "auto", "cpu", "cuda[:N]" or "hip[:N]"
  std::string dtype{};       ///< "f32" or "bf16"
  std::string precision{};   ///< "w4a16", "w4a8" or "w4a4"
  std::string recipe{};      ///< which w4a8: "int8-block", "int8-hadamard" or "e4m3-token"
  std::string kernels{};     ///< "best", "portable", "generic" or "reference"
  std::string layout{};      ///< settles a checkpoint whose tensors fit several dialects
  int threads = 0;           ///< 0 for every core
  std::string attention{};   ///< H3: "exact", "int8" or "int8-fp8"
  std::string qkv_order{};   ///< H3: "banded" or "interleaved"
  std::string max_memory{};  ///< such as "8G": H3's blocks and routed experts beyond it are streamed
  bool fp8_cache = false;    ///< DeepSeek-V4: cache rows in E4M3
};

}  // namespace halfbyte
