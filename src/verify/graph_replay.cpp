// Judges a layer's captured stages against its graph. Four runs of the graph go beside the captures: for the figures
// and for the verdict, each an exact run and a noisy one, whose distance is the noise floor.
#include <algorithm>
#include <array>
#include <cmath>

#include "core/error.h"
#include "core/random.h"
#include "verify/replay.h"

namespace halfbyte::verify {
namespace {

using Names = std::set<std::string>;

/// A few units in f32's last place: all that a reciprocal in place of a division changes.
constexpr float kNudge = 0x1p-21F;
/// Moving every tie is the worst case and not a sample, so it is scaled down to just over 1 / the verdict's margin.
constexpr float kShareOfTies = 0.45F;

/// Null if no step makes it.
const Step* find_step(const Graph& graph, std::string_view name) {
  const auto found = std::ranges::find(graph.steps, name, &Step::name);
  return found == graph.steps.end() ? nullptr : &*found;
}

/// What the runs of one graph share: the captured stages, and results that more than one of them needs.
class StageCache {
 public:
  StageCache(const Graph& graph, const io::TraceSource& captures, std::string prefix)
      : graph_(graph), captures_(captures), prefix_(std::move(prefix)) {}

  const Graph& graph() const { return graph_; }
  /// Null if it was not captured.
  const io::TraceStage* stage(const std::string& step) const { return captures_.find(prefix_ + step); }

  /// Throws unless the captured stage fits `shape`. Axes of extent 1 do not count, and a row may be split into heads.
  void accept(const std::string& step, const Shape& shape) {
    const io::TraceStage& found = *stage(step);
    const auto first = std::ranges::find_if(found.shape, [](int64_t extent) { return extent != 1; });
    require(element_count(found.shape) == element_count(shape) && (shape[0] == 1 || *first == shape[0]), found.where,
            " has the shape ", found.shape, ", but the model gives ", step, " the shape ", shape);
    require(step_noise(found.dtype) > 0, found.where, " is ", name_of(found.dtype), ", not floating-point");
    shapes_[step] = shape;
  }

  /// Of a step that was accepted.
  Tensor captured(const std::string& step) {
    Tensor& kept = captured_[step];
    return kept ? kept : kept = captures_.rows(prefix_ + step, 0, stage(step)->rows()).reshape(shapes_.at(step));
  }

  void keep_captured(const Names& steps) {
    std::erase_if(captured_, [&](const auto& entry) { return !steps.contains(entry.first); });
  }

  /// `verify::compute`, once for the same arguments.
  Tensor compute(Context& ctx, const Step& step, const std::vector<Tensor>& inputs, const Arithmetic& arithmetic,
                 Mistake mistake) {
    const auto is_same = [](const Tensor& first, const Tensor& second) { return first.data() == second.data(); };
    for (const Result& result : results_) {
      if (result.ctx == &ctx && result.step == &step && result.arithmetic == arithmetic && result.mistake == mistake &&
          std::ranges::equal(result.inputs, inputs, is_same)) {
        return result.value;
      }
    }
    const Tensor value = verify::compute(ctx, graph_, step, inputs, arithmetic, mistake);
    results_.push_back({&ctx, &step, inputs, arithmetic, mistake, value});
    return value;
  }

  /// Drops the results after the first `kept`.
  void forget_results(size_t kept = 0) { results_.resize(kept); }
  size_t results() const { return results_.size(); }

 private:
  struct Result {
    const Context* ctx = nullptr;
    const Step* step = nullptr;
    std::vector<Tensor> inputs;
    Arithmetic arithmetic;
    Mistake mistake = Mistake::none;
    Tensor value;
  };

  const Graph& graph_;
  const io::TraceSource& captures_;
  std::string prefix_;
  std::map<std::string, Shape> shapes_;
  std::map<std::string, Tensor> captured_;
  std::vector<Result> results_;
};

struct RunPlan {
  Arithmetic arithmetic{};
  Names fed{};  ///< later steps read the captured value of these
  Mistake mistake = Mistake::none;
  Names mistaken{};  ///< the steps that make it
};

/// Computes steps on demand and keeps them.
class ReferenceRun {
 public:
  /// A noisy run adds, at each step, random error of the size that the arithmetic's dtype and modes explain.
  ReferenceRun(Context& ctx, StageCache& cache, RunPlan plan, bool is_noisy)
      : ctx_(ctx), cache_(cache), plan_(std::move(plan)), is_noisy_(is_noisy) {}

