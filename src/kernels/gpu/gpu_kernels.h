#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.h"
#include "kernels/tiers.h"

namespace halfbyte::kernels {

const Kernels& gpu_kernels(Tier tier);

/// A library that the GPU kernels look for at run time.
struct Library {
  std::string name;
  std::string version;  ///< empty if it was not found
};

std::vector<Library> gpu_libraries();

}  // namespace halfbyte::kernels
