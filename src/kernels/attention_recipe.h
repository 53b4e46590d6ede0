// How the 8-bit attention modes round their operands, for the reference and the GPU kernels.
//
// Both modes round Q and K to int8 with a scale for each row. First they subtract a mean from K, which softmax ignores.
// Any vector would serve, so it is the mean of a few evenly spaced rows.
//
// In `int8`, P and V are bf16. In `int8-fp8` they are E4M3:
//   V  less its mean, with a scale for each channel. The output gets back what the rounded values lack of that mean.
//   P  needs no exponential. An E4M3 byte is close to 8 log2 of its value plus a constant, so the byte is the logit,
//      in eighths of a doubling, plus an integer offset, rounded. That errs by 3.1% where the nearest value errs by
//      2.7%. The weights are divided by their own sum, which removes the bias.
// Tiles of keys go from the last to the first, in windows. A row's offset is set by a window's first tile and lowered
// when a byte would pass `kHighestByte`, so one dominant key costs small weights their range in its own window alone.
#pragma once

#include "kernels/recipes.h"

namespace halfbyte {

constexpr int kKeyTile = 128;
/// Sums also leave the tensor core's short E4M3 accumulator after each window, which keeps its loss under 1%.
constexpr int kTilesPerWindow = 12;
constexpr int kBytesPerDoubling = 8;
constexpr int kHighestByte = 125;  ///< a tie may still round to 126, which is 448; 127 is NaN
constexpr int kPeakByte = 110;     ///< where a new offset puts the tile's largest logit, or 0 if that is larger
constexpr int kMeanSamples = 256;

HB_HD int64_t sample_count(int64_t rows) { return rows < kMeanSamples ? rows : kMeanSamples; }
HB_HD int64_t sampled_row(int64_t sample, int64_t rows) { return sample * rows / sample_count(rows); }

}  // namespace halfbyte
