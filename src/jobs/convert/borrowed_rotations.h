#pragma once

#include <map>
#include <optional>
#include <string>

#include "formats/pair_rotation.h"
#include "io/tensor_files.h"

namespace halfbyte::jobs {

/// The rotations of a ParoQuant checkpoint of any variant, which may be all that its files hold.
class BorrowedRotations {
 public:
  explicit BorrowedRotations(const std::string& path);

  const io::TensorFiles& files() const { return files_; }
  /// Those of the layer with this name, or with the same name from its block's number on; 0 if there is none.
  int64_t rounds(const std::string& layer, int64_t cols) const;
  /// Exact in f16, with no scale of zero.
  PairRotation read(const std::string& layer, int64_t cols) const;

 private:
  std::optional<std::string> own_name(const std::string& layer) const;

  io::TensorFiles files_;
  std::map<std::string, std::string> by_place_;
};

}  // namespace halfbyte::jobs
