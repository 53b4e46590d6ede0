// Large buffers on the host. Each is a mapping of its own, so that freeing one returns it to the system at once.
#pragma once

#include <cstdint>
#include <memory>

namespace halfbyte {

/// Null if the system has no more.
std::shared_ptr<void> map_host_memory(int64_t bytes);

/// While this lives, the calling thread gets buffers that it has freed back for the same size. Fresh pages cost several
/// times what filling them does, which is most of a loop over short-lived tensors. At most 256 MB wait.
class ReusedHostMemory {
 public:
  struct Spares;

  ReusedHostMemory();
  /// On another thread, with the buffers of `other`.
  explicit ReusedHostMemory(const ReusedHostMemory* other);
  ReusedHostMemory(const ReusedHostMemory&) = delete;
  ReusedHostMemory& operator=(const ReusedHostMemory&) = delete;
  ~ReusedHostMemory();

 private:
  std::shared_ptr<Spares> outer_;
  std::shared_ptr<Spares> spares_;
};

}  // namespace halfbyte
