// How the 8-bit attention modes round their operands, for the reference and the GPU kernels.
//
// Both modes subtract a mean from K, which softmax ignores, and round Q and K to int8.
//   int8      Q and K have a scale for each row. P and V are bf16.
//   int8-fp8  Q has a scale for each row. The 32 keys of a tile that one thread scores share a scale, which saves a
//             multiplication for each score. V less its mean is E4M3 with a scale for each channel; the mean returns
//             in the output. P is e4m3(448 * 2^(logit - largest so far)), with tiles taken from the last to the first,
//             and the largest starting at 0.
// Any vector would serve as a mean, so both are taken from a few evenly spaced rows.
#pragma once

#include "kernels/recipes.h"

namespace halfbyte {

constexpr int kKeyTile = 128;
constexpr int kMeanSamples = 256;

HB_HD int64_t sample_count(int64_t rows) { return rows < kMeanSamples ? rows : kMeanSamples; }
HB_HD int64_t sampled_row(int64_t sample, int64_t rows) { return sample * rows / sample_count(rows); }

/// Which of the four threads of a row holds the score of `key`.
HB_HD constexpr int key_class(int key) { return key % 8 / 2; }

/// Reorders each run of 16 keys so that the four of one class are neighbours, as an 8-bit MMA wants them.
HB_HD constexpr int key_slot(int key) { return key / 16 * 16 + key_class(key) * 4 + key % 16 / 8 * 2 + key % 2; }

}  // namespace halfbyte
