#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace halfbyte {

struct Device {
  int gpu_index = -1;  ///< -1 is the CPU

  static constexpr Device cpu() { return {}; }
  static constexpr Device gpu(int index = 0) { return {index}; }
  constexpr bool is_gpu() const { return gpu_index >= 0; }
  constexpr bool operator==(const Device&) const = default;
};

/// "cpu", or "cuda:N" or "hip:N" by this build's platform.
std::string name_of(Device device);

/// Reads "auto", "cpu", "cuda[:N]" or "hip[:N]". Throws, with the reason, if that GPU cannot be used.
Device parse_device(std::string_view text);

/// A GPU's free memory, or all of the host's.
int64_t available_bytes(Device device);

/// The host's free memory and the page cache that it can drop, by `meminfo`; 0 if that does not say.
int64_t reclaimable_host_bytes(const std::string& meminfo = "/proc/meminfo");

/// Uninitialised memory, aligned for any vector load, freed with its last owner.
std::shared_ptr<void> allocate(Device device, int64_t bytes);

/// AddressSanitizer sees an overrun only at the very end of an allocation, so under it nothing is padded or pooled.
#ifdef HALFBYTE_ADDRESS_SANITIZER
constexpr bool kAllocatesExactly = true;
#else
constexpr bool kAllocatesExactly = false;
#endif

}  // namespace halfbyte
