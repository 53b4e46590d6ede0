#include "jobs/language/evaluate.h"

#include <algorithm>
#include <cmath>

#include "core/arena.h"
#include "core/error.h"
#include "core/out_of_memory.h"
#include "core/transfer.h"
#include "ops/sampling.h"
#include "runtime/language/decoder.h"
#include "runtime/language/token_sampler.h"

namespace halfbyte::jobs {
namespace {

constexpr int64_t kUsualContext = 2048;

class Scorer {
 public:
  Scorer(runtime::ResidentModel& model, runtime::ResidentModel* reference, int64_t context) : model_(model) {
    model_.reserve(context);
    if (reference != nullptr) reference_.emplace(*reference).reserve(context);
  }

  int64_t chunk_rows() const {
    return std::min(model_.chunk_rows(), reference_ ? reference_->chunk_rows() : INT64_MAX);
  }
  const ScoreSum& sum() const { return sum_; }

  void begin_window() {
    model_.rewind(0);
    if (reference_) reference_->rewind(0);
  }

  /// targets[i] is the token that follows inputs[i].
  void add_chunk(std::span<const int32_t> inputs, std::span<const int32_t> targets) {
    const int64_t rows = std::ssize(inputs);
    const Tensor hidden = model_.feed(inputs, rows);
    const Tensor reference_hidden = reference_ ? reference_->feed(inputs, rows) : Tensor();
    Context& ctx = model_.ctx();
    for (int64_t begin = 0, at_once = scored_rows(ctx); begin < rows; begin += at_once) {
      const int64_t end = std::min(begin + at_once, rows);
      const Tensor logits = model_.logits(hidden.slice_rows(begin, end));
      Tensor reference_logits;
      if (reference_) {
        reference_logits = reference_->logits(reference_hidden.slice_rows(begin, end));
        reference_->ctx().synchronize();
      }
      sum_.add(ctx, logits, targets.subspan(begin, end - begin), upload(ctx, reference_logits));
    }
  }

 private:
  runtime::Decoder model_;
  std::optional<runtime::Decoder> reference_;
  ScoreSum sum_;
};

int64_t choose_context(const runtime::ResidentModel& model, const runtime::ResidentModel* reference, int64_t asked) {
  int64_t limit = model.model().max_positions();
  if (reference != nullptr) {
    require(reference->model().vocabulary() == model.model().vocabulary(), model.checkpoint().path(), " has ",
            model.model().vocabulary(), " tokens in its vocabulary and ", reference->checkpoint().path(), " has ",
            reference->model().vocabulary(), ", so their predictions cannot be compared");
    limit = std::min(limit, reference->model().max_positions());
  }
  require(asked >= 0 && asked <= limit, "the context must be 1 to ", limit, " tokens for this model, not ", asked);
  return asked == 0 ? std::min(limit, kUsualContext) : asked;
}

}  // namespace

// For a vocabulary of 150,000, that is 154 MB or 39 MB of logits.
int64_t scored_rows(const Context& ctx) { return ctx.device().is_gpu() ? 256 : 64; }

void ScoreSum::add(Context& ctx, const Tensor& logits, std::span<const int32_t> targets,
                   const Tensor& reference_logits) {
  const Tensor ids = ctx.upload(Tensor::from(std::vector(targets.begin(), targets.end())));
  const Tensor scores = ctx.download(ops::score_rows(ctx, {logits, ids, reference_logits}));
  for (const RowScore& row : std::span(scores.data<RowScore>(), scores.rows())) {
    if (std::isnan(row.surprise)) runtime::require_no_fault(ChosenToken::Fault::not_finite);
    surprise += row.surprise;
    reference_surprise += row.reference_surprise;
    divergence += row.divergence;
    agreements += row.agreement;
  }
}

Json perplexity(runtime::ResidentModel& model, std::span<const int32_t> ids, const PerplexitySettings& settings,
                runtime::ResidentModel* reference, const Progress& progress) try {
  const int64_t context = choose_context(model, reference, settings.context);
  require(ids.size() >= 2, "perplexity needs a text of at least 2 tokens, not ", ids.size());
  model.check_ids(ids);
  const int64_t total = std::ssize(ids) - 1;

  Scorer scorer(model, reference, std::min(context, total));
  for (int64_t done = 0; done < total;) {
    const int64_t position = done % context;
    const int64_t rows = std::min({scorer.chunk_rows(), context - position, total - done});
    std::vector<int32_t> inputs(ids.begin() + done, ids.begin() + done + rows);
    if (position == 0) {
      scorer.begin_window();
      inputs[0] = settings.opening_id.value_or(inputs[0]);
    }
    scorer.add_chunk(inputs, ids.subspan(done + 1, rows));
    done += rows;
    if (progress) progress(done, total);
  }

  const auto mean = [&](double sum) { return sum / static_cast<double>(total); };
  Json report = Json::Object{{"perplexity", std::exp(mean(scorer.sum().surprise))},
                             {"kl", reference != nullptr ? Json(mean(scorer.sum().divergence)) : Json()},
                             {"tokens", total},
                             {"context", context},
                             {"run", model.describe_run()}};
  if (reference == nullptr) return report;
  report.set("reference_perplexity", std::exp(mean(scorer.sum().reference_surprise)));
  report.set("top_token_agreement", mean(scorer.sum().agreements));
  report.set("reference_run", reference->describe_run());
  return report;
} catch (const OutOfMemory& shortage) {
  if (reference != nullptr) reference->ctx().arena().trim();
  shortage.advise(model.ctx().arena(),
                  reference != nullptr ? "Lower --context, or leave out --reference" : "Lower --context");
}

}  // namespace halfbyte::jobs
