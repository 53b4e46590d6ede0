#include "core/out_of_memory.h"

#include "core/arena.h"
#include "core/error.h"

namespace halfbyte {
namespace {

std::string opening_of(Device device, std::string_view shortage) {
  return device.is_gpu() ? cat("out of GPU memory on ", name_of(device), ": ", shortage)
                         : cat("out of host memory: ", shortage);
}

}  // namespace

OutOfMemory::OutOfMemory(Device device, std::string_view shortage)
    : OutOfMemory(device, opening_of(device, shortage), "Ask for a smaller job") {}

OutOfMemory::OutOfMemory(Device device, const std::string& opening, std::string_view advice)
    : Error(cat(opening, ". ", advice, ". Closing other programs may also make room",
                device.is_gpu() ? ", and --device cpu needs none on the GPU" : "")),
      device_(device),
      opening_length_(opening.size()) {}

void OutOfMemory::advise(std::string_view advice) const {
  throw OutOfMemory(device_, std::string(what(), opening_length_), advice);
}

void OutOfMemory::advise(Arena& arena, std::string_view advice) const {
  arena.trim();
  advise(advice);
}

}  // namespace halfbyte