  Tensor output(const Step& step) {
    if (const auto found = outputs_.find(step.name); found != outputs_.end()) return found->second;
    std::vector<Tensor> inputs;
    inputs.reserve(step.inputs.size());
    for (const std::string& name : step.inputs) inputs.push_back(input(name));
    const Mistake mistake = plan_.mistaken.contains(step.name) ? plan_.mistake : Mistake::none;
    return outputs_[step.name] = is_noisy_ ? noisy_output(step, inputs, mistake)
                                           : cache_.compute(ctx_, step, inputs, plan_.arithmetic, mistake);
  }

  void keep(const Names& steps) {
    // Later steps read the capture of a stage that is fed, not this run's output.
    std::erase_if(outputs_,
                  [&](const auto& entry) { return !steps.contains(entry.first) || plan_.fed.contains(entry.first); });
  }

 private:
  Tensor input(const std::string& name) {
    if (plan_.fed.contains(name)) return cache_.captured(name);
    const Step* step = find_step(cache_.graph(), name);
    return step != nullptr ? output(*step) : cache_.graph().given.at(name);
  }

  Tensor noisy_output(const Step& step, std::vector<Tensor> inputs, Mistake mistake) {
    const Numbers& numbers = plan_.arithmetic.numbers;
    if (step.kind == Step::Kind::linear) return noisy_linear(step, inputs[0], mistake);
    double noise = step_noise(numbers.dtype);
    if (step.kind == Step::Kind::attention) {
      // Errors in the logits grow with their size, whether from 8-bit operands or from rounding the logits themselves.
      for (const int operand : {0, 1})
        inputs[operand] =
            perturb(inputs[operand], std::hypot(noise, score_noise(numbers.attention)), step.inputs[operand]);
      noise = std::hypot(noise, mixing_noise(numbers.attention));
    }
    if (step.kind == Step::Kind::delta) {
      // The convolution's results are rounded, and tensor cores round the state and two more operands on the way.
      for (const int operand : {0, 1}) inputs[operand] = perturb(inputs[operand], noise, step.inputs[operand]);
      noise *= 2;
    }
    return perturb(cache_.compute(ctx_, step, inputs, plan_.arithmetic, mistake), noise, step.name);
  }

  Tensor noisy_linear(const Step& step, Tensor x, Mistake mistake) {
    const Arithmetic& arithmetic = plan_.arithmetic;
    const Numbers& numbers = arithmetic.numbers;
    const auto uses = [&](Recipe recipe) {
      return std::ranges::any_of(step.parts, [&](const LinearWeights& part) {
        return can_quantize(part, numbers) && recipe_of(part, numbers, mistake) == recipe;
      });
    };
    const auto may_quantize = [&](const LinearWeights& part) { return can_quantize(part, numbers); };
    const bool is_quantized = std::ranges::any_of(step.parts, may_quantize) && !uses(Recipe::wide);
    const bool is_fed = plan_.fed.contains(step.inputs[0]);
    // Any difference in an input may move a code. In f32 that is too rare for one sample to show, so take bf16's rate.
    if (is_quantized && !is_fed && numbers.dtype == DType::f32) x = perturb(x, step_noise(DType::bf16), "input");

    double noise = step_noise(numbers.dtype);
    if (uses(Recipe::wide) && mistake != Mistake::wide_input) noise = std::hypot(noise, quantizing_noise(numbers));
    if (uses(Recipe::e4m3_token)) noise = std::hypot(noise, kFp8SumNoise);
    if (uses(Recipe::int8_hadamard)) {
      // The order of the rotation's sums may move a code in a row. A step is sqrt(12) of the RMS error that it leaves.
      const double step_size = quantizing_noise({DType::f32, Precision::w4a8, Recipe::int8_block}) * std::sqrt(12.0);
      noise = std::hypot(noise, step_size / std::sqrt(static_cast<double>(x.cols())));
    }
    const Tensor y = cache_.compute(ctx_, step, {x}, arithmetic, mistake);
    Tensor noisy = perturb(y, noise, step.name);
    if (!uses(Recipe::nvfp4) || !is_fed || !arithmetic.may_move_ties) return noisy;
    for (const float nudge : {1 - kNudge, 1 + kNudge}) {
      const Tensor moved = compute(ctx_, cache_.graph(), step, {x}, arithmetic, mistake, nudge);
      for (int64_t i = 0; i < y.size(); ++i)
        noisy.data<float>()[i] += kShareOfTies * (moved.data<float>()[i] - y.data<float>()[i]);
    }
    return noisy;
  }

