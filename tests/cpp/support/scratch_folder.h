#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <string>

#include "core/error.h"

namespace halfbyte::test {

/// A new, empty folder that is removed with this object.
class ScratchFolder {
 public:
  ScratchFolder() { HB_ASSERT(mkdtemp(path_.data()) != nullptr); }
  ~ScratchFolder() { std::filesystem::remove_all(path_); }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  std::string operator/(const std::string& name) const { return path_ + "/" + name; }
  bool is_empty() const { return std::filesystem::is_empty(path_); }

 private:
  std::string path_ = ::testing::TempDir() + "halfbyte-XXXXXX";
};

}  // namespace halfbyte::test
