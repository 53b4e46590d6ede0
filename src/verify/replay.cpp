#include "verify/replay.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/error.h"
#include "verify/lane.h"
#include "verify/patterns.h"

namespace halfbyte::jobs::compare {
namespace {

using Names = std::set<std::string>;

class Replayer {
 public:
  Replayer(Context& ctx, const Graph& graph, const io::TraceSource& captures, const Replay& replay)
      : ctx_(ctx), bench_(graph, captures, replay.prefix), graph_(graph), replay_(replay) {
    for (const Step& step : graph.steps) {
      const io::TraceStage* stage = bench_.stage(step.name);
      // A stage stored in 8 bits is not what the run went on with.
      if (stage != nullptr && !is_eight_bit_float(stage->dtype)) captured_.insert(step.name);
    }
  }

  void run(Report& report) {
    Names fed = replay_.feeding == Feeding::all ? captured_ : Names{};
    if (replay_.feeding == Feeding::norm2) fed.insert("norm2");
    Context& figures = replay_.figures != nullptr ? *replay_.figures : ctx_;
    std::array lanes{
        Lane(figures, bench_, {replay_.reference, fed}, false), Lane(figures, bench_, {replay_.run, fed}, true),
        Lane(ctx_, bench_, {replay_.run, captured_}, false), Lane(ctx_, bench_, {replay_.run, captured_}, true)};
    const Step* end = graph_.steps.data() + graph_.steps.size();
    while (end != graph_.steps.data() && bench_.stage(end[-1].name) == nullptr) --end;
    for (const Step* step = graph_.steps.data(); step != end; ++step) {
      std::array<Tensor, 4> values;
      for (size_t i = 0; i < lanes.size(); ++i) {
        replay_.poll();
        values.at(i) = lanes.at(i).output(*step);
      }
      bench_.forget_results();
      if (bench_.stage(step->name) != nullptr) judge(*step, values, report);
      Names needed;
      for (const Step* later = step + 1; later != end; ++later)
        needed.insert(later->inputs.begin(), later->inputs.end());
      for (Lane& lane : lanes) lane.keep(needed);
      bench_.keep_captured(needed);
      bench_.forget_results();
    }
  }

 private:
  Tally tally(const Step& step, const Tensor& expected, const Tensor& honest) {
    const DType stored = bench_.stage(step.name)->dtype;
    return Tally::of(bench_.captured(step.name), expected, honest, is_eight_bit_float(stored) ? step_noise(stored) : 0);
  }

  /// The stage against one plan, from its captured inputs.
  Tally try_plan(const Step& step, const LanePlan& plan) {
    replay_.poll();
    return tally(step, Lane(ctx_, bench_, plan, false).output(step), Lane(ctx_, bench_, plan, true).output(step));
  }

  void judge(const Step& step, const std::array<Tensor, 4>& values, Report& report) {
    const std::string name = replay_.shown_prefix + step.name;
    const Tensor actual = bench_.captured(step.name);
    const Tally shown = replay_.exact ? Tally::of(actual, values[0], Floor{}) : tally(step, values[0], values[1]);
    Tally own = tally(step, values[2], values[3]);
    if (own.diverges() && replay_.run.numbers.precision == Precision::w4a4 &&
        replay_.run.numbers.dtype == DType::bf16) {
      // Runtimes differ in whether the activations' global scale is bf16, and either is right.
      Arithmetic other = replay_.run;
      other.rounds_global_scale = !other.rounds_global_scale;
      if (Tally second = try_plan(step, {other, captured_}); second.relative() < own.relative()) own = second;
    }
    const bool diverges = replay_.exact
                              ? std::memcmp(actual.data(), values[0].data(), static_cast<size_t>(actual.bytes())) != 0
                              : own.diverges();
    report.add(name, actual.shape(), shown, replay_.exact ? nullptr : &own, diverges, replay_.modalities);
    if (report.wants_cause()) report.set_cause(own.diverges() ? find_cause(step, own, values[2]) : Cause{});
  }

  /// The steps between the captured stages and this one, itself included.
  void add_suspects(const Step& step, std::vector<const Step*>& suspects) const {
    if (std::ranges::find(suspects, &step) != suspects.end()) return;
    suspects.push_back(&step);
    for (const std::string& name : step.inputs) {
      const Step* earlier = graph_.find(name);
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

  Cause find_cause(const Step& step, const Tally& own, const Tensor& expected) {
    std::vector<const Step*> suspects;
    add_suspects(step, suspects);
    // What comes before a mistake is computed once.
    try_plan(step, {replay_.run, captured_});
    const size_t shared = bench_.results();
    Cause best;
    double least = own.relative();
    for (const KnownMistake& known : known_mistakes()) {
      for (const Names& places : places_of(known.mistake, suspects)) {
        const Tally left = try_plan(step, {replay_.run, captured_, known.mistake, places});
        bench_.forget_results(shared);
        if (!explains(left, own.relative()) || left.relative() >= least) continue;
        least = left.relative();
        best = known.cause();
        if (places.size() == 1 && !places.contains(step.name)) best.phrase += cat(" (at ", *places.begin(), ")");
      }
    }
    if (least < own.relative()) return best;
    return find_pattern(step.name, bench_.captured(step.name), expected, {}, own.floor());
  }

  Context& ctx_;
  Bench bench_;
  const Graph& graph_;
  const Replay& replay_;
  Names captured_;
};

}  // namespace

void replay_block(Context& ctx, const Graph& graph, const io::TraceSource& captures, const Replay& replay,
                  Report& report) {
  Replayer(ctx, graph, captures, replay).run(report);
}

}  // namespace halfbyte::jobs::compare
