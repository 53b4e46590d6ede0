#pragma once

#include <cstdint>

#include "jobs/resident_model.h"

namespace halfbyte::jobs {

struct BenchSettings {
  int64_t prompt_tokens = 512;
  int64_t new_tokens = 128;
  int64_t repeats = 3;
};

/// Times a prompt of random ids and then greedy decoding after it, as `generate` runs them. Reports the median rates
/// of the repeats that follow a warm-up, and the memory used.
Json bench(ResidentModel& resident, const BenchSettings& settings = {}, const Progress& progress = {});

}  // namespace halfbyte::jobs
