// A language model calibrates on rows of its own text, and of the user's.
#include <algorithm>

#include "core/arena.h"
#include "core/error.h"
#include "core/out_of_memory.h"
#include "jobs/convert/calibration/output_metrics.h"
#include "jobs/convert/calibration/own_text.h"
#include "jobs/convert/calibration/subject.h"
#include "jobs/language/evaluate.h"
#include "models/naming.h"

namespace halfbyte::jobs {
namespace {

constexpr int64_t kRowTokens = 512;
/// For each token that calibrates, this share of one more is written to be scored.
constexpr int64_t kTokensPerHeldOut = 20;
/// Every later token attends to a sequence's first, so its key and value count as this many tokens'.
constexpr float kFirstTokenWeight = 100;
/// Far above GPTQ's usual 1%, which on SmolLM2 fits the calibration text at the cost of all other text.
constexpr float kDamping = 0.25F;

using Ids = std::vector<int32_t>;

Ids ids_of(const Tensor& tensor) { return {tensor.data<int32_t>(), tensor.data<int32_t>() + tensor.size()}; }

/// One checkpoint's blocks, each loaded by itself. The first has the embedding and the last the head.
class Blocks {
 public:
  Blocks(Context& ctx, const io::Checkpoint& checkpoint)
      : ctx_(ctx),
        checkpoint_(checkpoint),
        family_(models::language_family_of(checkpoint)),
        table_(family_.tensors(checkpoint)) {
    for (const nn::TensorSpec& spec : table_) {
      const std::optional<int64_t> block = models::block_of(spec.name);
      if (block && spec.role == nn::TensorRole::projection) nn::check_stored(checkpoint, spec);
      count_ = std::max(count_, block.value_or(-1) + 1);
    }
  }

  int64_t count() const { return count_; }
  bool is_at_last() const { return index_ + 1 == count_; }
  const models::LanguageModel& model() const { return *model_; }

  void load(int64_t index) {
    unload();
    index_ = index;
    model_ = family_.load(loader(), {{index}, index == 0, is_at_last()});
    ctx_.synchronize();
  }
  void unload() { model_.reset(); }

  Tensor run(std::span<const int32_t> ids, const Tensor& input, const nn::Probe& probe) const {
    const int64_t rows = std::ssize(ids);
    const std::unique_ptr<nn::Cache> cache = model_->make_cache(1);
    cache->reserve(ctx_, rows);
    const models::TokenRows tokens{ctx_.upload(Tensor::from(Ids(ids.begin(), ids.end()))),
                                   models::consecutive_positions(0, rows, ctx_.device()), rows, input};
    Tensor output = model_->forward(ctx_, tokens, *cache, probe);
    ctx_.synchronize();
    return output;
  }

  Tensor logits(const Tensor& hidden) const {
    Tensor out = ctx_.empty({hidden.rows(), model_->vocabulary()}, DType::f32);
    model_->logits(ctx_, hidden, out, {});
    return out;
  }

  std::optional<models::ScoreLayers> score_layers() const {
    return family_.score_layers != nullptr ? family_.score_layers(loader(), index_) : std::nullopt;
  }

 private:
  nn::Loader loader() const { return {ctx_, checkpoint_, table_, {nn::Storage::arena}}; }

  Context& ctx_;
  io::Checkpoint checkpoint_;
  const models::Family& family_;
  nn::TensorTable table_;
  int64_t count_ = 0;
  int64_t index_ = 0;
  std::unique_ptr<models::LanguageModel> model_;
};

class LanguageSubject final : public Subject {
 public:
  explicit LanguageSubject(const SubjectRequest& request)
      : request_(request),
        ctx_(runtime::resolve(request.load_options(), models::defaults_for(request.source))),
        blocks_(ctx_, request.source) {
    const std::string& path = request.source.path();
    require(request.options.calibration.prompt.empty(), path, " is a language model, which calibrates on text");
    blocks_.load(0);
    row_tokens_ = std::min(kRowTokens, blocks_.model().max_positions() / 2 * 2);
    require(row_tokens_ >= 4, path, " takes too few positions to write a text");
    const int64_t vocabulary = blocks_.model().vocabulary();
    for (const int32_t id : request.options.calibration.ids) {
      require(id >= 0 && id < vocabulary, "the calibration text has the token id ", id, ", but ", path,
              " has ids 0 to ", vocabulary - 1);
    }
    blocks_.unload();
  }

  Context& ctx() override { return ctx_; }
  int64_t blocks() const override { return blocks_.count(); }
  float damping() const override { return kDamping; }

  NamedTensors draw(int64_t rows, const Progress& progress, std::vector<std::string>& notes) override {
    // Narrow text alone makes a model worse than plain rounding on other text, so half is always its own.
    const CalibrationText& text = request_.options.calibration;
    const int64_t given = std::min(std::ssize(text.ids), rows / 2);
    if (given < std::ssize(text.ids)) {
      notes.push_back(cat("only the first ", given, " tokens of the calibration text were used, which is half of all; ",
                          "--max-tokens takes more"));
    }
    const int64_t own = round_up(rows - given, row_tokens_);
    Ids ids = write(own + round_up(ceil_div(rows, kTokensPerHeldOut), 2 * row_tokens_), progress, notes);
    const Ids held_out(ids.begin() + own, ids.end());
    ids.resize(own);
    for (int64_t i = 0; i < given; ++i)
      ids.push_back(i % row_tokens_ == 0 ? text.opening_id.value_or(text.ids[i]) : text.ids[i]);
    return {{"ids", Tensor::from(ids)}, {"held_out", Tensor::from(held_out)}};
  }

