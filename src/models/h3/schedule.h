#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace halfbyte::models::h3 {

/// `linspace` is diffusers' spacing; `simple` is ComfyUI's, which picks from 1000 levels.
enum class Schedule : uint8_t { linspace, simple };

std::string_view name_of(Schedule schedule);
Schedule parse_schedule(std::string_view text);

/// How far each stream's schedule leans towards high noise.
struct Shifts {
  double video = 12;
  double audio = 3;
};

/// The share of noise in each stream at one moment: 1 is noise, 0 is clean.
struct Sigmas {
  double video;
  double audio;
};

/// The levels of `steps` model calls, and a last one of 0.
std::vector<Sigmas> make_schedule(Schedule schedule, int64_t steps, const Shifts& shifts);

/// The moment at which both sigmas would be `level` without the shifts.
Sigmas shifted(double level, const Shifts& shifts);

/// The moment at which the video's sigma is `video`.
Sigmas sigmas_at(double video, const Shifts& shifts);

}  // namespace halfbyte::models::h3
