#include "core/error.h"
#include "core/gpu.h"

namespace halfbyte::gpu {

Platform platform() { return Platform::none; }
int count() { return 0; }
std::string why_absent() { return "this build of halfbyte has no GPU kernels"; }
Properties properties(int /*index*/) { fail(why_absent()); }
std::string why_unsupported(const Properties& /*gpu*/) { return why_absent(); }
void select(int /*index*/) { fail(why_absent()); }
std::shared_ptr<void> allocate(int /*index*/, int64_t /*bytes*/) { fail(why_absent()); }
Versions versions() { fail(why_absent()); }
std::shared_ptr<void> allocate_pinned(int64_t /*bytes*/) { fail(why_absent()); }
int64_t free_bytes(int /*index*/) { fail(why_absent()); }
void copy(const Copy& /*rows*/, const Stream& /*stream*/) { fail(why_absent()); }
void fill_zero(void* /*target*/, int64_t /*bytes*/, const Stream& /*stream*/) { fail(why_absent()); }
void fill_apart(void* /*target*/, uint8_t /*byte*/, int64_t /*bytes*/) { fail(why_absent()); }
Stream make_stream(int /*index*/) { fail(why_absent()); }
Stream make_stream_apart(int /*index*/) { fail(why_absent()); }
Stream work_stream(int /*index*/) { fail(why_absent()); }
void synchronize(const Stream& /*stream*/) { fail(why_absent()); }
Event record(const Stream& /*stream*/) { fail(why_absent()); }
void record_again(const Event& /*event*/, const Stream& /*stream*/) { fail(why_absent()); }
void await(const Event& /*event*/) { fail(why_absent()); }
void wait(const Stream& /*stream*/, const Event& /*event*/) { fail(why_absent()); }
Graph capture(const Stream& /*stream*/, const std::function<void()>& /*work*/) { fail(why_absent()); }
void launch(const Graph& /*graph*/, const Stream& /*stream*/) { fail(why_absent()); }

}  // namespace halfbyte::gpu
