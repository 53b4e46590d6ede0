// Without a graph the references are two more runs of the model itself, in f32, whose probe feeds them the captured
// stages. Both take the captured top-k choices, so that the tensors' error is measured apart from those.
#include "verify/replay.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "core/error.h"

namespace halfbyte::verify {
namespace {

using models::LayerInput, models::LayerRunner, models::Stage, models::Stages, models::StageTable;
using enum Stage::Kind;

using ChoicesByStage = std::map<std::string_view, std::vector<Chosen>>;

/// A layer's stages and then the head's, if it runs.
std::vector<Stage> stages_of(const StageTable& table, const LayerInput& input) {
  std::vector<Stage> stages = table.layer;
  if (input.has_head) stages.insert(stages.end(), table.outputs.begin(), table.outputs.end());
  return stages;
}

std::string full_name(const StageTable& table, const LayerInput& input, std::string_view stage) {
  return cat(find_stage(table.layer, stage) != nullptr ? table.prefix(input.layer) : "", stage);
}

std::vector<std::string> names_of(const std::vector<Stage>& stages) {
  std::vector<std::string> names(stages.size());
  std::ranges::transform(stages, names.begin(), &Stage::name);
  return names;
}

/// Records some of a run's stages, gives the layer its input, and replaces other stages and choices by given ones.
class Feeder final : public nn::Observer {
 public:
  Feeder(const LayerRunner& runner, const StageTable& table, const LayerInput& input, std::vector<std::string> recorded,
         Stages given = {}, ChoicesByStage choices = {})
      : runner_(runner),
        table_(table),
        recorded_(std::move(recorded)),
        recorder_(recorded_),
        given_(std::move(given)),
        choices_(std::move(choices)) {
    if (input.hidden) given_.emplace(table.inputs.back().name, input.hidden);
  }

  bool wants(const std::string& name) const override {
    return recorder_.wants(short_name(name)) || given_.contains(short_name(name));
  }

  Tensor observe(Context& ctx, const std::string& name, const Tensor& value) override {
    const std::string stage = short_name(name);
    if (recorder_.wants(stage)) recorder_.observe(ctx, stage, value);
    const int64_t first = std::exchange(rows_seen_[stage], rows_seen_[stage] + value.rows());
    if (choices_.contains(stage)) return choose(ctx, stage, first, value);
    const auto found = given_.find(stage);
    if (found == given_.end() || value.size() == 0) return value;
    const Tensor all = found->second.reshape({found->second.size()});
    const int64_t begin = first * value.cols();
    // A misshapen capture is refused once this run has shown the right shape.
    if (begin + value.size() > all.size()) return value;
    return ctx.upload(all.slice_rows(begin, begin + value.size()).to(value.dtype()).reshape(value.shape()));
  }

  Stages stages() const {
    Stages all;
    for (const std::string& name : recorded_) {
      const Tensor stage = recorder_.result(name);
      if (stage && stage.size() > 0) all.emplace(name, stage.reshape({stage.rows(), stage.cols()}));
    }
    return all;
  }

 private:
  std::string short_name(const std::string& name) const {
    return name.starts_with(table_.stem) ? std::string(models::role_of(name)) : name;
  }

  /// A row keeps its own choice where the given one is none that the model could make.
  Tensor choose(Context& ctx, std::string_view stage, int64_t first, const Tensor& value) const {
    const std::vector<Chosen>& given = choices_.at(stage);
    const Tensor lists = ctx.download(value);
    for (int64_t row = 0; row < lists.rows() && first + row < std::ssize(given); ++row) {
      const Chosen& chosen = given[first + row];
      auto* own = lists.row<int32_t>(row);
      const int64_t count = std::count_if(own, own + lists.cols(), [](int32_t index) { return index >= 0; });
      if (count == 0 || std::ssize(chosen) != count || chosen.back() >= runner_.candidates(stage, first + row))
        continue;
      if (!std::is_permutation(chosen.begin(), chosen.end(), own)) std::ranges::copy(chosen, own);
    }
    return ctx.upload(lists);
  }

