// Attention with a running softmax, one chunk of keys at a time. Bound by the multiply-add units, or for a few queries
// by reading the cache.
//
// Keys are transposed and values widened into panels, so both GEMMs are `multiply_panel`. A hidden key has a weight
// of exactly 0 and chunks begin at fixed positions, so a query's bits do not depend on the queries beside it.
#include "kernels/cpu/simd/simd.h"

namespace halfbyte::kernels::cpu::HB_ISA {
namespace {

constexpr int64_t kMostInPlaceQueries = 8;

class Attention {
 public:
  Attention(const AttentionArgs& args, float* scratch)
      : args_(args),
        count_(args.rows * args.heads),
        channels_(round_up(args.head_dim, kTileRows)),
        head_bytes_(args.head_dim * (args.q.dtype == DType::bf16 ? 2 : 4)),
        queries_(scratch),
        sums_(queries_ + count_ * channels_),
        scores_(sums_ + count_ * channels_),
        states_(reinterpret_cast<State*>(scores_ + count_ * kKeyChunk)),
        panels_(reinterpret_cast<float*>(states_ + count_)),
        staged_(panels_ + kKeyChunk * channels_) {}

  void run() {
    load_queries();
    if (args_.runs == nullptr)
      add_keys({{visible_keys(0).begin / kKeyChunk * kKeyChunk, visible_keys(args_.rows - 1).end}, nullptr});
    for (int64_t index = 0; index < args_.run_count; ++index) add_keys(args_.runs[index]);
    store_results();
  }

 private:
  struct State {
    Floats total;  ///< of the weights so far, by lane
    float largest_score;
  };
  static_assert(sizeof(State) <= sizeof(float) * 2 * kTileRows, "attention_scratch_floats counts this much");

  void add_keys(const KeyRun& run) const {
    for (int64_t begin = run.keys.begin; begin < run.keys.end; begin += kKeyChunk) {
      const Range keys{begin, least(run.keys.end, begin + kKeyChunk)};
      compute_scores(keys);
      for (int64_t query = 0; query < count_; ++query) {
        for (int64_t j = 0; run.biases != nullptr && j < keys.size(); ++j)
          scores_[query * kKeyChunk + j] += run.biases[begin - run.keys.begin + j];
        weigh_scores(query, keys);
      }
      add_values(keys);
    }
  }

  Range visible_keys(int64_t row) const {
    if (args_.positions == nullptr) return {0, args_.key_count};
    const int64_t end = int64_t{args_.positions[row]} + 1;
    return {args_.window == 0 ? 0 : greatest(0, end - args_.window), end};
  }

  std::byte* head_of(const Rows& rows, int64_t query) const {
    return rows.row(query / args_.heads) + query % args_.heads * head_bytes_;
  }

  void load_queries() {
    const auto scale = static_cast<float>(1 / __builtin_sqrt(static_cast<double>(args_.head_dim)));
    memset(sums_, 0, count_ * channels_ * sizeof(float));
    for (int64_t query = 0; query < count_; ++query) {
      float* values = queries_ + query * channels_;
      widen(head_of(args_.q, query), args_.q.dtype, args_.head_dim, values);
      for (int64_t d = 0; d < args_.head_dim; ++d) values[d] *= scale;
      states_[query] = {Floats{}, -__FLT_MAX__};
      if (args_.sinks == nullptr) continue;
      states_[query].total[0] = 1;
      states_[query].largest_score = __builtin_fmaxf(args_.sinks[query % args_.heads], -__FLT_MAX__);
    }
  }

  // Calls `use(channel, values)` for each vector of a key or a value and its padding. Without a head they are zeros.
  template <class Use>
  HB_HD void read_head(const std::byte* head, Use use) const {
    const DType dtype = args_.keys.dtype;
    const int64_t count = head != nullptr ? args_.head_dim : 0;
    for_each_vector(count,
                    [&](int64_t d, int64_t lanes) HB_INLINE_LAMBDA { use(d, load_part(head, dtype, d, lanes)); });
    for (int64_t d = round_up(count, kLanes); d < channels_; d += kLanes) use(d, Floats{});
  }

  // Writes `kLanes` rows of `bytes`, a multiple of 16, as columns of a panel. A pair of bf16 moves as one element.
  // Meanwhile it asks memory for the next keys and for these keys' values, which as two streams arrive faster.
  void transpose(const Rows& source, int64_t bytes, int64_t first_key, float* panel) const {
    const Rows rows = source;
    const int64_t head_bytes = head_bytes_;
    for (int64_t offset = 0, fetched = 0; offset < bytes; offset += sizeof(Quad)) {
      for (; fetched * bytes <= offset * kLanes; ++fetched) {
        prefetch(args_.keys.data, (first_key + kLanes + fetched) * args_.keys.stride_bytes, head_bytes);
        prefetch(args_.values.data, (first_key + fetched) * args_.values.stride_bytes, head_bytes);
      }
      Floats quads[4];
      HB_UNROLL for (int64_t i = 0; i < 4; ++i) quads[i] = load_quads(rows.row(i) + offset, 4 * rows.stride_bytes);
      transpose_quads(quads);
      const auto append = [&](Floats values) {
        store(values, panel);
        panel += kTileRows;
      };
      HB_UNROLL for (const Floats elements : quads) {
        if (rows.dtype == DType::bf16) {
          append(as_floats(shift_left(as_ints(elements), 16)));
          append(as_floats(as_ints(elements) & ~0xFFFF));
        } else {
          append(elements);
        }
      }
    }
  }