  std::vector<Tensor> adopt(const NamedTensors& drawn) override {
    ids_ = ids_of(drawn.at("ids"));
    held_out_ = ids_of(drawn.at("held_out"));
    return std::vector<Tensor>(ceil_div(std::ssize(ids_), row_tokens_));
  }

  std::vector<float> row_weights(int64_t sample, bool is_first_layer) const override {
    std::vector<float> weights(row_of(ids_, sample).size(), 1);
    if (is_first_layer) weights[0] = kFirstTokenWeight;
    return weights;
  }

  void load_block(int64_t index) override { blocks_.load(index); }
  Tensor run_block(int64_t sample, const Tensor& input, const nn::Probe& probe) override {
    return blocks_.run(row_of(ids_, sample), input, probe);
  }
  std::optional<models::ScoreLayers> score_layers() override { return blocks_.score_layers(); }
  Tensor output_metric(const Residual& /*residual*/) override {
    return blocks_.is_at_last() ? head_metric(ctx_, blocks_.model(), ids_) : Tensor();
  }

  void describe(Json& report) const override {
    for (const auto& [key, ids] : {std::pair("token_ids", &ids_), std::pair("held_out_ids", &held_out_)}) {
      Json::Array rows;
      for (int64_t row = 0; row * row_tokens_ < std::ssize(*ids); ++row)
        rows.emplace_back(Json::Array(row_of(*ids, row).begin(), row_of(*ids, row).end()));
      report.set(key, std::move(rows));
    }
  }

  std::string_view measure() const override { return "kl"; }

  std::vector<double> score(const std::vector<io::Checkpoint>& others, const Progress& progress) override {
    const double share = 1.0 / static_cast<double>(others.size() + 1);
    const std::vector<Tensor> expected = run_held_out(blocks_, part_of(progress, 0, share));
    std::vector<double> scores;
    for (const io::Checkpoint& checkpoint : others) {
      const double begin = share * static_cast<double>(scores.size() + 1);
      Blocks other(ctx_, checkpoint);
      const std::vector<Tensor> found = run_held_out(other, part_of(progress, begin, begin + share));
      ScoreSum sum;
      for (size_t row = 0; row < found.size(); ++row) {
        for (int64_t first = 0; first < row_tokens_; first += scored_rows(ctx_)) {
          const int64_t last = std::min(first + scored_rows(ctx_), row_tokens_);
          const Ids any_targets(last - first);
          sum.add(ctx_, other.logits(found[row].slice_rows(first, last)), any_targets,
                  blocks_.logits(expected[row].slice_rows(first, last)));
        }
      }
      scores.push_back(sum.divergence / static_cast<double>(held_out_.size()));
    }
    return scores;
  }

 private:
  std::span<const int32_t> row_of(const Ids& ids, int64_t row) const {
    const std::span rest = std::span(ids).subspan(row * row_tokens_);
    return rest.first(std::min<size_t>(rest.size(), row_tokens_));
  }

  /// A 4-bit copy writes the text: it is faster, and fits wherever the result is to run.
  Ids write(int64_t tokens, const Progress& progress, std::vector<std::string>& notes) {
    const io::Checkpoint& source = request_.source;
    std::optional<PlainCopy> copy;
    if (std::ranges::none_of(source.layers(),
                             [&](const std::string& name) { return is_fp4(source.info(name).format); }))
      copy.emplace(request_, Format::nvfp4, part_of(progress, 0, 0.1));
    const auto write_on = [&](Device device) {
      runtime::ResidentModel writer(copy ? copy->checkpoint() : source,
                                    {.device = std::string(name_of(device)), .threads = request_.options.threads},
                                    part_of(progress, 0.1, 0.1));
      const int64_t length = row_tokens_ / 2;
      return write_own_text(writer, request_.options.calibration, tokens / length, length, part_of(progress, 0.1, 1));
    };
    ctx_.arena().trim();
    try {
      return write_on(ctx_.device());
    } catch (const OutOfMemory&) {
      if (!ctx_.device().is_gpu()) throw;
    }
    notes.emplace_back("the CPU wrote the calibration text, since the model does not fit the GPU even in 4 bits");
    return write_on(Device::cpu());
  }

  /// The last block's output for each row. That block stays loaded.
  std::vector<Tensor> run_held_out(Blocks& blocks, const Progress& progress) const {
    std::vector<Tensor> hidden(held_out_.size() / row_tokens_);
    for (int64_t index = 0; index < blocks.count(); ++index) {
      blocks.load(index);
      for (int64_t row = 0; row < std::ssize(hidden); ++row)
        hidden[row] = blocks.run(row_of(held_out_, row), hidden[row], {});
      progress(index + 1, blocks.count());
    }
    return hidden;
  }

  SubjectRequest request_;
  Context ctx_;
  Blocks blocks_;
  int64_t row_tokens_ = 0;
  Ids ids_;
  Ids held_out_;
};

}  // namespace

std::unique_ptr<Subject> open_language_subject(const SubjectRequest& request) {
  return std::make_unique<LanguageSubject>(request);
}

}  // namespace halfbyte::jobs
