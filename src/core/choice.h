#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

#include "core/error.h"

namespace halfbyte {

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
