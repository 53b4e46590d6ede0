// A level is a noise level before the shift. A schedule has one for each step, falling within (0, 1].
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "models/diffusion_model.h"

namespace halfbyte::runtime {

using models::Shifts;
using models::Sigmas;

/// `linspace` is diffusers' spacing; `simple` is ComfyUI's, which picks from 1000 levels.
enum class Schedule : uint8_t { linspace, simple };
inline constexpr auto kSchedules = {Schedule::linspace, Schedule::simple};

std::string_view name_of(Schedule schedule);
Schedule parse_schedule(std::string_view text);

std::vector<double> make_levels(Schedule schedule, int64_t steps);
/// `levels` without a closing 0. Throws unless they are a schedule; `what` names them.
std::vector<double> checked_levels(std::vector<double> levels, std::string_view what);

void check_shifts(const Shifts& shifts);
/// The sigmas of each step, and a last pair of 0.
std::vector<Sigmas> make_sigmas(const std::vector<double>& levels, const Shifts& shifts);
/// The moment at which the video's sigma is `video`.
Sigmas sigmas_at(double video, const Shifts& shifts);

}  // namespace halfbyte::runtime
