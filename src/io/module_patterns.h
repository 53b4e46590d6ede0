#pragma once

#include <regex.h>

#include <cstdint>
#include <map>
#include <memory>
#include <string>

namespace halfbyte::io {

/// The regular expressions of a PEFT configuration. They come with downloads, so the work on them is bounded.
class ModulePatterns {
 public:
  /// PEFT's rule: the pattern matches the end of the name, from a dot or from the start. `where` is for errors.
  bool matches(const std::string& pattern, const std::string& name, const std::string& where);

 private:
  std::map<std::string, std::shared_ptr<regex_t>> compiled_;
  int64_t tries_ = 0;
};

}  // namespace halfbyte::io
