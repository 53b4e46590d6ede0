// Chooses tokens without sorting. Bound by latency: a row's megabyte is in L2, and every pass spreads it over many
// blocks. A greedy choice takes only the first kernel and the last.
//
//   survey_parts    edits the logits, and finds each part's largest and least
//   fill_bins       a histogram of the logits: counts for top-k, or else weights for top-p
//   sift_parts      draws among the tokens whose bins are surely kept, and lists those of the bins in question
//   finish_choices  finds the exact cut in that list, draws there too, and writes the result
//
// All sums that meet in an atomic are integers, and nothing depends on the list's order.
#include "kernels/gpu/generic/generic.h"
#include "kernels/gpu/generic/ranks.cuh"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/rows.cuh"
#include "kernels/sampling.h"

namespace halfbyte::kernels {
namespace {

using namespace ranks;

constexpr int kBinsPerThread = 4;
constexpr int kBins = kThreads * kBinsPerThread;
constexpr float kWidestSpread = 28;  // exp(-28) is below one unit of weight

struct Part {
  Rank own_best;  ///< before the edits
  Rank best;
  Rank drawn;
  float least;
  float sum;  ///< of exp(logit - the part's largest), before the edits
};

struct Tally {
  Wide bins[kBins];
  Wide wanted;  ///< the count or the weight that the listed tokens must add
  unsigned listed;
};

struct ChoiceArgs {
  Rows own_logits;
  Rows edited_logits;
  const SamplingRow* settings;
  const int32_t* drafts;
  ChosenToken* results;
  int32_t* ids;
  int vocabulary;
  int part_count;
  Part* all_parts;
  Tally* tallies;  ///< null if no row draws, as is `lists`
  int32_t* lists;

  __device__ Part* parts() const { return all_parts + int64_t{blockIdx.x} * part_count; }
  __device__ int32_t* list() const { return lists + int64_t{blockIdx.x} * vocabulary; }
  __device__ const float* own() const { return own_logits.at<float>(blockIdx.x, 0); }
  __device__ const float* logits(const SamplingRow& row) const {
    return row.edit_count + row.drafts > 0 ? edited_logits.at<float>(blockIdx.x, 0) : own();
  }
  __device__ bool draws(const SamplingRow& row) const { return tallies != nullptr && row.sharpness > 0; }
};

__device__ __forceinline__ void edit_share(const ChoiceArgs& args, const SamplingRow& row, Share& share) {
  __shared__ int edit_of[kPartTokens];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) edit_of[i * kThreads + threadIdx.x] = -1;
  __syncthreads();
  for (int index = threadIdx.x; index < row.edit_count; index += kThreads) {
    const int id = row.edits[index].id;
    if (id / kPartTokens == static_cast<int>(blockIdx.y)) edit_of[id % kPartTokens] = index;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const int index = edit_of[i * kThreads + threadIdx.x];
    LogitEdit edit = index < 0 ? LogitEdit{} : row.edits[index];
    for (int draft = 0; draft < row.drafts; ++draft) edit.answer_count += args.drafts[draft] == share.id(i) ? 1 : 0;
    share.logits[i] = edited_logit(share.logits[i], edit, row);
    if (share.id(i) < args.vocabulary) *args.edited_logits.at<float>(blockIdx.x, share.id(i)) = share.logits[i];
  }
}

__global__ void __launch_bounds__(kThreads) survey_parts(const __grid_constant__ ChoiceArgs args) {
  await_earlier_kernels();
  Share share(args.own(), blockIdx.y, args.vocabulary);
  const SamplingRow row = args.settings[blockIdx.x];
  Part part{};
  part.best = part.own_best =
      over_block<Larger>(share.is_finite(args.vocabulary) ? share.best_below(kNotFinite) : kNotFinite);
  if (row.top_count >= 0) {
#pragma unroll
    for (const float logit : share.logits) part.sum += expf(logit - value_of(part.own_best));
    part.sum = over_block<Plus>(part.sum);
  }
  if (row.edit_count + row.drafts > 0) {
    edit_share(args, row, share);
    if (part.best != kNotFinite) part.best = over_block<Larger>(share.best_below(kNotFinite));
  }
  if (args.draws(row)) {
    float least = INFINITY;
#pragma unroll
    for (const float logit : share.logits) least = logit > -INFINITY ? fminf(least, logit) : least;
    part.least = -over_block<Larger>(-least);
    Tally& tally = args.tallies[blockIdx.x];
    for (int bin = threadIdx.x; bin < kBins && blockIdx.y == 0; bin += kThreads) tally.bins[bin] = 0;
    if (blockIdx.y == 0 && threadIdx.x == 0) tally.listed = 0;
  }
  if (threadIdx.x == 0) args.parts()[blockIdx.y] = part;
}

__device__ __forceinline__ Rank best_of_parts(const ChoiceArgs& args, Rank Part::*member) {
  Rank best = 0;
  for (int part = threadIdx.x; part < args.part_count; part += kThreads)
    best = Larger{}(best, args.parts()[part].*member);
  return over_block<Larger>(best);
}

/// Equal bins from a row's largest logit down to its least, or to where weights end.
struct Bins {
  float largest;  ///< not finite after a fault
  float per_logit;

