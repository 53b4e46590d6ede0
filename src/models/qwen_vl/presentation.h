#pragma once

#include <vector>

#include "models/qwen_vl/pictures.h"

namespace halfbyte::models::qwen_vl {

/// What the encoder reads. Each picture stands in `ids` as one run of its `pad_token`, as long as its grid.
struct Presentation {
  std::vector<int32_t> ids{};
  std::vector<Tensor> pictures{};  ///< as pictures.h has them, in order
};

inline int32_t pad_token(const Config& config, const Tensor& picture) {
  return picture.rank() == 4 ? config.clip_token : config.picture_token;
}

/// Where a presentation's tokens stand.
struct Arrangement {
  std::vector<int64_t> picture_rows;  ///< the first row of each picture
  /// i32 [3, rows] of time, height and width. Text counts up in all three, and a picture spans the last two.
  Tensor positions;
};

/// Throws for an id outside the vocabulary, and unless the picture tokens match the pictures.
Arrangement arrange(const Config& config, const Presentation& presentation);

/// A host `HeadTransform::rotation` for those positions.
Tensor rotation_of(const Config& config, const Tensor& positions);

}  // namespace halfbyte::models::qwen_vl
