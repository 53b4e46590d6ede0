#include "verify/check_deepseek.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "core/random.h"
#include "kernels/backend.h"
#include "models/deepseek_v4/config.h"
#include "models/deepseek_v4/family.h"
#include "models/family.h"
#include "runtime/options.h"
#include "verify/deepseek_layer.h"

namespace halfbyte::jobs {
namespace {

using namespace compare;
namespace v4 = models::deepseek_v4;

// Limits that hold in every precision. They catch a gross fault in the checkpoint, which both runs would share in part.
constexpr double kLeastProjectionCosine = 0.98;
constexpr double kLeastPathCosine = 0.95;
constexpr double kLeastLogitDeviation = 0.5;
constexpr double kMostLogitDeviation = 50;

constexpr int64_t kTopTokens = 5;

double deviation_of(const Tensor& logits) {
  const std::vector<float> values = logits.floats();
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
  return std::sqrt(std::max(mean_square(values.data(), std::ssize(values)) - mean * mean, 0.0));
}

Json top_tokens(const Tensor& logits) {
  std::vector<float> values = logits.floats();
  for (float& value : values) value = std::isfinite(value) ? value : -INFINITY;
  std::vector<int32_t> ids(values.size());
  std::iota(ids.begin(), ids.end(), 0);
  std::ranges::stable_sort(ids, std::greater<>(), [&](int32_t id) { return values[id]; });
  Json::Array top;
  for (int64_t i = 0; i < std::min(kTopTokens, std::ssize(ids)) && std::isfinite(values[ids[i]]); ++i)
    top.emplace_back(Json::Object{{"id", ids[i]}, {"logit", values[ids[i]]}});
  return top;
}

/// What so few tokens leave untested.
Json::Array describe_gaps(const v4::Config& config, const LayerInput& input) {
  const v4::LayerConfig& layer = config.layers[input.layer];
  Json::Array notes;
  const auto needs = [&](int64_t tokens, const char* part, const char* reason) {
    if (input.rows() >= tokens) return;
    notes.emplace_back(cat("the prompt is too short to exercise the ", part, ": ", reason, " at ", tokens,
                           " tokens, and it has ", input.rows()));
  };
  if (layer.compresses()) needs(layer.ratio, "compressor", "the first row is compressed");
  if (layer.has_indexer()) needs(v4::kCsaRatio * (config.index_topk + 1), "indexer", "top-k starts to choose");
  needs(config.window + 1, "sliding window", "it starts to drop rows");
  if (!layer.compresses()) notes.emplace_back("this layer has no compressor and no indexer");
  if (layer.compresses() && !layer.has_indexer()) notes.emplace_back("this layer has no indexer");
  if (input.streams) notes.emplace_back("the embedding is not on disk, so the layer's input is random");
  if (!input.has_head)
    notes.emplace_back("the head is not on disk with the last norm and hc_head, so there are no logits");
  return notes;
}

class Checker {
 public:
  Checker(const io::Checkpoint& checkpoint, const Choices& choices, const CheckOptions& options)
      : checkpoint_(checkpoint),
        options_(options),
        config_(v4::Config::read(checkpoint.config())),
        how_(resolve(choices, models::defaults_for(checkpoint))),
        fast_(how_),
        exact_({.threads = how_.threads}),
        held_(models::stored_part(checkpoint)),
        report_(cat(checkpoint.path(), " on ", name_of(how_.device)), "the f32 reference") {
    if (options.kernels != nullptr) kernels::substitute(fast_, *options.kernels);
    replay_.exact = exact_.options();
    replay_.alike = {.precision = how_.precision,
                     .eight_bit_recipe = how_.eight_bit_recipe,
                     .kernels = other_kernels(how_),
                     .threads = how_.threads};
    replay_.numbers = {how_.dtype, how_.precision, how_.eight_bit_recipe, how_.attention, how_.fp8_cache};
  }

  Json run(const Progress& progress) {
    const std::vector<int64_t> layers = chosen_layers(held_.layers, options_, checkpoint_.path());
    Json::Array trials;
    if (progress) replay_.poll = [&] { progress(std::ssize(trials), std::ssize(layers)); };
    for (const int64_t layer : layers) trials.push_back(try_layer(input_of(layer)));
    Json json = report_.json(replay_.numbers);
    json.set("trials", trials);
    json.set("layers", Json::Array(layers.begin(), layers.end()));
    json.set("run", describe_run(fast_, recipes_));
    return json;
  }