  __device__ __forceinline__ Bins(const ChoiceArgs& args, const SamplingRow& row) {
    float least = INFINITY;
    for (int part = threadIdx.x; part < args.part_count; part += kThreads)
      least = fminf(least, args.parts()[part].least);
    largest = value_of(best_of_parts(args, &Part::best));
    per_logit = kBins / fmaxf(fminf(largest + over_block<Larger>(-least), kWidestSpread / row.sharpness), 1e-30F);
  }

  __device__ __forceinline__ int of(float logit) const {
    return static_cast<int>(fminf((largest - logit) * per_logit, kBins - 1));
  }
};

__device__ __forceinline__ bool has_cut(const SamplingRow& row) { return row.top_k > 0 || row.top_p < 1; }

__global__ void __launch_bounds__(kThreads) fill_bins(const __grid_constant__ ChoiceArgs args) {
  // Shared memory adds 32 bits much faster than 64.
  constexpr int kLowBits = 20;
  static_assert(kPartTokens <= 1 << (32 - kLowBits) && kFullWeight < 0x1p40F, "neither half of a sum may overflow");
  __shared__ unsigned low[kBins], high[kBins];
  for (int bin = threadIdx.x; bin < kBins; bin += kThreads) low[bin] = high[bin] = 0;
  await_earlier_kernels();
  const SamplingRow row = args.settings[blockIdx.x];
  if (!args.draws(row) || !has_cut(row)) return;
  const Share share(args.logits(row), blockIdx.y, args.vocabulary);
  const Bins bins(args, row);
  if (!isfinite(bins.largest)) return;
#pragma unroll
  for (const float logit : share.logits) {
    const Wide weight = weight_of(logit, bins.largest, row.sharpness);
    if (weight == 0) continue;
    const Wide amount = row.top_k > 0 ? 1 : weight;
    atomicAdd(&low[bins.of(logit)], static_cast<unsigned>(amount % (1 << kLowBits)));
    if (amount >> kLowBits != 0) atomicAdd(&high[bins.of(logit)], static_cast<unsigned>(amount >> kLowBits));
  }
  __syncthreads();
  for (int bin = threadIdx.x; bin < kBins; bin += kThreads) {
    const Wide sum = (Wide{high[bin]} << kLowBits) + low[bin];
    if (sum != 0) atomicAdd(&args.tallies[blockIdx.x].bins[bin], sum);
  }
}

/// The bin in which the histogram reaches what the row's first cut wants. Also sets `Tally::wanted`.
__device__ __forceinline__ int find_last_bin(const SamplingRow& row, Tally& tally) {
  __shared__ Wide warp_sums[kWarps];
  __shared__ int found;
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  Wide amounts[kBinsPerThread], own = 0;
#pragma unroll
  for (int i = 0; i < kBinsPerThread; ++i) own += amounts[i] = tally.bins[threadIdx.x * kBinsPerThread + i];
  Wide through = own;
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    const Wide earlier = shuffle_from(through, lane >= step ? lane - step : lane);
    if (lane >= step) through += earlier;
  }
  if (lane == kWarpSize - 1) warp_sums[warp] = through;
  __syncthreads();
  Wide before = through - own, total = 0;
#pragma unroll
  for (int other = 0; other < kWarps; ++other) {
    total += warp_sums[other];
    if (other < warp) before += warp_sums[other];
  }
  const auto k = static_cast<Wide>(row.top_k);
  const Wide wanted = k == 0 ? Wide{nucleus_weight(row, total)} : k < total ? k : total;
#pragma unroll
  for (int i = 0; i < kBinsPerThread; ++i) {
    if (before < wanted && wanted <= before + amounts[i]) {
      found = threadIdx.x * kBinsPerThread + i;
      if (blockIdx.y == 0) tally.wanted = k == 0 ? wanted - before : wanted;
    }
    before += amounts[i];
  }
  __syncthreads();
  return found;
}

