// Hyper-connections: each token has several residual streams, which a block reads and writes through weights that
// depend on the token. `ops/hyper_connections.h` has the formulas.
#pragma once

#include <cmath>

#include "core/context.h"
#include "formats/quant_matrix.h"

namespace halfbyte {

constexpr int kMostStreams = 8;

struct StreamRule {
  int streams;
  int rounds;      ///< of Sinkhorn's normalisation
  float norm_eps;  ///< of the RMS over all of a token's streams
  float eps;

  /// A token's mixing is post[streams], then M[streams, streams].
  HB_HD int mixing_size() const { return streams + streams * streams; }
};

/// All f32. With `streams` outputs and one scale it only collapses, as before the head.
struct HyperConnection {
  StreamRule rule;
  QuantMatrix projection;  ///< dense [streams + mixing_size, streams * width]
  Tensor base;             ///< [streams + mixing_size]
  Tensor scale;            ///< [3]

  bool mixes() const { return projection.rows > rule.streams; }
};

namespace kernels {

HB_HD float logistic(float value) { return 1 / (1 + expf(-value)); }

/// Right to the last bit or two. Exact divisions would be most of a GPU's time for a token's Sinkhorn rounds.
HB_HD float quick_reciprocal(float value) {
#ifdef __CUDA_ARCH__
  return __fdividef(1, value);
#else
  return 1 / value;
#endif
}

/// Divides each of `count` lines of `m` by its sum plus `eps`. A line's values lie `along` apart, and lines `across`.
HB_HD void normalize_lines(float* m, int count, int along, int across, float eps) {
  for (int line = 0; line < count; ++line) {
    float sum = 0;
    for (int i = 0; i < count; ++i) sum += m[line * across + i * along];
    const float inverse = quick_reciprocal(sum + eps);
    for (int i = 0; i < count; ++i) m[line * across + i * along] *= inverse;
  }
}

/// A token's mixing from its projections `z`. `kMost` bounds `count`, the number of streams; where the two are the
/// same constant, the matrix stays in registers.
template <int kMost>
HB_HD void compute_mixing(const StreamRule& rule, int count, const float* z, const float* base, const float* scale,
                          float* mixing) {
  for (int j = 0; j < count; ++j) mixing[j] = 2 * logistic(z[count + j] * scale[1] + base[count + j]);
  float m[kMost * kMost] = {};  // NOLINT(*-avoid-c-arrays): also device code
  for (int i = 0; i < count; ++i) {
    float largest = -INFINITY;
    for (int j = i * count; j < (i + 1) * count; ++j) {
      m[j] = z[2 * count + j] * scale[2] + base[2 * count + j];
      largest = fmaxf(largest, m[j]);
    }
    for (int j = i * count; j < (i + 1) * count; ++j) m[j] = expf(m[j] - largest);
  }
  normalize_lines(m, count, 1, count, 0);
  for (int i = 0; i < count * count; ++i) m[i] += rule.eps;
  normalize_lines(m, count, count, 1, rule.eps);
  for (int round = 1; round < rule.rounds; ++round) {
    normalize_lines(m, count, 1, count, rule.eps);
    normalize_lines(m, count, count, 1, rule.eps);
  }
  for (int i = 0; i < count * count; ++i) mixing[count + i] = m[i];
}

}  // namespace kernels
}  // namespace halfbyte
