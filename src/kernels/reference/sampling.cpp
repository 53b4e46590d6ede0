#include "kernels/sampling.h"

#include <algorithm>
#include <numeric>

#include "kernels/reference/reference.h"

namespace halfbyte::kernels {
namespace {

using Logits = std::span<const float>;

Logits row_of(const Tensor& logits, int64_t row) {
  return {logits.row<float>(row), static_cast<size_t>(logits.cols())};
}

double softmax_total(Logits logits, float largest) {
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - largest);
  return total;
}

Softmax softmax_of(Logits logits) {
  Softmax softmax{largest_if_finite(logits), 0, 0};
  softmax.likeliest = static_cast<int32_t>(std::ranges::find(logits, softmax.largest) - logits.begin());
  softmax.total = softmax_total(logits, softmax.largest);
  return softmax;
}

RowScore score(Logits logits, Logits reference, int32_t target) {
  const Softmax own = softmax_of(logits);
  if (reference.empty()) return {static_cast<float>(own.log_normaliser() - logits[target]), 0, 0, 0};
  const Softmax theirs = softmax_of(reference);
  if (std::isnan(theirs.largest)) return {NAN, 0, 0, 0};
  double weighted_gaps = 0;
  for (size_t id = 0; id < logits.size(); ++id)
    weighted_gaps += std::exp(reference[id] - theirs.largest) * (double{reference[id]} - logits[id]);
  return compare_rows(own, logits[target], theirs, reference[target], weighted_gaps);
}

void describe_distribution(Logits logits, int64_t top_count, ChosenToken& result) {
  result.log_sum = static_cast<float>(std::log(softmax_total(logits, result.largest)));
  std::vector<int32_t> ids(logits.size());
  std::iota(ids.begin(), ids.end(), 0);
  std::ranges::partial_sort(ids, ids.begin() + top_count, [&](int32_t a, int32_t b) {
    return logits[a] != logits[b] ? logits[a] > logits[b] : a < b;
  });
  for (int64_t i = 0; i < top_count; ++i) {
    result.top_ids[i] = ids[i];
    result.top_logits[i] = logits[ids[i]];
  }
}

ChosenToken choose(const Logits own, const SamplingRow& row, std::span<const int32_t> drafts) {
  ChosenToken result{};
  result.largest = largest_if_finite(own);
  if (std::isnan(result.largest)) {
    result.fault = ChosenToken::Fault::not_finite;
    return result;
  }
  std::vector<float> edited;
  if (row.edit_count > 0 || !drafts.empty()) {
    edited.assign(own.begin(), own.end());
    apply_edits(row, drafts, edited);
  }
  const Logits logits = edited.empty() ? own : Logits(edited);
  const float largest = edited.empty() ? result.largest : std::ranges::max(edited);
  if (!std::isfinite(largest)) {
    result.fault = ChosenToken::Fault::all_banned;
  } else if (row.given_id >= 0) {
    result.id = row.given_id;
  } else if (row.sharpness == 0) {
    result.id = static_cast<int32_t>(std::ranges::find(logits, largest) - logits.begin());
  } else {
    result.id = draw(row, keep_likeliest(row, logits, largest), largest);
  }
  result.logit = own[result.id];
  if (row.top_count >= 0) describe_distribution(own, row.top_count, result);
  return result;
}

}  // namespace

void Reference::choose_tokens(Context& ctx, const TokenChoice& choice) const {
  ctx.threads().run(choice.logits.rows(), [&](int64_t index, int /*worker*/) {
    const SamplingRow& row = *choice.settings.row<SamplingRow>(index);
    ChosenToken& result = *choice.results.row<ChosenToken>(index);
    result =
        choose(row_of(choice.logits, index), row, {choice.drafts.data<int32_t>(), static_cast<size_t>(row.drafts)});
    choice.ids.data<int32_t>()[index] = result.id;
  });
}

void Reference::score_rows(Context& ctx, const ScoredRows& scoring, const Tensor& scores) const {
  ctx.threads().run(scores.rows(), [&](int64_t row, int /*worker*/) {
    *scores.row<RowScore>(row) =
        score(row_of(scoring.logits, row), scoring.reference ? row_of(scoring.reference, row) : Logits(),
              scoring.targets.data<int32_t>()[row]);
  });
}

}  // namespace halfbyte::kernels
