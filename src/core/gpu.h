// The GPU runtime behind plain C++ types. A build has CUDA or HIP, or else gpu_absent.cpp stands in.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

namespace halfbyte::gpu {

enum class Platform : uint8_t { none, cuda, hip };

Platform platform();

struct Properties {
  std::string name;
  std::string architecture;  ///< such as "sm_90" or "gfx942"
  int capability = 0;        ///< 90 for sm_90; 0 for an AMD GPU
  int multiprocessors = 0;
  int64_t memory_bytes = 0;
  bool has_unified_memory = false;  ///< it allocates from all of the host's memory, as in a DGX Spark
};

/// Each handle owns the runtime's own object and destroys it with its last copy.
using Stream = std::shared_ptr<void>;
using Event = std::shared_ptr<void>;
using Graph = std::shared_ptr<void>;

/// Zero without a driver, a GPU or GPU kernels in this build; `why_absent` then says which.
int count();
std::string why_absent();
Properties properties(int index);
/// Empty if this build has kernels for the GPU.
std::string why_unsupported(const Properties& gpu);
/// Makes `index` the calling thread's current GPU.
void select(int index);

std::shared_ptr<void> allocate(int index, int64_t bytes);
/// Page-locked host memory, which a stream can copy while kernels run. Where the system caps that, as WSL does, it is
/// pageable, and copies are slower.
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
/// Moves the mark of an event that exists, which is quicker than making another.
void record_again(const Event& event, const Stream& stream);
/// The host waits until `event` has passed.
void await(const Event& event);
/// Holds later work on `stream` until `event` has passed. The host does not wait.
void wait(const Stream& stream, const Event& event);

/// Records what `work` queues on `stream`, without running it. HIP keeps `work` itself, and `launch` calls it.
Graph capture(const Stream& stream, const std::function<void()>& work);
void launch(const Graph& graph, const Stream& stream);

/// Blocks of a split GEMM wait for each other, and more such launches at once could fill the GPU with blocks that
/// all wait. See `StreamK::kMostSharersOfTile`.
constexpr int kMostWorkStreams = 4;

/// A stream for a context's kernels. Beyond `kMostWorkStreams` on one GPU, contexts share them.
Stream work_stream(int index);

/// A stream that is not ordered against the default one, whose use by any thread would end a recording on an ordinary
/// stream.
Stream make_stream_apart(int index);

/// Such as "13.0": the CUDA or HIP that this build holds, and the newest CUDA that the driver supports or the
/// HIP that is installed.
struct Versions {
  std::string runtime;
  std::string driver;
};

Versions versions();

}  // namespace halfbyte::gpu
