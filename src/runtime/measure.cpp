#include "runtime/measure.h"

#include <chrono>
#include <fstream>
#include <string>

namespace halfbyte::runtime {
namespace {

double now_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

Stopwatch::Stopwatch() : start_seconds_(now_seconds()) {}

double Stopwatch::seconds() const { return now_seconds() - start_seconds_; }

// getrusage would do, but its peak survives exec and so may be that of a large parent process.
int64_t peak_resident_bytes() {
  std::ifstream status("/proc/self/status");
  int64_t kibibytes = 0;
  for (std::string word; status >> word;) {
    if (word == "VmHWM:" && status >> kibibytes) break;
  }
  return kibibytes * 1024;
}

Json versions(const Context& ctx) {
  Json all = Json::Object{{"halfbyte", HALFBYTE_VERSION}, {"compiler", __VERSION__}};
  if (!ctx.device().is_gpu()) return all;
  if (gpu::platform() == gpu::Platform::hip) {
    all.set("hip", gpu::versions().runtime);
    all.set("hip_runtime", gpu::versions().driver);
    all.set("architecture", ctx.gpu().architecture);
    return all;
  }
  all.set("cuda", gpu::versions().runtime);
  all.set("cuda_driver", gpu::versions().driver);
  all.set("compute_capability", ctx.gpu().capability);
  return all;
}

}  // namespace halfbyte::runtime
