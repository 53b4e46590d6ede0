// The values of enums that a user names. Each list feeds both the parser of that enum and the command's flags.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "core/error.h"
#include "core/options.h"

namespace halfbyte {

inline constexpr auto kActivationDTypes = {DType::f32, DType::bf16};
inline constexpr auto kPrecisions = {Precision::w4a16, Precision::w4a8, Precision::w4a4};
inline constexpr auto kEightBitRecipes = {Recipe::int8_block, Recipe::int8_hadamard, Recipe::e4m3_token};
inline constexpr auto kKernelSets = {KernelSet::best, KernelSet::portable, KernelSet::generic, KernelSet::reference};
inline constexpr auto kAttentionModes = {AttentionMode::exact, AttentionMode::int8, AttentionMode::int8_fp8};
inline constexpr std::string_view kInt8Fp8Alias = "sage2";

template <class Choice>
std::vector<std::string_view> names_of(std::initializer_list<Choice> choices) {
  std::vector<std::string_view> names;
  for (const Choice choice : choices) names.push_back(name_of(choice));
  return names;
}

/// The one of `choices` whose `name_of` is `text`. The error names `what` was asked for and lists the choices.
template <class Choice>
Choice parse_choice(std::string_view what, std::string_view text, std::initializer_list<Choice> choices) {
  std::string names;
  for (const Choice choice : choices) {
    if (name_of(choice) == text) return choice;
    names += cat(names.empty() ? "" : ", ", name_of(choice));
  }
  fail("unknown ", what, " '", text, "': expected one of ", names);
}

}  // namespace halfbyte
