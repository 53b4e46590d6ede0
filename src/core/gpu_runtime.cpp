// What CUDA and HIP have in common.
#include <algorithm>
#include <array>
#include <cstdio>
#include <map>
#include <mutex>

#include "core/device.h"
#include "core/gpu.h"
#include "core/gpu_api.h"
#include "core/out_of_memory.h"

namespace halfbyte::gpu {
namespace {

int selected() {
  int index = 0;
  static_cast<void>(HB_GPU(GetDevice)(&index));
  return index;
}

/// Unlike a wait for the whole GPU, this may fall into another thread's recording.
void await_ordinary_streams() noexcept {
  HB_GPU(Event_t) event = nullptr;
  if (HB_GPU(EventCreateWithFlags)(&event, HB_GPU(EventDisableTiming)) != HB_GPU(Success)) return;
  static_cast<void>(HB_GPU(EventRecord)(event, nullptr));
  static_cast<void>(HB_GPU(EventSynchronize)(event));
  static_cast<void>(HB_GPU(EventDestroy)(event));
}

}  // namespace

void check(HB_GPU(Error_t) status, const char* action) {
  if (status == HB_GPU(Success)) return;
  forget_error();
  if (status == HB_GPU(ErrorMemoryAllocation))
    throw OutOfMemory(Device::gpu(selected()), cat("too little is free for ", action));
  fail(platform() == Platform::hip ? "HIP" : "CUDA", " failed in ", action, ": ", HB_GPU(GetErrorString)(status));
}

int count() {
  int devices = 0;
  if (HB_GPU(GetDeviceCount)(&devices) == HB_GPU(Success)) return devices;
  forget_error();
  return 0;
}

void select(int index) try { check(HB_GPU(SetDevice)(index), "selecting the GPU"); } catch (const OutOfMemory&) {
  // Not a shortage that a job's advice could mend.
  fail("out of GPU memory on ", name_of(Device::gpu(index)),
       ": too little is free even to start. Close other programs, or choose another --device");
}

std::shared_ptr<void> allocate(int index, int64_t bytes) {
  select(index);
  void* memory = nullptr;
  const HB_GPU(Error_t) status = HB_GPU(Malloc)(&memory, static_cast<size_t>(bytes));
  if (status == HB_GPU(ErrorMemoryAllocation)) {
    forget_error();
    throw OutOfMemory(Device::gpu(index),
                      cat(format_bytes(bytes), " more is needed and ", format_bytes(free_bytes(index)), " is free"));
  }
  check(status, "allocating memory");
  return {memory, HB_GPU(Free)};
}

std::shared_ptr<void> allocate_pinned(int64_t bytes) {
  // Our own large buffers lie in huge pages, which are locked faster than the runtime's small ones.
  constexpr int64_t kRegisteredFromBytes = int64_t{16} << 20;
  if (bytes >= kRegisteredFromBytes) {
    const std::shared_ptr<void> pages = halfbyte::allocate(Device::cpu(), bytes);
    // Locking would fault them in too, but keeps every other thread out of the runtime meanwhile.
    constexpr int64_t kPageBytes = 4096;
    for (int64_t offset = 0; offset < bytes; offset += kPageBytes) static_cast<volatile char*>(pages.get())[offset] = 0;
    if (HB_GPU(HostRegister)(pages.get(), static_cast<size_t>(bytes), HB_GPU(HostRegisterPortable)) ==
        HB_GPU(Success)) {
      return {pages.get(), [pages](void* locked) {
                await_ordinary_streams();  // a copy may still be under way
                static_cast<void>(HB_GPU(HostUnregister)(locked));
              }};
    }
    forget_error();
  }
  try {
    return allocate_locked(static_cast<size_t>(bytes));
  } catch (const OutOfMemory&) {
    // Its page tables lie on the GPU, so either may be full.
    constexpr int64_t kLeastForTables = int64_t{16} << 20;
    if (free_bytes(selected()) < kLeastForTables) throw;
    if (reclaimable_host_bytes() < bytes)
      throw OutOfMemory(Device::cpu(), cat(format_bytes(bytes), " more cannot be page-locked"));
  }
  static std::once_flag told;
  std::call_once(told, [] {
    static_cast<void>(std::fputs(
        "halfbyte: the system allows no more page-locked memory, so copies to the GPU will be slower.\n", stderr));
  });
  return halfbyte::allocate(Device::cpu(), bytes);
}

int64_t free_bytes(int index) {
  select(index);
  size_t unused = 0;
  size_t total = 0;
  check(HB_GPU(MemGetInfo)(&unused, &total), "reading free memory");
  return static_cast<int64_t>(unused);
}

void copy(const Copy& rows, const Stream& stream) {
  if (rows.rows == 1 || (rows.source_stride_bytes == rows.row_bytes && rows.target_stride_bytes == rows.row_bytes)) {
    check(HB_GPU(MemcpyAsync)(rows.target, rows.source, rows.rows * rows.row_bytes, HB_GPU(MemcpyDefault),
                              native(stream)),
          "a copy");
  } else {
    check(HB_GPU(Memcpy2DAsync)(rows.target, rows.target_stride_bytes, rows.source, rows.source_stride_bytes,
                                rows.row_bytes, rows.rows, HB_GPU(MemcpyDefault), native(stream)),
          "a copy");
  }
  if (!stream) synchronize(stream);
}

void fill_zero(void* target, int64_t bytes, const Stream& stream) {
  check(HB_GPU(MemsetAsync)(target, 0, static_cast<size_t>(bytes), native(stream)), "clearing memory");
}

void fill_apart(void* target, uint8_t byte, int64_t bytes) {
  const Stream stream = make_stream_apart(selected());
  check(HB_GPU(MemsetAsync)(target, byte, static_cast<size_t>(bytes), native(stream)), "filling memory");
  synchronize(stream);
}

Stream make_stream(int index) {
  select(index);
  HB_GPU(Stream_t) stream = nullptr;
  // A blocking stream: a copy with no stream is then ordered against it.
  check(HB_GPU(StreamCreate)(&stream), "creating a stream");
  return {stream, HB_GPU(StreamDestroy)};
}

Stream make_stream_apart(int index) {
  select(index);
  HB_GPU(Stream_t) stream = nullptr;
  check(HB_GPU(StreamCreateWithFlags)(&stream, HB_GPU(StreamNonBlocking)), "creating a stream");
  return {stream, HB_GPU(StreamDestroy)};
}

// The limit is the GPU's, so the table is the whole process's. It owns nothing, and changes no result.
Stream work_stream(int index) {
  static std::mutex mutex;
  static std::map<int, std::array<std::weak_ptr<void>, kMostWorkStreams>> by_gpu;
  const std::lock_guard lock(mutex);
  std::weak_ptr<void>& least_used =
      *std::ranges::min_element(by_gpu[index], {}, [](const auto& stream) { return stream.use_count(); });
  Stream stream = least_used.lock();
  if (!stream) least_used = stream = make_stream(index);
  return stream;
}

void synchronize(const Stream& stream) { check(HB_GPU(StreamSynchronize)(native(stream)), "running queued work"); }

Event record(const Stream& stream) {
  HB_GPU(Event_t) created = nullptr;
  check(HB_GPU(EventCreateWithFlags)(&created, HB_GPU(EventDisableTiming)), "creating an event");
  Event event(created, HB_GPU(EventDestroy));
  record_again(event, stream);
  return event;
}

void record_again(const Event& event, const Stream& stream) {
  check(HB_GPU(EventRecord)(static_cast<HB_GPU(Event_t)>(event.get()), native(stream)), "recording an event");
}

void await(const Event& event) {
  check(HB_GPU(EventSynchronize)(static_cast<HB_GPU(Event_t)>(event.get())), "running queued work");
}

void wait(const Stream& stream, const Event& event) {
  check(HB_GPU(StreamWaitEvent)(native(stream), static_cast<HB_GPU(Event_t)>(event.get()), 0), "waiting for an event");
}

}  // namespace halfbyte::gpu