  const LayerRunner& runner_;
  const StageTable& table_;
  std::vector<std::string> recorded_;
  nn::Recorder recorder_;
  Stages given_;
  ChoicesByStage choices_;
  std::map<std::string, int64_t> rows_seen_;
};

/// The noise floor of each stage in turn, estimated from the table's counts of operations.
class Floors {
 public:
  explicit Floors(const Numbers& numbers) : numbers_(numbers) {}

  /// From the captured stages before it. A GEMM moves codes unless it is the first after a captured input.
  NoiseFloor own(const Stage& stage) const {
    constexpr double kTail = 3;
    const double unseen = kSoftmaxGain * std::sqrt(uncaptured_);
    const double codes = stage.own.gemms > 1 || (stage.own.gemms > 0 && unseen > 0) ? moved_codes(unseen) : 0;
    return {.relative = std::sqrt(variance(stage) + unseen * unseen + codes * codes), .tail = kTail};
  }
  /// From the layer's input.
  NoiseFloor total() const { return {std::sqrt(total_)}; }

  void pass(const Stage& stage) {
    total_ += variance(stage) + stage.own.gemms * std::pow(quantizing_noise(numbers_), 2);
  }
  void pass_uncaptured(const Stage& stage) {
    uncaptured_ += variance(stage) + stage.own.gemms * std::pow(moved_codes(std::sqrt(uncaptured_)), 2);
  }

 private:
  /// A softmax makes relative errors of its operands into absolute ones of logits, which may be larger than 1.
  static constexpr double kSoftmaxGain = 2;

  double variance(const Stage& stage) const {
    const bool is_fp8 = numbers_.recipe == Recipe::e4m3_token && numbers_.precision == Precision::w4a8;
    const double cache = stage.kind == cached && numbers_.fp8_cache ? step_noise(DType::e4m3) : 0;
    const double attention = std::hypot(score_noise(numbers_.attention), mixing_noise(numbers_.attention));
    return stage.own.steps * std::pow(step_noise(numbers_.dtype), 2) +
           stage.own.gemms * std::pow(is_fp8 ? kFp8SumNoise : 0, 2) + stage.own.attentions * attention * attention +
           cache * cache;
  }

  /// An input that is off by e moves e / s of its codes by a whole step s, which leaves the error sqrt(e s). A step is
  /// sqrt(12) of quantising's RMS error. In f32 a move is too rare for one run to show, so bf16's rate stands in.
  double moved_codes(double input_error) const {
    constexpr double kMovedScales = 1.5;  // a block scale that moves takes all its codes along
    const double noise = quantizing_noise(numbers_);
    const double error = std::hypot(input_error, step_noise(DType::bf16));
    return std::min(kMovedScales * std::sqrt(error * noise * std::sqrt(12.0)), std::sqrt(2.0) * noise);
  }

  Numbers numbers_;
  double total_ = 0;
  double uncaptured_ = 0;
};

class ProbeReplay {
 public:
  ProbeReplay(LayerRunner& runner, const LayerInput& input, const Replay& replay)
      : runner_(runner), input_(input), replay_(replay), stages_(stages_of(replay.stages, input)) {
    require(replay.run.rounding == Rounding::none && replay.feeding != Feeding::norm2,
            "--rounding and --reference-input do not apply to this family; --isolate feeds every stage its captured ",
            "inputs");
    require(replay.run.numbers.precision != Precision::w4a8 || replay.run.numbers.recipe,
            "say with --recipe which w4a8 the captured run took");
    read_captures();
    figures_ = run(replay.figures_ctx, replay.reference.numbers, replay.feeding == Feeding::all);
    verdict_ = run(replay.verdict_ctx, replay.run.numbers, true);
  }

