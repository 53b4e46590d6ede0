// Causes that a stage's values show without the model's weights.
#pragma once

#include <string_view>

#include "verify/mistakes.h"
#include "verify/tally.h"

namespace halfbyte::jobs::compare {

/// The last part of a stage's name, such as "fc1".
std::string_view role_of(std::string_view stage);

/// True if the error that a supposed mistake leaves is within the floor, and well under the error that it is to
/// explain.
bool explains(const Tally& left, double error);

/// The matrices are host f32 with the same rows. `fc1` is the actual run's stage before an "activated", or absent.
Cause find_pattern(std::string_view stage, const Tensor& actual, const Tensor& expected, const Tensor& fc1,
                   const Floor& floor);

}  // namespace halfbyte::jobs::compare