__device__ __forceinline__ Rank score_rank(const SamplingRow& row, float logit, float largest, int id) {
  if (weight_of(logit, largest, row.sharpness) < least_weight(row)) return 0;
  return rank_of(score_of(logit, largest, row.sharpness, uniform_for(row.key, id)), id);
}

__global__ void __launch_bounds__(kThreads) sift_parts(const __grid_constant__ ChoiceArgs args) {
  await_earlier_kernels();
  const SamplingRow row = args.settings[blockIdx.x];
  if (!args.draws(row)) return;
  const Share share(args.logits(row), blockIdx.y, args.vocabulary);
  const Bins bins(args, row);
  if (!isfinite(bins.largest)) return;
  Tally& tally = args.tallies[blockIdx.x];
  const int last_open = has_cut(row) ? find_last_bin(row, tally) : kBins;
  const int first_open = row.top_k > 0 ? 0 : last_open;  // top-p may cut anywhere within the top k
  Rank drawn = 0;
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const float logit = share.logits[i];
    if (bins.of(logit) < first_open) {
      drawn = Larger{}(drawn, score_rank(row, logit, bins.largest, share.id(i)));
    } else if (bins.of(logit) <= last_open && weight_of(logit, bins.largest, row.sharpness) > 0) {
      args.list()[atomicAdd(&tally.listed, 1U)] = share.id(i);
    }
  }
  drawn = over_block<Larger>(drawn);
  if (threadIdx.x == 0) args.parts()[blockIdx.y].drawn = drawn;
}

/// The tokens that `sift_parts` listed. A thread keeps its first few in registers, and usually there are no more.
class Shortlist {
 public:
  __device__ __forceinline__ Shortlist(const ChoiceArgs& args, const SamplingRow& row, float largest)
      : ids_(args.list()),
        logits_(args.logits(row)),
        count_(static_cast<int>(args.tallies[blockIdx.x].listed)),
        largest_(largest),
        sharpness_(row.sharpness) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held_[i] = load(i * kThreads + threadIdx.x);
  }

  template <class Visit>
  __device__ __forceinline__ void for_each(const Visit& visit) const {
#pragma unroll
    for (const Candidate& candidate : held_) {
      if (candidate.weight > 0) visit(candidate);
    }
    for (int index = kHeld * kThreads + threadIdx.x; index < count_; index += kThreads) visit(load(index));
  }

  /// The weight, or the count, of the tokens whose key is at least `floor`.
  __device__ __forceinline__ Wide amount_from(uint32_t floor, bool by_weight) const {
    Wide sum = 0;
    for_each([&](const Candidate& each) { sum += key_of(each.logit) < floor ? 0 : by_weight ? each.weight : 1; });
    return over_block<Plus>(sum);
  }

  /// The largest key from which that amount is at least `wanted`. Each round moves one end to a listed key.
  __device__ __forceinline__ uint32_t floor_for(Wide wanted, bool by_weight) const {
    uint32_t low = nearest_key(0, true), high = nearest_key(~0U, false);
    while (low < high) {
      const uint32_t middle = high - (high - low) / 2;
      if (amount_from(middle, by_weight) >= wanted) {
        low = nearest_key(middle, true);
      } else {
        high = nearest_key(middle - 1, false);
      }
    }
    return low;
  }

 private:
  static constexpr int kHeld = 4;

  __device__ __forceinline__ Candidate load(int index) const {
    if (index >= count_) return {};
    const float logit = logits_[ids_[index]];
    return {logit, ids_[index], weight_of(logit, largest_, sharpness_)};
  }

  /// The listed key nearest to `from`, which it may equal, on one side of it.
  __device__ __forceinline__ uint32_t nearest_key(uint32_t from, bool is_above) const {
    const uint32_t flip = is_above ? ~0U : 0;
    uint32_t nearest = 0;
    for_each([&](const Candidate& each) {
      const uint32_t key = key_of(each.logit) ^ flip;
      if (key <= (from ^ flip) && key > nearest) nearest = key;
    });
    return over_block<Larger>(nearest) ^ flip;
  }

  const int32_t* ids_;
  const float* logits_;
  int count_;
  float largest_;
  float sharpness_;
  Candidate held_[kHeld];
};

