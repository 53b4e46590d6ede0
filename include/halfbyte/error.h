#pragma once

#include <stdexcept>

namespace halfbyte {

/// Bad input, or a request that this machine cannot serve. The message is written for the user.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace halfbyte