  // Each element moves by exactly its RMS error, up or down, so that no floor is raised by an unlucky draw.
  Tensor perturb(const Tensor& x, double relative, std::string_view seed) const {
    const Random random = Random(0).fork(cat(seed, relative));
    Tensor out = Tensor::empty(x.shape(), DType::f32);
    ctx_.threads().run(x.rows(), [&](int64_t row, int /*worker*/) {
      const auto* values = x.row<float>(row);
      auto* moved = out.row<float>(row);
      const int64_t cols = x.cols();
      const double usual = mean_square(values, cols);
      for (int64_t col = 0; col < cols; ++col) {
        const double value = values[col];
        const double sign = 1 - 2 * static_cast<double>(random.bits(row * cols + col) % 2);
        moved[col] = static_cast<float>(value + sign * relative * std::sqrt((value * value + usual) / 2));
      }
    });
    return out;
  }

  Context& ctx_;
  StageCache& cache_;
  RunPlan plan_;
  bool is_noisy_;
  std::map<std::string, Tensor> outputs_;
};

class GraphReplay {
 public:
  GraphReplay(const Graph& graph, const Replay& replay, const std::string& prefix)
      : ctx_(replay.verdict_ctx),
        cache_(graph, replay.captures, prefix),
        graph_(graph),
        replay_(replay),
        shown_prefix_(replay.hides_prefix ? "" : prefix) {
    for (const Step& step : graph.steps) {
      const io::TraceStage* stage = cache_.stage(step.name);
      // A stage stored in 8 bits is not what the run went on with.
      if (stage != nullptr && !is_eight_bit_float(stage->dtype)) captured_.insert(step.name);
    }
  }

  void run(Report& report) {
    Names fed = replay_.feeding == Feeding::all ? captured_ : Names{};
    if (replay_.feeding == Feeding::norm2) fed.insert("norm2");
    Context& figures = replay_.figures_ctx;
    std::array runs{ReferenceRun(figures, cache_, {replay_.reference, fed}, false),
                    ReferenceRun(figures, cache_, {replay_.run, fed}, true),
                    ReferenceRun(ctx_, cache_, {replay_.run, captured_}, false),
                    ReferenceRun(ctx_, cache_, {replay_.run, captured_}, true)};
    const Step* end = graph_.steps.data() + graph_.steps.size();
    while (end != graph_.steps.data() && cache_.stage(end[-1].name) == nullptr) --end;
    for (const Step* step = graph_.steps.data(); step != end; ++step) {
      std::array<Tensor, 4> values;
      for (size_t i = 0; i < runs.size(); ++i) {
        replay_.poll();
        values.at(i) = runs.at(i).output(*step);
      }
      cache_.forget_results();
      if (cache_.stage(step->name) != nullptr) judge(*step, values, report);
      Names needed;
      for (const Step* later = step + 1; later != end; ++later)
        needed.insert(later->inputs.begin(), later->inputs.end());
      for (ReferenceRun& run : runs) run.keep(needed);
      cache_.keep_captured(needed);
      cache_.forget_results();
    }
  }