  void judge(Report& report) const {
    const models::Trial trial = replay_.applies_limits ? runner_.trial(input_, captured_, figures_) : models::Trial{};
    if (!trial.details.is_null()) report.trials.push_back(trial.details);
    Floors floors(replay_.run.numbers);
    double score_noise = 0;
    for (const Stage& stage : stages_) {
      if (choices_.contains(stage.name)) judge_choices(stage, score_noise, report);
      score_noise = floors.own(stage).relative;
      if (stage.kind == indices || stage.kind == mask || !figures_.contains(stage.name)) continue;
      floors.pass(stage);
      if (captured_.contains(stage.name)) {
        judge_stage(stage, floors, trial, report);
      } else if (stage.is_operand()) {
        floors.pass_uncaptured(stage);
      }
    }
  }

 private:
  std::string name_of(std::string_view stage) const { return full_name(replay_.stages, input_, stage); }

  /// A top-k's choices come from its indices, or else from their view.
  void read_captures() {
    std::string_view top_k;
    for (const Stage& stage : stages_) {
      if (stage.kind == indices) top_k = stage.name;
      const io::TraceStage* found = replay_.captures.find(name_of(stage.name));
      if (found != nullptr && element_count(found->shape) > 0) {
        const Tensor& values = captured_[std::string(stage.name)] =
            replay_.captures.rows(found->name, 0, found->rows());
        if ((stage.kind == indices || stage.is_top_k_view()) && values.size() % input_.rows() == 0)
          choices_.emplace(top_k, read_choices(stage, values.reshape({input_.rows(), values.size() / input_.rows()})));
      }
      require(!stage.is_top_k_view() || choices_.contains(top_k) || !input_.ids.empty() ||
                  !runner_.is_hashed(top_k, input_.layer),
              replay_.captures.path(), " has no input_ids, which choose the experts of layer ", input_.layer,
              "; capture them, or ", name_of(stage.name));
    }
  }

  /// Also gives the captures the shapes that the model's stages have.
  Stages run(const Context& like, const Numbers& numbers, bool is_fed) {
    replay_.poll();
    Options options = like.options();
    options.precision = numbers.precision;
    options.eight_bit_recipe = numbers.recipe.value_or(options.eight_bit_recipe);
    Context ctx(options);
    Stages given = is_fed ? captured_ : Stages{};
    std::erase_if(given, [&](const auto& entry) { return !find_stage(stages_, entry.first)->is_operand(); });
    Feeder feeder(runner_, replay_.stages, input_, names_of(stages_), given, choices_);
    runner_.run(ctx, input_, std::array{nn::Probe(feeder)});
    Stages stages = feeder.stages();
    for (auto& [name, values] : captured_) {
      const Shape shape = stages.contains(name) ? stages.at(name).shape() : Shape{0, values.cols()};
      require(values.size() == element_count(shape), name_of(name), " has the shape ", values.shape(),
              ", but the model gives it ", shape);
      values = values.reshape(shape);
    }
    return stages;
  }

  void judge_stage(const Stage& stage, const Floors& floors, const models::Trial& trial, Report& report) const {
    replay_.poll();
    const std::string name(stage.name);
    const Tensor& actual = captured_.at(name);
    const auto measure = [&](const Tensor& expected, const NoiseFloor& floor) {
      ErrorStats stats(expected.rows(), expected.cols(), floor);
      stats.add(actual, expected, stage.kind == scores ? with_score_noise(expected, floor.relative) : Tensor(),
                replay_.verdict_ctx.threads());
      return stats;
    };
    const ErrorStats own = measure(verdict_.at(name), floors.own(stage));
    const ErrorStats shown =
        measure(figures_.at(name), replay_.feeding == Feeding::all ? floors.own(stage) : floors.total());
    std::string failure = trial.failures.contains(name) ? trial.failures.at(name) : "";
    if (replay_.applies_limits && shown.statistics().actual_non_finite > 0)
      failure = "it has values that are not finite";
    const bool has_other_bits = replay_.exact && !has_same_bits(actual, figures_.at(name));
    report.add(name_of(name), actual.shape(), shown, &own, own.diverges() || has_other_bits || !failure.empty(), [&] {
      if (!failure.empty()) return Cause{"limit", failure};
      return own.diverges() ? find_pattern(name, actual, verdict_.at(name), {}, own.floor()) : Cause{};
    });
  }

