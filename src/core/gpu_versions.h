#pragma once

#include <string>

namespace halfbyte::gpu {

/// Such as "13.0": the CUDA or HIP that this build holds, and the newest CUDA that the driver supports or the
/// HIP that is installed.
struct Versions {
  std::string runtime;
  std::string driver;
};

Versions versions();

}  // namespace halfbyte::gpu
