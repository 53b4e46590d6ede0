// Numbers from a model's config, held to their bounds. A null value and a missing key may mean different things.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string_view>

#include "core/error.h"
#include "core/json.h"

namespace halfbyte::models {

/// A whole number from `least` to `most`.
inline int64_t size_setting(const Json& value, int64_t most, int64_t least = 1) {
  require(value.integer() >= least && value.integer() <= most, value.where(), " is ", value.integer(), ", but must be ",
          least, " to ", most);
  return value.integer();
}

/// The value of `key` in the first of `objects` that has one; failing that a null that was written; else nullptr.
inline const Json* find_setting(std::initializer_list<const Json*> objects, std::string_view key) {
  const Json* found = nullptr;
  for (const Json* object : objects) {
    if (object->is_null()) continue;
    for (const auto& [name, value] : object->object()) {
      if (name == key && (found == nullptr || found->is_null())) found = &value;
    }
  }
  return found;
}

/// A number from `least` to `most`, or `fallback` if the setting is missing. Null, and so NaN, is refused: the default
/// would then be a guess.
inline double number_setting(const Json* setting, double fallback, double least, double most) {
  if (setting == nullptr) return fallback;
  require(!setting->is_null(), setting->where(), " is null or not finite; give a number, or leave it out for ",
          fallback);
  require(setting->number() >= least && setting->number() <= most, setting->where(), " is ", setting->number(),
          ", but must be ", least, " to ", most);
  return setting->number();
}

}  // namespace halfbyte::models
