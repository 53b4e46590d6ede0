#pragma once

#include "core/options.h"

namespace halfbyte::models {

/// What the options that a user leaves open become on each kind of device.
struct Defaults {
  struct Numbers {
    DType dtype = DType::f32;
    Precision precision = Precision::w4a16;
    Recipe eight_bit_recipe = Recipe::int8_block;
  };
  Numbers cpu{};
  Numbers gpu{DType::bf16, Precision::w4a16, Recipe::e4m3_token};
};

/// docs/reference/precision.md has the measurements behind these.
constexpr Defaults kLanguageDefaults{.cpu = {DType::f32, Precision::w4a8, Recipe::int8_block},
                                     .gpu = {DType::bf16, Precision::w4a16, Recipe::e4m3_token}};

}  // namespace halfbyte::models
