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

}  // namespace halfbyte::runtime