 private:
  ErrorStats measure(const Step& step, const Tensor& expected, const Tensor& noisy) {
    const DType stored = cache_.stage(step.name)->dtype;
    return ErrorStats::of(cache_.captured(step.name), expected, noisy,
                          is_eight_bit_float(stored) ? step_noise(stored) : 0, ctx_.threads());
  }

  /// The stage against one plan, from its captured inputs.
  ErrorStats try_plan(const Step& step, const RunPlan& plan) {
    replay_.poll();
    return measure(step, ReferenceRun(ctx_, cache_, plan, false).output(step),
                   ReferenceRun(ctx_, cache_, plan, true).output(step));
  }

  void judge(const Step& step, const std::array<Tensor, 4>& values, Report& report) {
    const std::string name = shown_prefix_ + step.name;
    cache_.accept(step.name, values[0].shape());
    const Tensor actual = cache_.captured(step.name);
    const ErrorStats shown =
        replay_.exact ? ErrorStats::of(actual, values[0], NoiseFloor{}) : measure(step, values[0], values[1]);
    ErrorStats own = measure(step, values[2], values[3]);
    if (own.diverges() && replay_.run.numbers.precision == Precision::w4a4 &&
        replay_.run.numbers.dtype == DType::bf16) {
      // Runtimes differ in whether the activations' global scale is bf16, and either is right.
      Arithmetic other = replay_.run;
      other.rounds_global_scale = !other.rounds_global_scale;
      if (ErrorStats second = try_plan(step, {other, captured_}); second.relative() < own.relative()) own = second;
    }
    const bool diverges = replay_.exact ? !has_same_bits(actual, values[0]) : own.diverges();
    report.add(name, actual.shape(), shown, replay_.exact ? nullptr : &own, diverges,
               [&] { return own.diverges() ? find_cause(step, own, values[2]) : Cause{}; });
  }

  /// The steps between the captured stages and this one, itself included.
  void add_suspects(const Step& step, std::vector<const Step*>& suspects) const {
    if (std::ranges::find(suspects, &step) != suspects.end()) return;
    suspects.push_back(&step);
    for (const std::string& name : step.inputs) {
      const Step* earlier = find_step(graph_, name);
      if (earlier != nullptr && !captured_.contains(name)) add_suspects(*earlier, suspects);
    }
  }

  /// A runtime may make a mistake wherever it can, or in one place.
  std::vector<Names> places_of(Mistake mistake, const std::vector<const Step*>& suspects) const {
    std::vector<Names> places(1);
    for (const Step* suspect : suspects) {
      if (!can_happen(mistake, graph_, *suspect, replay_.run.numbers)) continue;
      places[0].insert(suspect->name);
      places.push_back({suspect->name});
    }
    if (places.size() <= 2) places.pop_back();
    return places;
  }

  Cause find_cause(const Step& step, const ErrorStats& own, const Tensor& expected) {
    std::vector<const Step*> suspects;
    add_suspects(step, suspects);
    // What comes before a mistake is computed once.
    try_plan(step, {replay_.run, captured_});
    const size_t shared = cache_.results();
    Cause best;
    double least = own.relative();
    for (const KnownMistake& known : known_mistakes()) {
      for (const Names& places : places_of(known.mistake, suspects)) {
        const ErrorStats left = try_plan(step, {replay_.run, captured_, known.mistake, places});
        cache_.forget_results(shared);
        if (!explains(left, own.relative()) || left.relative() >= least) continue;
        least = left.relative();
        best = known.cause();
        if (places.size() == 1 && !places.contains(step.name)) best.phrase += cat(" (at ", *places.begin(), ")");
      }
    }
    if (least < own.relative()) return best;
    return find_pattern(step.name, cache_.captured(step.name), expected, {}, own.floor());
  }

  Context& ctx_;
  StageCache cache_;
  const Graph& graph_;
  const Replay& replay_;
  std::string shown_prefix_;
  Names captured_;
};

}  // namespace

void replay_graph(const Graph& graph, int64_t layer, const Replay& replay, Report& report) {
  GraphReplay(graph, replay, replay.stages.prefix(layer)).run(report);
}

}  // namespace halfbyte::verify
