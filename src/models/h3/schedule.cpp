#include "models/h3/schedule.h"

#include <cmath>

#include "core/choice.h"

namespace halfbyte::models::h3 {
namespace {

constexpr int64_t kLevels = 1000;

double shift(double base, double amount) { return base == 1 ? 1 : amount * base / (1 + (amount - 1) * base); }

void check_shifts(const Shifts& shifts) {
  for (const double amount : {shifts.video, shifts.audio}) {
    require(amount >= 1e-3 && amount <= 1e3, "a shift must be from 0.001 to 1000, not ", amount);
  }
}

}  // namespace

std::string_view name_of(Schedule schedule) { return schedule == Schedule::linspace ? "linspace" : "simple"; }

Schedule parse_schedule(std::string_view text) {
  return parse_choice("schedule", text, {Schedule::linspace, Schedule::simple});
}

Sigmas shifted(double level, const Shifts& shifts) { return {shift(level, shifts.video), shift(level, shifts.audio)}; }

std::vector<Sigmas> make_schedule(Schedule schedule, int64_t steps, const Shifts& shifts) {
  require(steps >= 1 && steps <= kLevels, "the number of steps must be from 1 to ", kLevels, ", not ", steps);
  check_shifts(shifts);
  const auto count = static_cast<double>(steps);
  std::vector<Sigmas> levels;
  for (int64_t step = 0; step < steps; ++step) {
    const auto i = static_cast<double>(step);
    const double base =
        schedule == Schedule::linspace ? 1 - i / count : (kLevels - std::floor(i * (kLevels / count))) / kLevels;
    levels.push_back(shifted(base, shifts));
  }
  levels.push_back({0, 0});
  return levels;
}

Sigmas sigmas_at(double video, const Shifts& shifts) {
  require(video >= 0 && video <= 1, "sigma must be from 0 to 1, not ", video);
  check_shifts(shifts);
  // Shifts compose by multiplying, so this undoes the video's and applies the audio's.
  return {video, shift(video, shifts.audio / shifts.video)};
}

}  // namespace halfbyte::models::h3
