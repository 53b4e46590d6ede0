// The GPU runtime behind plain C++ types. A build has CUDA or HIP, or else gpu_absent.cpp stands in.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

namespace halfbyte::gpu {

enum class Backend : uint8_t { none, cuda, hip };

Backend backend();

struct Properties {
  std::string name;
  std::string architecture;  ///< such as "sm_90" or "gfx942"
  int capability = 0;        ///< 90 for sm_90; 0 for an AMD card
  int multiprocessors = 0;
  int64_t memory_bytes = 0;
};

/// Each handle owns the runtime's own object and destroys it with its last copy.
using Stream = std::shared_ptr<void>;
using Event = std::shared_ptr<void>;
using Graph = std::shared_ptr<void>;

/// Zero without a driver, a card or GPU kernels in this build; `why_absent` then says which.
int count();
std::string why_absent();
Properties properties(int index);
/// Empty if this build has kernels for the card.
std::string why_unsupported(const Properties& card);
/// Makes `index` the calling thread's current GPU.
void select(int index);

std::shared_ptr<void> allocate(int index, int64_t bytes);
/// Page-locked host memory, which a stream can copy while kernels run.
std::shared_ptr<void> allocate_pinned(int64_t bytes);
int64_t free_bytes(int index);

struct Copy {
  void* target;
  int64_t target_stride_bytes;
  const void* source;
  int64_t source_stride_bytes;
  int64_t row_bytes;
  int64_t rows;
};

/// Copies between any two memories, in order on `stream`; without one, after all earlier work and before returning.
void copy(const Copy& rows, const Stream& stream);
void fill_zero(void* target, int64_t bytes, const Stream& stream);
/// Sets every byte before returning, apart from all streams, so that it may be called while one is recording.
void fill_apart(void* target, uint8_t byte, int64_t bytes);

Stream make_stream(int index);
void synchronize(const Stream& stream);

/// Marks the work queued on `stream` so far.
Event record(const Stream& stream);
/// Holds later work on `stream` until `event` has passed. The host does not wait.
void wait(const Stream& stream, const Event& event);

/// Records what `work` queues on `stream`, without running it. HIP keeps `work` itself, and `launch` calls it.
Graph capture(const Stream& stream, const std::function<void()>& work);
void launch(const Graph& graph, const Stream& stream);

}  // namespace halfbyte::gpu
