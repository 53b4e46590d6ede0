#include <cstddef>

#include "core/random.h"
#include "ops/sampling.h"
#include "selftest/trial.h"

namespace halfbyte::selftest {
namespace {

constexpr int64_t kVocabulary = 9001;

template <class Struct>
Tensor bytes_of(const std::vector<Struct>& values) {
  return Tensor::wrap(values.data(), {std::ssize(values), sizeof(Struct)}, DType::u8, Device::cpu(), nullptr).clone();
}

/// A step that gives the chosen ids, or else the log-probabilities' parts.
Step choose(const Side& side, bool gives_ids) {
  std::vector<LogitEdit> known;
  for (int32_t id = 1; id < kVocabulary; id += 3)
    known.push_back({id, id % 7 == 0 ? -INFINITY : 0.5F, id % 4, id % 5 == 0});
  const Tensor edits = side.put(bytes_of(known));
  const SamplingRow penalised{0, edits.data<LogitEdit>(), static_cast<int32_t>(known.size()), 2, 1.3F, 0.4F, 0.2F, 1};
  std::vector<SamplingRow> rows{{},
                                {.sharpness = 0.7F},
                                {.sharpness = 1, .top_k = 20, .top_p = 0.9F},
                                {.sharpness = 0.5F, .top_p = 0.6F},
                                {.sharpness = 1, .min_p = 0.2F},
                                penalised};
  for (size_t row = 0; row < rows.size(); ++row) {
    rows[row].key = Random(1).bits(row);
    rows[row].top_count = kMostTopTokens;
  }
  const int64_t count = std::ssize(rows);
  const TokenChoice choice{side.floats({count, kVocabulary}), side.put(bytes_of(rows)),
                           side.put(Tensor::zeros({count, sizeof(ChosenToken)}, DType::u8)), side.counting(0, count),
                           side.counting(4, 2)};
  return [choice, edits, gives_ids, count](Context& ctx) {
    ops::choose_tokens(ctx, choice);
    const auto part = [&](DType dtype, size_t offset, int64_t size) {
      const auto first = static_cast<int64_t>(offset / 4);
      return choice.results.reinterpret(dtype, {count, sizeof(ChosenToken) / 4}).slice_cols(first, first + size);
    };
    if (gives_ids) return Results{choice.ids, part(DType::i32, offsetof(ChosenToken, top_ids), kMostTopTokens)};
    return Results{part(DType::f32, offsetof(ChosenToken, logit), 3),
                   part(DType::f32, offsetof(ChosenToken, top_logits), kMostTopTokens)};
  };
}

Step score(const Side& side) {
  constexpr int64_t kRows = 3;
  const ScoredRows scoring{side.floats({kRows, kVocabulary}), side.counting(0, kRows, kVocabulary / 2),
                           side.floats({kRows, kVocabulary}, 1)};
  return [scoring](Context& ctx) {
    return Results{ops::score_rows(ctx, scoring), ops::score_rows(ctx, {scoring.logits, scoring.targets})};
  };
}

}  // namespace

void add_sampling_trials(Plan& plan) {
  plan.add({"sampling", 0, [](const Side& side) { return choose(side, true); }});
  plan.add({"log-probabilities", 1e-6, [](const Side& side) { return choose(side, false); }});
  plan.add({"scores of logits", 1e-6, score});
}

}  // namespace halfbyte::selftest
