#pragma once

#include <map>
#include <memory>
#include <string>

#include "core/context.h"

namespace halfbyte::test {

struct KernelWatch {
  bool is_on = false;
  std::map<const void*, std::string> names;  ///< every CUDA kernel that was linked in, mangled
};

KernelWatch& kernel_watch();

/// While kernels are watched, this context's tensors share no allocation: inside an arena, memcheck sees no overrun.
std::unique_ptr<Context> make_context(const Options& options);

}  // namespace halfbyte::test
