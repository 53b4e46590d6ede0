#include "models/qwen_vl/presentation.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace halfbyte::models::qwen_vl {

Arrangement arrange(const Config& config, const Presentation& presentation) {
  const std::vector<int32_t>& ids = presentation.ids;
  const int64_t rows = std::ssize(ids);
  require(rows >= 1 && rows <= config.text.rope.max_positions, "the text encoder takes 1 to ",
          config.text.rope.max_positions, " tokens, not ", rows);
  Arrangement found{{}, Tensor::empty({3, rows}, DType::i32)};
  int64_t row = 0;
  int64_t counter = 0;
  const auto add_row = [&](int64_t down, int64_t across) {
    found.positions.row<int32_t>(0)[row] = static_cast<int32_t>(counter);
    found.positions.row<int32_t>(1)[row] = static_cast<int32_t>(counter + down);
    found.positions.row<int32_t>(2)[row] = static_cast<int32_t>(counter + across);
    ++row;
  };
  while (row < rows) {
    require(ids[row] >= 0 && ids[row] < config.text.vocabulary, "token ", row, " is ", ids[row],
            ", but the text encoder's vocabulary has ", config.text.vocabulary, ": the tokenizer is not this model's");
    const size_t picture = found.picture_rows.size();
    const bool has_more = picture < presentation.pictures.size();
    const int32_t pad = has_more ? pad_token(config, presentation.pictures[picture]) : config.picture_token;
    if (ids[row] != pad) {
      add_row(0, 0);
      ++counter;
      continue;
    }
    require(has_more, "token ", row, " is <|image_pad|>, but stands for no picture");
    const Grid grid = grid_of(config.vision, presentation.pictures[picture]);
    const auto is_pad = [&](int32_t id) { return id == pad; };
    const int64_t run = std::find_if_not(ids.begin() + row, ids.end(), is_pad) - (ids.begin() + row);
    require(run == grid.tokens(), "picture ", picture + 1, " takes ", grid.tokens(), " tokens, but has ", run);
    found.picture_rows.push_back(row);
    for (int64_t token = 0; token < run; ++token) add_row(token / grid.cols, token % grid.cols);
    counter += std::max(grid.rows, grid.cols);
  }
  require(found.picture_rows.size() == presentation.pictures.size(), "there are ", presentation.pictures.size(),
          " pictures, but tokens for ", found.picture_rows.size());
  return found;
}

Tensor rotation_of(const Config& config, const Tensor& positions) {
  const qwen::Rope& rope = config.text.rope;
  const int64_t pairs = std::ssize(rope.frequencies);
  Tensor rotation = Tensor::empty({positions.cols(), pairs, 2}, DType::f32);
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const int64_t axis = pair < 3 * config.rope_sections.at(pair % 3) ? pair % 3 : 0;
    for (int64_t row = 0; row < rotation.rows(); ++row) {
      const float angle = static_cast<float>(positions.row<int32_t>(axis)[row]) * rope.frequencies[pair];
      rotation.row<float>(row)[2 * pair] = rope.amplitude * std::cos(angle);
      rotation.row<float>(row)[2 * pair + 1] = rope.amplitude * std::sin(angle);
    }
  }
  return rotation;
}

}  // namespace halfbyte::models::qwen_vl