__device__ __forceinline__ int draw_token(const ChoiceArgs& args, const SamplingRow& row, float largest) {
  Rank drawn = 0;
  if (has_cut(row)) {
    const Shortlist list(args, row, largest);
    uint32_t floor = list.floor_for(args.tallies[blockIdx.x].wanted, row.top_k == 0);
    if (row.top_k > 0 && row.top_p < 1)
      floor = list.floor_for(nucleus_weight(row, list.amount_from(floor, true)), true);
    list.for_each([&](const Candidate& each) {
      if (key_of(each.logit) >= floor) drawn = Larger{}(drawn, score_rank(row, each.logit, largest, each.id));
    });
    drawn = over_block<Larger>(drawn);
  }
  return id_of(Larger{}(drawn, best_of_parts(args, &Part::drawn)));
}

// The next likeliest token is always some part's best, once the one before it has been taken from its own part.
__device__ __forceinline__ void describe_distribution(const ChoiceArgs& args, int top_count, Rank top,
                                                      ChosenToken& result) {
  float sum = 0;
  for (int part = threadIdx.x; part < args.part_count; part += kThreads)
    sum += args.parts()[part].sum * expf(value_of(args.parts()[part].own_best) - value_of(top));
  sum = over_block<Plus>(sum);
  if (threadIdx.x == 0) result.largest = value_of(top), result.log_sum = logf(sum);
  for (int place = 0; place < top_count; ++place) {
    if (place > 0) {
      const int part = id_of(top) / kPartTokens;
      const Rank next = over_block<Larger>(Share(args.own(), part, args.vocabulary).best_below(top));
      if (static_cast<int>(threadIdx.x) == part % kThreads) args.parts()[part].own_best = next;
      top = best_of_parts(args, &Part::own_best);
    }
    if (threadIdx.x == 0) result.top_ids[place] = id_of(top), result.top_logits[place] = value_of(top);
  }
}

__global__ void __launch_bounds__(kThreads) finish_choices(const __grid_constant__ ChoiceArgs args) {
  await_earlier_kernels();
  const SamplingRow row = args.settings[blockIdx.x];
  const Rank best = best_of_parts(args, &Part::best);
  const bool has_token = isfinite(value_of(best));
  const int id = !has_token          ? 0
                 : row.given_id >= 0 ? row.given_id
                 : args.draws(row)   ? draw_token(args, row, value_of(best))
                                     : id_of(best);
  ChosenToken& result = args.results[blockIdx.x];
  if (has_token && row.top_count >= 0) {
    if (threadIdx.x == 0) result.logit = args.own()[id];
    describe_distribution(args, row.top_count, best_of_parts(args, &Part::own_best), result);
  }
  if (threadIdx.x != 0) return;
  args.ids[blockIdx.x] = result.id = id;
  result.fault = has_token            ? ChosenToken::Fault::none
                 : best == kNotFinite ? ChosenToken::Fault::not_finite
                                      : ChosenToken::Fault::all_banned;
}

}  // namespace

void Generic::choose_tokens(Context& ctx, const TokenChoice& choice) const {
  const int64_t rows = choice.logits.rows(), vocabulary = choice.logits.cols();
  const int64_t part_count = ceil_div(vocabulary, kPartTokens);
  const Tensor edited = ctx.empty({rows, vocabulary}, DType::f32);
  const Tensor parts = ctx.empty({rows, part_count, sizeof(Part)}, DType::u8);
  const Tensor tallies = choice.draws ? ctx.empty({rows, sizeof(Tally)}, DType::u8) : Tensor();
  const Tensor lists = choice.draws ? ctx.empty({rows, vocabulary}, DType::i32) : Tensor();
  const ChoiceArgs args{choice.logits,
                        edited,
                        choice.settings.data<SamplingRow>(),
                        choice.drafts.data<int32_t>(),
                        choice.results.data<ChosenToken>(),
                        choice.ids.data<int32_t>(),
                        static_cast<int>(vocabulary),
                        static_cast<int>(part_count),
                        parts.data<Part>(),
                        tallies.data<Tally>(),
                        lists.data<int32_t>()};
  const Grid over_parts{.blocks_x = rows, .blocks_y = part_count, .threads = kThreads};
  launch(ctx, survey_parts, over_parts, args);
  if (choice.draws) {
    launch(ctx, fill_bins, over_parts, args);
    launch(ctx, sift_parts, over_parts, args);
  }
  launch(ctx, finish_choices, {.blocks_x = rows, .threads = kThreads}, args);
}

}  // namespace halfbyte::kernels
