#include "verify/diff_deepseek.h"

#include <algorithm>
#include <optional>

#include "core/error.h"
#include "models/deepseek_v4/config.h"
#include "verify/deepseek_layer.h"

namespace halfbyte::jobs {
namespace {

using namespace compare;
namespace v4 = models::deepseek_v4;

/// Reads captures as matrices with a row for each token, and remembers which it read.
class Captures {
 public:
  Captures(const io::TraceSource& source, const v4::Config& config) : source_(source), config_(config) {}

  bool was_read(const std::string& name) const { return read_.contains(name); }

  /// Nothing if neither the layer's input nor, for the first layer, the tokens were captured.
  std::optional<LayerInput> input_of(int64_t layer, const models::ModelPart& ends) {
    LayerInput input{.layer = layer, .ids = token_ids(), .knows_ids = source_.has("input_ids")};
    const std::string previous = layer == 0 ? "streams" : cat("layers.", layer - 1, ".out");
    if (source_.has(previous)) {
      input.streams = matrix(previous, config_.streams * config_.hidden);
    } else if (layer == 0 && source_.has("embedded")) {
      const Tensor x = matrix("embedded", config_.hidden);
      input.streams = Tensor::empty({x.rows(), config_.streams * x.cols()}, DType::f32);
      for (int64_t i = 0; i < config_.streams; ++i) copy(x, input.streams.slice_cols(i * x.cols(), (i + 1) * x.cols()));
    } else if (layer > 0 || !input.knows_ids || !ends.has_embedding) {
      return std::nullopt;
    }
    if (!input.knows_ids) input.ids.resize(static_cast<size_t>(input.streams.rows()));
    require(!input.streams || input.streams.rows() == input.rows(), source_.path(), " has ", input.rows(),
            " input_ids, but the input of layer ", layer, " has ", input.streams.rows(), " rows");
    const bool shows_experts = source_.has(input.stage("expert_choices")) || source_.has(input.stage("router"));
    require(input.knows_ids || shows_experts || !config_.layers[layer].hashed, source_.path(), " has no input_ids, ",
            "which choose the experts of layer ", layer, "; capture them, or ", input.stage("router"));
    input.call_ends = {input.rows()};
    input.has_head = ends.has_head && layer + 1 == std::ssize(config_.layers);
    return input;
  }

  Stages stages_of(const LayerInput& input) {
    Stages stages;
    for (const std::string_view role : deepseek_roles()) {
      const std::string name = input.stage(role);
      const io::TraceStage* stage = source_.find(name);
      if (stage == nullptr || (name == role && !input.has_head) || element_count(stage->shape) == 0) continue;
      const bool is_compressed = role == "compressed_kv" || role == "index_k";
      const int64_t size = element_count(stage->shape);
      stages.emplace(role,
                     matrix(name, is_compressed || size % input.rows() != 0 ? stage->cols() : size / input.rows()));
    }
    return stages;
  }

 private:
  Tensor matrix(const std::string& name, int64_t cols) {
    const io::TraceStage& stage = source_.stage(name);
    const int64_t size = element_count(stage.shape);
    require(size > 0 && size % cols == 0, stage.where, " has the shape ", stage.shape, ", but the model takes rows of ",
            cols);
    read_.insert(name);
    return source_.rows(name, 0, stage.rows()).reshape({size / cols, cols});
  }

  std::vector<int32_t> token_ids() {
    std::vector<int32_t> ids;
    if (!source_.has("input_ids")) return ids;
    for (const float id : matrix("input_ids", 1).floats()) {
      require(id >= 0 && id < static_cast<float>(config_.vocabulary), source_.stage("input_ids").where, " holds ", id,
              ", but the model has ids 0 to ", config_.vocabulary - 1);
      ids.push_back(static_cast<int32_t>(id));
    }
    return ids;
  }

  const io::TraceSource& source_;
  const v4::Config& config_;
  std::set<std::string> read_;
};

}  // namespace

Json diff_deepseek(const io::TraceSource& captures, const io::Checkpoint& checkpoint, const std::set<int64_t>& layers,
                   const Options& options, const Numbers& numbers, const CaptureOptions& asked,
                   const Progress& progress) {
  require(!asked.rounding && !asked.reference_input, "--rounding and --reference-input do not apply to DeepSeek-V4; ",
          "--isolate feeds every stage its captured inputs");
  require(numbers.precision != Precision::w4a8 || numbers.recipe, "say with --recipe which w4a8 the captured run took");
  const v4::Config config = v4::Config::read(checkpoint.config());
  Context ctx(options);
  const models::ModelPart ends = models::stored_part(checkpoint);
  LayerReplay replay{options, options, numbers, asked.isolate, asked.exact};
  replay.alike.precision = numbers.precision;
  replay.alike.eight_bit_recipe = numbers.recipe.value_or(options.eight_bit_recipe);
  replay.exact = replay.alike;

  Captures reader(captures, config);
  Report report(captures.path(), checkpoint.path());
  int64_t done = 0;
  if (progress) replay.poll = [&] { progress(done, std::ssize(layers)); };
  for (const int64_t layer : layers) {
    require(layer < std::ssize(config.layers), checkpoint.path(), " has no layer ", layer, ": its last is ",
            config.layers.size() - 1);
    if (const std::optional<LayerInput> input = reader.input_of(layer, ends))
      replay_deepseek_layer(checkpoint, *input, reader.stages_of(*input), replay, report);
    ++done;
  }
  require(!report.is_empty(), captures.path(), " has no layer together with its input: the out of the layer before, ",
          "or for layer 0 input_ids");
  for (const io::TraceStage& stage : captures.stages()) {
    if (!reader.was_read(stage.name)) report.skip(stage.name);
  }
  Json json = report.json(numbers);
  json.set("run", describe_run(ctx, {}));
  return json;
}

}  // namespace halfbyte::jobs
