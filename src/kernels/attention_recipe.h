// How the 8-bit attention modes round their operands, for the reference and the GPU kernels.
//
// Both modes round Q and K to int8 with a scale for each row; in block-sparse attention a block of keys shares one.
// Three steps come first, which leave softmax unchanged and keep a few large channels from taking the whole range:
//   1. K loses its mean.
//   2. Each channel of Q is multiplied by `channel_balance`, and of K divided, so that both are equally large.
//   3. Each 16 channels of both pass through a Hadamard rotation.
// Any mean and balance would be valid, so they come from `kMeanSamples` evenly spaced rows. The mean is rounded to bf16
// and the balance to a power of two, which lets a bf16 MMA take all three steps.
//
// In `int8`, P and V are bf16. In `int8-fp8` they are E4M3:
//   V  less its mean, with a scale for each channel. The output gets back what the rounded values lack of that mean.
//   P  needs no exponential. An E4M3 byte is close to 8 log2 of its value plus a constant, so the byte is the logit,
//      in eighths of a doubling, plus an integer offset, rounded. That errs by 3.1% where the nearest value errs by
//      2.7%. The weights are divided by their own sum, which removes the bias.
// Tiles of keys go from the last to the first, in windows. A row's offset is set by a window's first tile and lowered
// when a byte would pass `kHighestByte`, so one dominant key costs small weights their range in its own window alone.
// Block-sparse attention keeps its offsets to whole doublings, so its weights do not depend on the order of the blocks,
// and it only adds V's mean back.
#pragma once

#include "formats/hadamard.h"
#include "kernels/recipes.h"

namespace halfbyte {

constexpr int kKeyTile = 128;
/// Sums also leave the tensor core's short E4M3 accumulator after each window, which keeps its loss under 1%.
constexpr int kTilesPerWindow = 12;
constexpr int kBytesPerDoubling = 8;
constexpr int kHighestByte = 125;  ///< a tie may still round to 126, which is 448; 127 is NaN
constexpr int kPeakByte = 110;     ///< where a new offset puts the tile's largest logit, or 0 if that is larger
constexpr int kMeanSamples = 256;

constexpr int kScoreRotation = 16;
constexpr int kSparseBlockDoublings = 6;  ///< log2 of the keys in a whole block

/// What block-sparse `int8-fp8` adds to each integer score: one MMA step of bytes of 255, just above any score's
/// magnitude.
constexpr int32_t kScoreBias = 32 * 255 * 255;

/// The logit of `kScoreBias` in bytes, from its exact value a * b. It must be whole and above zero, so the factor that
/// turns scores into logits is rounded with it, by less than 1e-6.
HB_HD float whole_bias_bytes(float a, float b) { return fmaf(a, b, 0x1p23F + 1) - 0x1p23F; }

HB_HD int64_t sampled_row(int64_t sample, int64_t rows) { return sample * rows / kMeanSamples; }

/// The arguments are a channel's mean squares in Q and in centred K, each over that of the whole head. The floor limits
/// what a channel that the samples found empty can gain.
HB_HD float channel_balance(float q_share, float k_share) {
  constexpr float kFloor = 0x1p-12F;
  const float balance = exp2f(rintf(log2f((k_share + kFloor) / (q_share + kFloor)) / 4));
  return balance > 0 ? balance : 1;  // not if the samples are all zero, or not finite
}

/// The Hadamard rotation without its factor, so dot products grow by `kScoreRotation`.
HB_HD void rotate_scores(float* x) {
  for (int i = 0; i < 4; ++i) hadamard4(x[4 * i], x[4 * i + 1], x[4 * i + 2], x[4 * i + 3]);
  for (int i = 0; i < 4; ++i) hadamard4(x[i], x[i + 4], x[i + 8], x[i + 12]);
}

}  // namespace halfbyte
