#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>

#include "core/context.h"
#include "kernels/solver.h"

namespace halfbyte::kernels::reference {

/// The candidate of least loss, and the first among equals. `Value` is float, or `FourFloats` to try four at once.
template <class Value, int kBlock>
int best_candidate(const FeedbackBlock<kBlock>& block, const ScaleCandidates<kBlock>& candidates) {
  std::array<float, ScaleCandidates<kBlock>::kCount> each{};
  for (size_t index = 0; index < each.size(); ++index) each[index] = candidates.scale(static_cast<int>(index));
  constexpr size_t kLanes = std::is_same_v<Value, float> ? 1 : 4;
  for (size_t first = 0; first < each.size(); first += kLanes) {
    Value scales;
    Value levels[kBlock];
    std::memcpy(&scales, &each[first], sizeof scales);
    const Value losses = block.round(scales, levels);
    std::memcpy(&each[first], &losses, sizeof losses);
  }
  return static_cast<int>(std::ranges::min_element(each) - each.begin());
}

template <class Value, int kBlock>
void round_row(const Panel& panel, int64_t row) {
  const int64_t cols = panel.weights.cols();
  const int64_t stride = panel.factor.row_stride();
  const int32_t place = panel.row_places.data<int32_t>()[row];
  const auto* weights = panel.weights.row<float>(row);
  std::array<float, Panel::kMostCols> carried{};
  if (panel.carried) std::copy_n(panel.carried.row<float>(row), cols, carried.begin());
  for (int64_t first = cols - kBlock; first >= 0; first -= kBlock) {
    const FeedbackBlock<kBlock> block{weights + first, &carried[first], panel.factor.row<float>(first) + first, stride};
    const ScaleCandidates<kBlock> candidates = block.candidates();
    const int best = best_candidate<Value>(block, candidates);
    const float scale = candidates.scale(best);
    float levels[kBlock];
    block.round(scale, levels);
    store_block(levels, candidates.byte(best), panel.col_places.data<int32_t>() + first,
                panel.codes.row<uint8_t>(place), panel.block_scales.row<uint8_t>(place));
    for (int64_t j = 0; j < kBlock; ++j) {
      const float error = weights[first + j] - levels[j] * scale;
      const auto* line = panel.factor.row<float>(first + j);
      panel.errors.row<float>(row)[first + j] = error;
      for (int64_t i = 0; i < first; ++i) carried[i] += error * line[i];
    }
  }
}

/// `Backend::round_panel` on the host. The bits do not depend on `Value`.
template <class Value>
void round_rows(Context& ctx, const Panel& panel) {
  const auto each_row = panel.format == Format::nvfp4 ? round_row<Value, kNvfp4Block> : round_row<Value, kMxBlock>;
  ctx.threads().run(panel.weights.rows(), [&](int64_t row, int /*worker*/) { each_row(panel, row); });
}

}  // namespace halfbyte::kernels::reference