  /// A row that takes all its candidates has made no choice, and counts only if it differs.
  Agreement agreement(const Stage& stage, const Stages& reference) const {
    const std::vector<Chosen>& actual = choices_.at(stage.name);
    const std::vector<Chosen> expected = read_choices(stage, reference.at(std::string(stage.name)));
    Agreement counts;
    for (int64_t row = 0; row < std::ssize(expected); ++row) {
      if (std::ssize(expected[row]) < runner_.candidates(stage.name, row) || actual[row] != expected[row])
        counts.add(actual[row], expected[row]);
    }
    return counts;
  }

  void judge_choices(const Stage& stage, double score_noise, Report& report) const {
    const bool is_hashed = runner_.is_hashed(stage.name, input_.layer);
    if (is_hashed && input_.ids.empty()) return;
    const Agreement own = agreement(stage, verdict_);
    report.choices.push_back({name_of(stage.name), agreement(stage, figures_), own});
    if (!own.is_beyond(is_hashed ? 0 : score_noise)) return;
    const Tensor& lists = verdict_.at(std::string(stage.name));
    const auto padded = [&](const std::vector<Chosen>& rows) {
      Tensor matrix = Tensor::from(std::vector<float>(lists.size(), -1), lists.shape());
      for (int64_t row = 0; row < lists.rows(); ++row)
        std::copy_n(rows[row].begin(), std::min(std::ssize(rows[row]), lists.cols()), matrix.row<float>(row));
      return matrix;
    };
    const auto stats =
        ErrorStats::of(padded(choices_.at(stage.name)), padded(read_choices(stage, lists)), NoiseFloor{});
    report.add(name_of(stage.name), lists.shape(), stats, nullptr, true, [&] { return own.cause(); });
  }

  LayerRunner& runner_;
  const LayerInput& input_;
  const Replay& replay_;
  std::vector<Stage> stages_;
  Stages captured_;
  ChoicesByStage choices_;
  Stages figures_;  ///< of the run that the figures are measured from
  Stages verdict_;  ///< of the run that the verdict rests on
};

}  // namespace

std::unique_ptr<LayerRunner> open_runner(const models::Family& family, const models::LayerRequest& request) {
  require(!family.stages.inputs.empty() && !family.stages.layer.empty(), "the family ", family.name,
          " has no table of stages, which check and diff need");
  return family.open_layers != nullptr ? family.open_layers(request) : std::make_unique<models::DecoderRunner>(request);
}

RecordedLayer record_layer(Context& ctx, LayerRunner& runner, const StageTable& table, const LayerInput& input) {
  std::vector<std::string> names = names_of(stages_of(table, input));
  std::ranges::copy(names_of(table.inputs), std::back_inserter(names));
  const auto watched = std::make_shared<Feeder>(runner, table, input, names);
  const auto fused = std::make_shared<Feeder>(runner, table, input, std::vector<std::string>{"out"});
  const auto stages = [watched, &table, input] {
    std::vector<io::NamedTensor> all;
    for (const auto& [name, values] : watched->stages()) all.push_back({full_name(table, input, name), values});
    return all;
  };
  return {stages, [fused] { return fused->stages().at("out"); },
          runner.run(ctx, input, std::array{nn::Probe(*watched), nn::Probe(*fused)})};
}

std::set<std::string> replay_layer(LayerRunner& runner, const LayerInput& input, const Replay& replay, Report& report) {
  const std::string prefix = replay.stages.prefix(input.layer);
  std::set<std::string> names;
  if (const std::optional<Graph> graph = runner.graph(input)) {
    require(replay.feeding != Feeding::norm2 || replay.captures.has(prefix + "norm2"), "--reference-input needs ",
            prefix, "norm2, which ", replay.captures.path(), " lacks");
    replay_graph(*graph, input.layer, replay, report);
    for (const Step& step : graph->steps) names.insert(prefix + step.name);
  } else {
    ProbeReplay(runner, input, replay).judge(report);
    for (const Stage& stage : stages_of(replay.stages, input))
      names.insert(full_name(replay.stages, input, stage.name));
  }
  return names;
}

}  // namespace halfbyte::verify
