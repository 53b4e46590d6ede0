// Time and memory, for the reports of jobs.
#pragma once

#include <cstdint>

namespace halfbyte::runtime {

/// Wall-clock time since it was made.
class Stopwatch {
 public:
  Stopwatch();
  double seconds() const;

 private:
  double start_seconds_;
};

/// The most host memory that this process has held, mapped files included; 0 where the system does not say.
int64_t peak_resident_bytes();

}  // namespace halfbyte::runtime
