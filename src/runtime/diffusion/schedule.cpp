#include "runtime/diffusion/schedule.h"

#include <cmath>

#include "core/choice.h"

namespace halfbyte::runtime {
namespace {

constexpr int64_t kLevels = 1000;

}  // namespace

std::string_view name_of(Schedule schedule) { return schedule == Schedule::linspace ? "linspace" : "simple"; }

Schedule parse_schedule(std::string_view text) { return parse_choice("schedule", text, kSchedules); }

std::vector<double> make_levels(Schedule schedule, int64_t steps) {
  require(steps >= 1 && steps <= kLevels, "the number of steps must be from 1 to ", kLevels, ", not ", steps);
  const auto count = static_cast<double>(steps);
  std::vector<double> levels;
  for (int64_t step = 0; step < steps; ++step) {
    const auto i = static_cast<double>(step);
    levels.push_back(schedule == Schedule::linspace ? 1 - i / count
                                                    : (kLevels - std::floor(i * (kLevels / count))) / kLevels);
  }
  return levels;
}

std::vector<double> checked_levels(std::vector<double> levels, std::string_view what) {
  if (!levels.empty() && levels.back() == 0) levels.pop_back();
  require(!levels.empty() && std::ssize(levels) <= kLevels, what, " must hold from 1 to ", kLevels,
          " noise levels above 0, not ", levels.size());
  for (size_t step = 0; step < levels.size(); ++step) {
    require(levels[step] > 0 && levels[step] <= 1, what, " holds ", levels[step],
            ", but a noise level is above 0 and at most 1");
    if (step > 0)
      require(levels[step] < levels[step - 1], what, " must fall, but ", levels[step], " follows ", levels[step - 1]);
  }
  return levels;
}

void check_shifts(const Shifts& shifts) {
  for (const double amount : {shifts.video, shifts.audio}) {
    require(amount >= 1e-3 && amount <= 1e3, "a shift must be from 0.001 to 1000, not ", amount);
  }
}

std::vector<Sigmas> make_sigmas(const std::vector<double>& levels, const Shifts& shifts) {
  check_shifts(shifts);
  std::vector<Sigmas> sigmas;
  sigmas.reserve(levels.size() + 1);
  for (const double level : levels) sigmas.push_back(shifted(level, shifts));
  sigmas.push_back({0, 0});
  return sigmas;
}

Sigmas sigmas_at(double video, const Shifts& shifts) {
  require(video >= 0 && video <= 1, "sigma must be from 0 to 1, not ", video);
  check_shifts(shifts);
  return {video, models::shift(video, shifts.audio / shifts.video)};
}

}  // namespace halfbyte::runtime
