#include "jobs/language/evaluate.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/arena.h"
#include "core/error.h"
#include "core/out_of_memory.h"
#include "runtime/language/decoder.h"
#include "runtime/language/token_sampler.h"

namespace halfbyte::jobs {
namespace {

constexpr int64_t kUsualContext = 2048;
/// Rows of logits held at once: 39 MB for a vocabulary of 150,000.
constexpr int64_t kLogitRows = 64;

/// The softmax of one row of logits.
class Distribution {
 public:
  Distribution(const Tensor& logits, int64_t row) : logits_(logits.row<float>(row), logits.cols()) {
    largest_ = runtime::largest_logit(logits_);
    for (const float logit : logits_) total_ += std::exp(logit - largest_);
  }

  double surprise(int32_t id) const { return log_normaliser() - logits_[id]; }
  int64_t argmax() const { return std::find(logits_.begin(), logits_.end(), largest_) - logits_.begin(); }

  /// KL(this || other).
  double divergence(const Distribution& other) const {
    const double shift = other.log_normaliser() - log_normaliser();
    double sum = 0;
    for (size_t id = 0; id < logits_.size(); ++id) {
      sum += std::exp(logits_[id] - largest_) * (double{logits_[id]} - other.logits_[id] + shift);
    }
    return std::max(sum / total_, 0.0);
  }

 private:
  double log_normaliser() const { return largest_ + std::log(total_); }

  std::span<const float> logits_;
  float largest_ = 0;
  double total_ = 0;
};

/// For one token, or summed over many.
struct Score {
  double surprise = 0;
  double reference_surprise = 0;
  double divergence = 0;
  double agreements = 0;
};

class Scorer {
 public:
  Scorer(runtime::ResidentModel& model, runtime::ResidentModel* reference, int64_t context)
      : threads_(model.ctx().threads()), model_(model) {
    model_.reserve(context);
    if (reference != nullptr) reference_.emplace(*reference).reserve(context);
  }

  int64_t chunk_rows() const {
    return std::min(model_.chunk_rows(), reference_ ? reference_->chunk_rows() : INT64_MAX);
  }
  const Score& sum() const { return sum_; }

  void begin_window() {
    model_.rewind(0);
    if (reference_) reference_->rewind(0);
  }

  /// targets[i] is the token that follows inputs[i].
  void add_chunk(std::span<const int32_t> inputs, std::span<const int32_t> targets) {
    const int64_t rows = std::ssize(inputs);
    const Tensor hidden = model_.feed(inputs, rows);
    const Tensor reference_hidden = reference_ ? reference_->feed(inputs, rows) : Tensor();
    for (int64_t begin = 0; begin < rows; begin += kLogitRows) {
      const int64_t end = std::min(begin + kLogitRows, rows);
      add_rows(model_.logits(hidden.slice_rows(begin, end)),
               reference_ ? reference_->logits(reference_hidden.slice_rows(begin, end)) : Tensor(),
               targets.subspan(begin));
    }
  }

 private:
  void add_rows(const Tensor& logits, const Tensor& reference_logits, std::span<const int32_t> targets) {
    std::vector<Score> scores(static_cast<size_t>(logits.rows()));
    threads_.run(logits.rows(), [&](int64_t row, int /*worker*/) {
      const Distribution ours(logits, row);
      scores[row].surprise = ours.surprise(targets[row]);
      if (!reference_logits) return;
      const Distribution theirs(reference_logits, row);
      scores[row].reference_surprise = theirs.surprise(targets[row]);
      scores[row].divergence = theirs.divergence(ours);
      scores[row].agreements = theirs.argmax() == ours.argmax() ? 1 : 0;
    });
    for (const Score& score : scores) {
      sum_.surprise += score.surprise;
      sum_.reference_surprise += score.reference_surprise;
      sum_.divergence += score.divergence;
      sum_.agreements += score.agreements;
    }
  }

  ThreadPool& threads_;
  runtime::Decoder model_;
  std::optional<runtime::Decoder> reference_;
  Score sum_;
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

double total_divergence(const Tensor& reference_logits, const Tensor& logits, ThreadPool& threads) {
  std::vector<double> each(logits.rows());
  threads.run(logits.rows(), [&](int64_t row, int /*worker*/) {
    each[row] = Distribution(reference_logits, row).divergence(Distribution(logits, row));
  });
  return std::accumulate(each.begin(), each.end(), 0.0);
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
