#pragma once

#include <cstdint>

#include "runtime/language/resident_model.h"

namespace halfbyte::jobs {

struct BenchSettings {
  int64_t prompt_tokens = 512;
  int64_t new_tokens = 128;
  int64_t repeats = 3;
  int64_t batch = 1;
};

/// Times `batch` prompts of random ids and then greedy decoding of them together, as `generate` runs them. Reports
/// the memory used, and the median rates of the repeats that follow a warm-up, summed over the sequences.
Json bench(runtime::ResidentModel& resident, const BenchSettings& settings = {}, const Progress& progress = {});

}  // namespace halfbyte::jobs
