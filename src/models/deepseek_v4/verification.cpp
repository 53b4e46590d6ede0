// DeepSeek-V4's stages, its top-k choices, and the fixed limits that `check` holds a layer to.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "models/deepseek_v4/family.h"

namespace halfbyte::models::deepseek_v4 {
namespace {

// These hold in every precision. They catch a gross fault in the checkpoint, which the reference would share in part.
constexpr double kMinProjectionCosine = 0.98;
constexpr double kMinPathCosine = 0.95;
constexpr double kMinLogitDeviation = 0.5;
constexpr double kMaxLogitDeviation = 50;

constexpr int64_t kTopTokens = 5;

/// Over the places where both are finite.
double dot(const std::vector<float>& a, const std::vector<float>& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0, std::plus(),
                            [](double x, double y) { return std::isfinite(x * y) ? x * y : 0; });
}

double cosine(const Tensor& actual, const Tensor& expected) {
  const std::vector<float> a = actual.floats();
  const std::vector<float> b = expected.floats();
  const double lengths = std::sqrt(dot(a, a)) * std::sqrt(dot(b, b));
  return lengths > 0 ? std::clamp(dot(a, b) / lengths, -1.0, 1.0) : a == b ? 1 : 0;
}

double standard_deviation(const std::vector<float>& values) {
  const auto count = static_cast<double>(values.size());
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
  return std::isfinite(mean) ? std::sqrt(std::max(dot(values, values) / count - mean * mean, 0.0)) : INFINITY;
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

class Runner final : public DecoderRunner {
 public:
  explicit Runner(const LayerRequest& request)
      : DecoderRunner(request, /*takes_tokens=*/true), config_(Config::read(request.checkpoint.config())) {
    width_ *= config_.streams;
  }

  int64_t candidates(std::string_view stage, int64_t row) const override {
    return stage == "expert_choices" ? config_.experts : (row + 1) / kCsaRatio;
  }

  bool is_hashed(std::string_view stage, int64_t layer) const override {
    return stage == "expert_choices" && config_.layers[layer].hashed;
  }

  Trial trial(const LayerInput& input, const Stages& tested, const Stages& reference) const override {
    const nn::Loader attention = loader(input.layer).under("attn.");
    const std::vector<float> sinks = attention.read_floats("attn_sink").floats();
    const nn::Linear wo_b(request_.ctx, {attention.read_layer("wo_b")});
    const double alone = cosine(tested.at("wo_b"), wo_b(request_.ctx, RowSource::plain(tested.at("wo_a"))));
    const double path = cosine(tested.at("wo_b"), reference.at("wo_b"));
    const LayerConfig& layer = config_.layers[input.layer];
    const char* kind = layer.has_indexer() ? "CSA" : layer.compresses() ? "HCA" : "sliding";
    Trial trial{Json::Object{{"layer", input.layer},
                             {"kind", kind},
                             {"tokens", input.rows()},
                             {"sinks", Json::Array(sinks.begin(), sinks.end())},
                             {"wo_b_cosine", alone},
                             {"attention_cosine", path},
                             {"notes", untested_parts(input)}}};
    if (alone < kMinProjectionCosine) {
      trial.failures["wo_b"] = cat("the cosine of wo_b alone is ", alone, ", under ", kMinProjectionCosine);
    } else if (path < kMinPathCosine) {
      trial.failures["wo_b"] = cat("the cosine of the whole attention path is ", path, ", under ", kMinPathCosine);
    }
    if (!input.has_head) return trial;

    const double deviation = standard_deviation(tested.at("logits").floats());
    trial.details.set("logits_deviation", std::isfinite(deviation) ? Json(deviation) : Json());
    trial.details.set("top_tokens", top_tokens(tested.at("logits")));
    trial.details.set("reference_top_tokens", top_tokens(reference.at("logits")));
    if (deviation < kMinLogitDeviation || deviation > kMaxLogitDeviation) {
      trial.failures["logits"] =
          cat("the logits' deviation is ", deviation, ", outside ", kMinLogitDeviation, " to ", kMaxLogitDeviation);
    }
    return trial;
  }

 private:
  Json::Array untested_parts(const LayerInput& input) const {
    const LayerConfig& layer = config_.layers[input.layer];
    Json::Array notes;
    const auto needs = [&](int64_t tokens, const char* part, const char* reason) {
      if (input.rows() >= tokens) return;
      notes.emplace_back(cat("the prompt is too short to exercise the ", part, ": ", reason, " at ", tokens,
                             " tokens, and it has ", input.rows()));
    };
    if (layer.compresses()) needs(layer.ratio, "compressor", "the first row is compressed");
    if (layer.has_indexer()) needs(kCsaRatio * (config_.index_topk + 1), "indexer", "top-k starts to choose");
    needs(config_.window + 1, "sliding window", "it starts to drop rows");
    if (!layer.compresses()) notes.emplace_back("this layer has no compressor and no indexer");
    if (layer.compresses() && !layer.has_indexer()) notes.emplace_back("this layer has no indexer");
    if (input.hidden) notes.emplace_back("the embedding is not on disk, so the layer's input is random");
    if (!input.has_head)
      notes.emplace_back("the head is not on disk with the last norm and hc_head, so there are no logits");
    return notes;
  }

  Config config_;
};

}  // namespace

StageTable stages() {
  using enum Stage::Kind;
  return {.inputs = {{"input_ids"}, {"embedded"}, {"streams"}},  // [tokens, streams, hidden], as is "out"
          .layer = {{"attn_in", {1}, {1}},
                    {"q", {2, 2}, {3, 1}},
                    {"kv", {1, 1}, {3, 1}, cached},
                    {"compressed_kv", {2, 1}, {4, 2}, cached},
                    {"index_k", {2, 1}, {5, 2}, cached},
                    {"index_scores", {4, 2}, {6, 3}, scores},
                    {"index_choices", {}, {6, 3}, indices},
                    {"index_mask", {}, {6, 3}, mask},
                    {"attn_out", {1, 0, 1}, {7, 3, 1}},
                    {"attn_unrotated", {1}, {7, 3, 1}},
                    {"wo_a", {1, 1}, {7, 3, 1}},
                    {"wo_b", {1, 1}, {8, 3, 1}},
                    {"moe_in", {1}, {8, 3, 1}},
                    {"expert_choices", {}, {9, 3, 1}, indices},
                    {"router", {1}, {9, 3, 1}, weights},
                    {"moe_out", {3, 2}, {11, 5, 1}},
                    {"out", {1}, {12, 5, 1}}},
          .outputs = {{"head_in"}, {"logits", {1, 1}}},
          .residual_terms = {"out"}};
}

std::unique_ptr<LayerRunner> open_layers(const LayerRequest& request) { return std::make_unique<Runner>(request); }

}  // namespace halfbyte::models::deepseek_v4