 private:
  LayerInput input_of(int64_t layer) const {
    LayerInput input{.layer = layer, .ids = options_.token_ids, .has_head = held_.has_head};
    require(input.ids.empty() || held_.has_embedding, checkpoint_.path(),
            " does not hold the embedding, which tokens need. A shard may be missing");
    for (const int32_t id : input.ids) {
      require(id >= 0 && id < config_.vocabulary, "the token id ", id, " is outside the vocabulary of ",
              checkpoint_.path(), ", which has ids 0 to ", config_.vocabulary - 1);
    }
    const Random random(layer);
    for (int64_t row = 0; options_.token_ids.empty() && row < options_.rows; ++row)
      input.ids.push_back(static_cast<int32_t>(random.bits(row) % config_.vocabulary));
    if (!held_.has_embedding) {
      const Shape shape{input.rows(), config_.streams * config_.hidden};
      input.streams = random.normal_tensor(shape).to(how_.dtype).to(DType::f32);
    }
    input.call_ends = call_ends(input.rows());
    return input;
  }

  /// Of `wo_b` alone: against the exact product with the fast path's own input.
  double projection_cosine(const nn::Loader& attention, const Stages& fast) {
    const Tensor& x = fast.at("wo_a");
    const Tensor expected = attention.linear("wo_b")(exact_, RowSource::plain(x));
    return Tally::of(fast.at("wo_b"), expected, Floor{}).statistics()["cosine"].number();
  }

  Json try_layer(const LayerInput& input) {
    auto model = load_deepseek_layer(fast_, checkpoint_, input);
    const Stages fast = record_deepseek_layer(fast_, *model, input, deepseek_roles());
    const Tensor fused = record_deepseek_layer(fast_, *model, input, {"out"}).at("out");
    std::ranges::copy(model->recipes(), std::back_inserter(recipes_));
    model.reset();

    const nn::Loader attention =
        nn::Loader(exact_, checkpoint_, v4::tensors_in(checkpoint_)).under(input.stage("attn."));
    const std::vector<float> sinks = attention.floats("attn_sink").floats();
    const v4::LayerConfig& layer = config_.layers[input.layer];
    Json trial = Json::Object{{"layer", input.layer},
                              {"kind", layer.has_indexer()  ? "CSA"
                                       : layer.compresses() ? "HCA"
                                                            : "sliding"},
                              {"tokens", input.rows()},
                              {"sinks", Json::Array(sinks.begin(), sinks.end())},
                              {"wo_b_cosine", projection_cosine(attention, fast)},
                              {"notes", describe_gaps(config_, input)}};
    if (input.has_head) {
      const double deviation = deviation_of(fast.at("logits"));
      trial.set("logits_deviation", std::isfinite(deviation) ? Json(deviation) : Json());
      trial.set("top_tokens", top_tokens(fast.at("logits")));
    }
    replay_.objection = [&](std::string_view role, const Json& statistics) {
      if (role == "wo_b") trial.set("attention_cosine", statistics["cosine"]);
      return object_to(role, statistics, trial);
    };
    const Stages exact = replay_deepseek_layer(checkpoint_, input, fast, replay_, report_);
    if (input.has_head) trial.set("reference_top_tokens", top_tokens(exact.at("logits")));
    report_.add_fused(input.stage("fused"), fused, fast.at("out"), how_.dtype, {});
    return trial;
  }

  static std::string object_to(std::string_view role, const Json& statistics, const Json& trial) {
    if (statistics["non_finite"]["actual"].integer() > 0) return "it has values that are not finite";
    const auto too_low = [&](const char* key, const char* what, double least) {
      return trial[key].number() >= least ? ""
                                          : cat("the cosine of ", what, " is ", trial[key].number(), ", under ", least);
    };
    if (role == "wo_b") {
      const std::string alone = too_low("wo_b_cosine", "wo_b alone", kLeastProjectionCosine);
      return alone.empty() ? too_low("attention_cosine", "the whole attention path", kLeastPathCosine) : alone;
    }
    if (role != "logits") return "";
    const double deviation = trial["logits_deviation"].number_or(INFINITY);
    if (deviation >= kLeastLogitDeviation && deviation <= kMostLogitDeviation) return "";
    return cat("the logits' deviation is ", deviation, ", outside ", kLeastLogitDeviation, " to ", kMostLogitDeviation);
  }

  const io::Checkpoint& checkpoint_;
  const CheckOptions& options_;
  v4::Config config_;
  Options how_;
  Context fast_;
  Context exact_;
  models::ModelPart held_;
  Report report_;
  LayerReplay replay_;
  std::vector<Recipe> recipes_;
};

}  // namespace

Json check_deepseek(const io::Checkpoint& checkpoint, const Choices& choices, const CheckOptions& options,
                    const Progress& progress) {
  return Checker(checkpoint, choices, options).run(progress);
}

}  // namespace halfbyte::jobs