  // Keys that no row may see are never read. A ragged group of keys is first copied among zeros.
  void transpose_keys(int64_t first, Range present, float* panel) const {
    const Rows& keys = args_.keys;
    if (first >= present.begin && first + kLanes <= present.end && head_bytes_ % sizeof(Quad) == 0) {
      transpose({keys.row(first), keys.stride_bytes, keys.dtype}, head_bytes_, first, panel);
      return;
    }
    const Rows staged{reinterpret_cast<std::byte*>(staged_), channels_ * int64_t{sizeof(float)}, DType::f32};
    for (int64_t key = first; key < first + kLanes; ++key) {
      read_head(key >= present.begin && key < present.end ? keys.row(key) : nullptr,
                [row = staged.row<float>(key - first)](int64_t d, Floats values) { store(values, row + d); });
    }
    transpose(staged, staged.stride_bytes, first, panel);
  }

  void compute_scores(Range keys) const {
    const Range present{visible_keys(0).begin, keys.end};
    for (int64_t j = 0; j < keys.size(); j += kTileRows) {
      for (int64_t n = 0; n < kTileRows; n += kLanes) transpose_keys(keys.begin + j + n, present, panels_ + n);
      multiply_panel({queries_, channels_, panels_, kTileRows, args_.head_dim, scores_ + j, kKeyChunk, false}, count_);
    }
  }

  // Turns one query's scores into weights, relative to its largest score so far.
  void weigh_scores(int64_t query, Range keys) const {
    float* scores = scores_ + query * kKeyChunk;
    const Range visible = visible_keys(query / args_.heads);
    const int64_t count = round_up(keys.size(), kLanes);
    for (int64_t j = 0; j < least(count, visible.begin - keys.begin); ++j) scores[j] = -__builtin_inff();
    for (int64_t j = greatest(0, least(visible.end, keys.end) - keys.begin); j < count; ++j)
      scores[j] = -__builtin_inff();

    State& state = states_[query];
    Floats best = splat(state.largest_score);
    for (int64_t j = 0; j < count; j += kLanes) best = larger(load(scores + j), best);
    const float largest = largest_lane<Quad>(best);
    Floats total = state.total;
    if (largest != state.largest_score) {
      const Floats factor = exp(splat(state.largest_score - largest));
      float* sums = sums_ + query * channels_;
      for (int64_t d = 0; d < channels_; d += kLanes) store(load(sums + d) * factor, sums + d);
      total *= factor;
    }
    for (int64_t j = 0; j < count; j += kLanes) {
      const Floats weights = exp(load(scores + j) - largest);
      store(weights, scores + j);
      total += weights;
    }
    state = {total, largest};
  }

  // The values form one panel for each `kTileRows` channels. A few queries read f32 values where they lie.
  void add_values(Range chunk) const {
    const Range keys{greatest(chunk.begin, visible_keys(0).begin), chunk.end};
    const Rows& values = args_.values;
    const bool in_place = count_ <= kMostInPlaceQueries && values.dtype == DType::f32 && channels_ == args_.head_dim;
    for (int64_t j = 0; j < keys.size() && !in_place; ++j) {
      read_head(values.row(keys.begin + j), [row = panels_ + j * kTileRows](uint64_t d, Floats part) {
        store(part, row + (d - d % kTileRows) * kKeyChunk + d % kTileRows);
      });
    }
    const float* weights = scores_ + (keys.begin - chunk.begin);
    const int64_t stride = in_place ? values.stride_bytes / int64_t{sizeof(float)} : kTileRows;
    for (int64_t d = 0; d < channels_; d += kTileRows) {
      const float* panel = in_place ? values.row<float>(keys.begin) + d : panels_ + d * kKeyChunk;
      multiply_panel({weights, kKeyChunk, panel, stride, keys.size(), sums_ + d, channels_, true}, count_);
    }
  }

  void store_results() const {
    for (int64_t query = 0; query < count_; ++query) {
      float* sums = sums_ + query * channels_;
      const float total = sum_lanes(states_[query].total);
      for (int64_t d = 0; d < channels_; d += kLanes) store(load(sums + d) / total, sums + d);
      narrow(sums, args_.head_dim, args_.out.dtype, head_of(args_.out, query));
    }
  }

  AttentionArgs args_;
  int64_t count_;     ///< queries: rows times heads
  int64_t channels_;  ///< `head_dim` with its padding
  int64_t head_bytes_;
  float* queries_;
  float* sums_;
  float* scores_;
  State* states_;
  float* panels_;
  float* staged_;
};

}  // namespace

void attend(const AttentionArgs& args, float* scratch) { Attention(args, scratch).run(); }

}  // namespace halfbyte::kernels::cpu::HB_ISA
