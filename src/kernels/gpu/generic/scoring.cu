// Scores rows of logits where they lie, a block to a row. Bound by memory: it reads each row twice.
#include "kernels/gpu/generic/generic.h"
#include "kernels/gpu/generic/ranks.cuh"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/rows.cuh"
#include "kernels/sampling.h"

namespace halfbyte::kernels {
namespace {

using namespace ranks;

struct ScoringArgs {
  Rows logits;
  Rows reference;
  const int32_t* targets;
  RowScore* scores;
  int vocabulary;

  __device__ int parts() const { return static_cast<int>(ceil_div(vocabulary, kPartTokens)); }
};

__device__ __forceinline__ Rank best_of_row(const ScoringArgs& args, const float* logits) {
  Rank best = 0;
  for (int part = 0; part < args.parts(); ++part) {
    const Share share(logits, part, args.vocabulary);
    best = Larger{}(best, share.is_finite(args.vocabulary) ? share.best_below(kNotFinite) : kNotFinite);
  }
  return over_block<Larger>(best);
}

__global__ void __launch_bounds__(kThreads) score_row(const __grid_constant__ ScoringArgs args) {
  await_earlier_kernels();
  const float* own = args.logits.at<float>(blockIdx.x, 0);
  const float* theirs = args.reference ? args.reference.at<float>(blockIdx.x, 0) : own;
  const Rank own_best = best_of_row(args, own), their_best = args.reference ? best_of_row(args, theirs) : own_best;
  double own_total = 0, their_total = 0, weighted_gaps = 0;
  for (int part = 0; part < args.parts(); ++part) {
    const Share own_share(own, part, args.vocabulary), their_share(theirs, part, args.vocabulary);
    float own_sum = 0, their_sum = 0, gaps = 0;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const float weight = expf(their_share.logits[i] - value_of(their_best));
      own_sum += expf(own_share.logits[i] - value_of(own_best));
      their_sum += weight;
      if (own_share.id(i) < args.vocabulary) gaps = fmaf(weight, their_share.logits[i] - own_share.logits[i], gaps);
    }
    own_total += own_sum, their_total += their_sum, weighted_gaps += gaps;
  }
  const Softmax ours{value_of(own_best), id_of(own_best), over_block<Plus>(own_total)};
  const Softmax reference{value_of(their_best), id_of(their_best), over_block<Plus>(their_total)};
  weighted_gaps = over_block<Plus>(weighted_gaps);
  if (threadIdx.x != 0) return;
  const int target = args.targets[blockIdx.x];
  RowScore score = compare_rows(ours, own[target], reference, theirs[target], weighted_gaps);
  if (!args.reference) score = {score.surprise, 0, 0, 0};
  if (own_best == kNotFinite || their_best == kNotFinite) score.surprise = NAN;
  args.scores[blockIdx.x] = score;
}

}  // namespace

void Generic::score_rows(Context& ctx, const ScoredRows& scoring, const Tensor& scores) const {
  launch(ctx, score_row, {.blocks_x = scores.rows(), .threads = kThreads},
         ScoringArgs{scoring.logits, scoring.reference, scoring.targets.data<int32_t>(), scores.data<RowScore>(),
                     static_cast<int>(scoring.logits.cols())});
}

}  // namespace halfbyte::kernels
