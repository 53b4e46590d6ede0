#pragma once

#include <string>

namespace halfbyte::gpu {

/// Such as "13.0": the CUDA or HIP that this build holds, and the newest that the driver supports.
struct Versions {
  std::string runtime;
  std::string driver;
};

Versions versions();

}  // namespace halfbyte::gpu
