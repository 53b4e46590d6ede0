#include "kernels/sampling.h"

#include <algorithm>
#include <functional>

namespace halfbyte::kernels {
namespace {

/// Between a float's bits and an integer that sorts as the float does. It is its own inverse.
int32_t sortable(int32_t bits) { return bits ^ ((bits >> 31) & INT32_MAX); }

// A heap with the smallest in front: nearly every token costs one comparison.
float kth_largest(std::span<const float> logits, int64_t k) {
  std::vector<float> heap(logits.begin(), logits.begin() + k);
  std::ranges::make_heap(heap, std::greater<>());
  for (const float logit : logits.subspan(k)) {
    if (logit <= heap.front()) continue;
    std::ranges::pop_heap(heap, std::greater<>());
    heap.back() = logit;
    std::ranges::push_heap(heap, std::greater<>());
  }
  return heap.front();
}

uint64_t total_weight(std::span<const Candidate> candidates) {
  uint64_t total = 0;
  for (const Candidate& candidate : candidates) total += candidate.weight;
  return total;
}

/// The logit at which the weights, from the largest down, reach `wanted`. Each round halves the tokens in question.
float nucleus_floor(std::span<Candidate> open, uint64_t wanted) {
  while (open.size() > 1) {
    const size_t half = open.size() / 2;
    std::ranges::nth_element(open, open.begin() + half, std::greater<>(), &Candidate::logit);
    const uint64_t upper = total_weight(open.first(half));
    open = upper >= wanted ? open.first(half) : open.subspan(half);
    if (upper < wanted) wanted -= upper;
  }
  return open[0].logit;
}

}  // namespace

// On integers, because the compiler will not vectorise a maximum of floats.
float largest_if_finite(std::span<const float> logits) {
  int32_t largest = INT32_MIN;
  int32_t largest_size = 0;
  for (const float logit : logits) {
    const auto bits = static_cast<int32_t>(to_bits(logit));
    largest = std::max(largest, sortable(bits));
    largest_size = std::max(largest_size, bits & INT32_MAX);
  }
  return std::isfinite(from_bits(largest_size)) ? from_bits(sortable(largest)) : NAN;
}

void apply_edits(const SamplingRow& row, std::span<const int32_t> drafts, std::span<float> logits) {
  std::vector<LogitEdit> edits(row.edits, row.edits + row.edit_count);
  for (const int32_t id : drafts) {
    const auto known = std::ranges::find(edits, id, &LogitEdit::id);
    ++(known != edits.end() ? *known : edits.emplace_back(LogitEdit{id})).answer_count;
  }
  for (const LogitEdit& edit : edits) logits[edit.id] = edited_logit(logits[edit.id], edit, row);
}

std::vector<Candidate> keep_likeliest(const SamplingRow& row, std::span<const float> logits, float largest) {
  float floor = row.top_k > 0 && row.top_k < std::ssize(logits) ? kth_largest(logits, row.top_k) : -INFINITY;
  std::vector<Candidate> kept;
  for (int32_t id = 0; id < std::ssize(logits); ++id) {
    const uint64_t weight = logits[id] >= floor ? weight_of(logits[id], largest, row.sharpness) : 0;
    if (weight > 0) kept.push_back({logits[id], id, weight});
  }
  if (row.top_p < 1) floor = nucleus_floor(kept, nucleus_weight(row, total_weight(kept)));
  std::erase_if(kept, [&](const Candidate& each) { return each.logit < floor || each.weight < least_weight(row); });
  return kept;
}

int32_t draw(const SamplingRow& row, std::span<const Candidate> candidates, float largest) {
  int32_t chosen = 0;
  float best = -INFINITY;
  float bar = 0;
  for (const Candidate& candidate : candidates) {
    // A score is below log(weight / kFullWeight / uniform), which spares nearly every token its logarithms.
    const float uniform = uniform_for(row.key, candidate.id);
    if (static_cast<float>(candidate.weight + 1) < bar * uniform) continue;
    const float score = score_of(candidate.logit, largest, row.sharpness, uniform);
    if (score < best || (score == best && candidate.id > chosen)) continue;
    chosen = candidate.id;
    best = score;
    bar = std::exp(best) * kFullWeight / 2;
  }
  return chosen;
}

}  // namespace halfbyte::kernels
