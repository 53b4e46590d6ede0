// Compares two traces. Without the model, a stage's noise floor is the error measured at the stages before it, plus
// what the operations since then can add.
#include <algorithm>
#include <cmath>
#include <deque>
#include <tuple>
#include <utility>

#include "core/error.h"
#include "verify/diff.h"
#include "verify/unseen_routers.h"

namespace halfbyte::verify {
namespace {

using models::layer_of, models::role_of, models::Stage, models::StageTable, models::Work;

constexpr int64_t kChunkElements = 1 << 20;
/// A stage reads no further back than this many, unless through the residual stream, which the norms carry on.
constexpr size_t kInheritedStages = 4;

/// Trained weights have outliers, which steer inherited error into a few places. Measured on SmolLM2-135M.
constexpr double kTail = 5;

/// The layers supposed before an output of which the trace shows no layer.
constexpr double kUsualLayers = 32;

/// Tells from the table how much work lies between one stage and the next.
class Walk {
 public:
  explicit Walk(const StageTable& table) : table_(table) {}

  Work advance(std::string_view name) {
    if (const Stage* input = find_stage(table_.inputs, name)) return input->own;
    // The layers after the last one shown are unknown too, but errors add in squares, so one stands for several.
    if (find_stage(table_.outputs, name) != nullptr) return after_layers(reached_.steps > 0 ? 1 : kUsualLayers, {});
    const Stage* stage = find_stage(table_.layer, role_of(name));
    if (stage == nullptr) return {2, 1};
    const Work from = std::exchange(reached_, after_layers(static_cast<double>(layer_of(name)), stage->depth));
    return {std::max(reached_.steps - from.steps, 1.0), std::max(reached_.gemms - from.gemms, 0.0),
            std::max(reached_.attentions - from.attentions, 0.0)};
  }

 private:
  Work after_layers(double layers, const Work& more) const {
    const Work& layer = table_.layer.back().depth;
    return {layers * layer.steps + more.steps, layers * layer.gemms + more.gemms,
            layers * layer.attentions + more.attentions};
  }

  const StageTable& table_;
  Work reached_;
};

/// A trace with its stages in order of execution.
struct Trace {
  const io::TraceSource& source;
  std::vector<const io::TraceStage*> order;

  /// A few values, such as a schedule or a loss, cannot show how they were rounded, so the last stage tells.
  DType type_of(const io::TraceStage& stage) const {
    constexpr int64_t kFewValues = 16;
    const DType own = rounded_type(source, stage);
    if (own != DType::f32 || element_count(stage.shape) > kFewValues) return own;
    const DType last = rounded_type(source, *order.back());
    return is_eight_bit_float(last) ? own : coarser(own, last);
  }
};

/// One stage of both traces, read in the rows of the expected one.
class StagePair {
 public:
  StagePair(const io::TraceSource& actual, const io::TraceSource& expected, const std::string& name)
      : actual_(actual), expected_(expected), got_(actual.stage(name)), wanted_(expected.stage(name)) {
    require(squeezed(got_.shape) == squeezed(wanted_.shape), got_.where, " has the shape ", got_.shape, ", but ",
            wanted_.where, " has ", wanted_.shape);
  }

  const io::TraceStage& stage() const { return wanted_; }
  int64_t chunk_rows() const {
    // Where only one side's last axis is 1, chunks must still end on the rows of both.
    if (got_.cols() > wanted_.cols()) return std::max<int64_t>(kChunkElements / got_.cols(), 1) * got_.cols();
    return std::max<int64_t>(kChunkElements / std::max<int64_t>(wanted_.cols(), 1), 1);
  }
  Tensor expected(int64_t begin, int64_t end) const { return expected_.rows(wanted_.name, begin, end); }
  Tensor actual(int64_t begin, int64_t end) const {
    return actual_.rows(got_.name, own_row(begin), own_row(end)).reshape({end - begin, wanted_.cols()});
  }
  bool holds_one_integer_type() const { return got_.dtype == wanted_.dtype && step_noise(got_.dtype) == 0; }
  bool has_same_bits(int64_t begin, int64_t end) const {
    const bool is_one_type = got_.dtype == wanted_.dtype;
    const Tensor got = is_one_type ? actual_.stored_rows(got_.name, own_row(begin), own_row(end)) : actual(begin, end);
    const Tensor wanted = is_one_type ? expected_.stored_rows(wanted_.name, begin, end) : expected(begin, end);
    return verify::has_same_bits(got, wanted);
  }

  /// The expected rows plus the error that earlier stages pass on, where that needs no weights: through SwiGLU, and
  /// into a residual stream. Outliers and cancellation make these steps amplify without bound.
  Tensor propagated(const StageTable& table, int64_t begin, int64_t end) const {
    const bool is_swiglu = role_of(wanted_.name) == "activated";
    std::vector<std::string> terms;
    if (is_swiglu) terms = {sibling("fc1")};
    if (role_of(wanted_.name) == "out" && wanted_.name.starts_with(table.stem)) {
      for (const std::string_view term : table.residual_terms)
        terms.push_back(cat(table.prefix(layer_of(wanted_.name) - (term == "out" ? 1 : 0)), term));
    }
    Tensor sum;
    for (const std::string& term : terms) {
      const int64_t cols = (is_swiglu ? 2 : 1) * wanted_.cols();
      if (!has_rows(actual_, term, cols) || !has_rows(expected_, term, cols)) continue;
      if (!sum) sum = expected(begin, end);
      for (const io::TraceSource* source : {&actual_, &expected_}) {
        const Tensor rows = source->rows(term, begin, end);
        const Tensor values = is_swiglu ? activate(Mistake::none, rows) : rows;
        const float sign = source == &actual_ ? 1 : -1;
        for (int64_t i = 0; i < sum.size(); ++i) sum.data<float>()[i] += sign * values.data<float>()[i];
      }
    }
    return sum;
  }

  /// Counts the rows' top-k choices. Returns the expected rows, but the actual ones where the choices differ, so that
  /// only the count judges those.
  Tensor count_choices(const Stage& stage, int64_t begin, int64_t end, Agreement& agreement) const {
    const Tensor got = actual(begin, end);
    Tensor noisy = expected(begin, end);
    const std::vector<Chosen> chosen = read_choices(stage, got);
    const std::vector<Chosen> wanted = read_choices(stage, noisy);
    for (int64_t row = 0; row < got.rows(); ++row) {
      agreement.add(chosen[row], wanted[row]);
      if (chosen[row] != wanted[row] || stage.kind == Stage::Kind::indices)
        copy(got.slice_rows(row, row + 1), noisy.slice_rows(row, row + 1));
    }
    return noisy;
  }

  /// Looks at the chunk that holds the worst element.
  Cause find_cause(const ErrorStats& stats) const {
    const int64_t begin = stats.worst_row() / chunk_rows() * chunk_rows();
    const int64_t end = std::min(begin + chunk_rows(), wanted_.rows());
    NoiseFloor floor = stats.floor();
    floor.by_row.clear();
    if (const std::vector<float>& by_row = stats.floor().by_row; std::ssize(by_row) == wanted_.rows())
      floor.by_row.assign(by_row.begin() + begin, by_row.begin() + end);
    const std::string fc1 = sibling("fc1");
    const bool has_fc1 = role_of(wanted_.name) == "activated" && has_rows(actual_, fc1, 2 * wanted_.cols());
    Cause cause = find_pattern(wanted_.name, actual(begin, end), expected(begin, end),
                               has_fc1 ? actual_.rows(fc1, begin, end) : Tensor(), floor);
    if (end - begin < wanted_.rows() && cause.kind != "unknown")
      cause.phrase += cat(", judging by rows ", begin, "-", end - 1);
    return cause;
  }

 private:
  std::string sibling(std::string_view role) const {
    return cat(wanted_.name.substr(0, wanted_.name.size() - role_of(wanted_.name).size()), role);
  }
  bool has_rows(const io::TraceSource& source, const std::string& name, int64_t cols) const {
    const io::TraceStage* stage = source.find(name);
    return stage != nullptr && stage->rows() == wanted_.rows() && stage->cols() == cols;
  }
  int64_t own_row(int64_t row) const { return row * wanted_.cols() / got_.cols(); }

  const io::TraceSource& actual_;
  const io::TraceSource& expected_;
  const io::TraceStage& got_;
  const io::TraceStage& wanted_;
};

/// FP4 activations' scales and codes lie on a coarse grid. An input rounded to 16 bits sends some to the next point.
double grid_noise(std::string_view stage, DType run_type) {
  if (step_noise(run_type) <= step_noise(DType::f32)) return 0;
  return stage == "act_block_scales" ? step_noise(DType::e4m3) : stage == "act_values" ? step_noise(DType::e5m2) : 0;
}

/// Errors by row, for a stage that splits each token into more or fewer rows, such as heads. Empty if they do not fit.
std::vector<float> for_rows(const std::vector<float>& errors, int64_t rows) {
  const int64_t most = std::max(std::ssize(errors), rows);
  if (errors.empty() || rows == 0 || most % rows != 0 || most % std::ssize(errors) != 0) return {};
  std::vector<float> fitted(static_cast<size_t>(rows));
  for (int64_t i = 0; i < most; ++i) {
    float& error = fitted[i / (most / rows)];
    error = std::max(error, errors[i / (most / std::ssize(errors))]);
  }
  return fitted;
}

/// `may_regroup` lets errors by row pass between stages with different numbers of rows for each token.
NoiseFloor floor_after(const std::deque<NoiseFloor>& inherited, Work work, const Stage& stage, const Numbers& numbers,
                       DType stage_type, int64_t rows, bool may_regroup) {
  const bool is_diluted = stage.kind == Stage::Kind::diluted && work.attentions == 1;
  if (is_diluted) work.steps = std::min(work.steps, 4.0);
  if (step_noise(stage_type) == 0) return {};
  const double attention = std::hypot(score_noise(numbers.attention), mixing_noise(numbers.attention));
  const double step = step_noise(coarser(numbers.dtype, stage_type));
  // Over several layers that the trace does not show, the error of some rows grows much faster than that of others.
  const double unseen = work.attentions > 1 ? 2 : 1;
  const double own = unseen * std::sqrt(work.steps * step * step + work.gemms * std::pow(quantizing_noise(numbers), 2) +
                                        work.attentions * attention * attention);
  // A softmax turns relative errors of q and k into absolute ones of logits, which are usually larger than 1.
  // In a row that attends sharply they count for more again.
  const double gain = work.attentions > 0 && !is_diluted ? 2 : 1;
  // The error of the last two steps and of the input's last rounding is still spread evenly.
  NoiseFloor floor{
      .relative = own, .even = step * std::sqrt(std::min(work.steps, 2.0) + 0.3), .tail = kTail, .is_estimate = true};
  for (const NoiseFloor& earlier : inherited) {
    floor.relative = std::max(floor.relative, std::hypot(own, gain * earlier.relative));
    const bool fits = may_regroup || std::ssize(earlier.by_row) == rows;
    const std::vector<float> by_row = fits ? for_rows(earlier.by_row, rows) : std::vector<float>();
    if (by_row.empty()) continue;
    floor.by_row.resize(by_row.size());
    // Attention may hand any row the error of the worst one.
    if (work.attentions > 0 && rows > 0)
      floor.relative = std::max<double>(floor.relative, std::ranges::max(earlier.by_row));
    for (int64_t row = 0; row < rows; ++row)
      floor.by_row[row] = std::max(floor.by_row[row], static_cast<float>(std::hypot(own, gain * gain * by_row[row])));
  }
  return floor;
}

/// The error that later stages inherit: the larger of the total and the median row's, since a few large rows can hide
/// the others' error until a norm. After a differing top-k choice the total is that row's alone, so only the median
/// counts.
NoiseFloor measured(const ErrorStats& stats, bool has_other_rows) {
  NoiseFloor error{std::isfinite(stats.relative()) ? stats.relative() : 0, stats.error_by_row()};
  if (error.by_row.empty()) return error;
  std::vector<float> sorted = error.by_row;
  std::ranges::nth_element(sorted, sorted.begin() + std::ssize(sorted) / 2);
  error.relative = std::max<double>(has_other_rows ? 0 : error.relative, sorted[sorted.size() / 2]);
  return error;
}

Numbers noisier(Numbers first, const Numbers& second) {
  if (quantizing_noise(second) > quantizing_noise(first))
    std::tie(first.precision, first.recipe) = std::tie(second.precision, second.recipe);
  return {coarser(first.dtype, second.dtype), first.precision, first.recipe,
          std::max(first.attention, second.attention), first.fp8_cache || second.fp8_cache};
}

}  // namespace

Report diff_traces(const io::TraceSource& actual, const io::TraceSource& expected, const LoadOptions& asked, bool exact,
                   const Progress& progress) {
  const Numbers numbers = chosen_numbers(asked, noisier(declared_numbers(actual), declared_numbers(expected)));
  const StageTable table = table_for(actual);
  const Trace got{actual, execution_order(actual, table)};
  const Trace wanted{expected, execution_order(expected, table)};
  Report report{actual.path(), expected.path(), numbers};
  for (const Trace* trace : {&got, &wanted}) {
    if (table.modalities != nullptr && report.modalities.empty()) report.modalities = table.modalities(trace->source);
    for (const io::TraceStage* stage : trace->order) {
      if (!actual.has(stage->name) || !expected.has(stage->name)) report.skipped.push_back(stage->name);
    }
  }

  const bool follows_expected = !actual.metadata().contains("order") && expected.metadata().contains("order");
  const std::vector<const io::TraceStage*>& order = follows_expected ? wanted.order : got.order;
  Walk walk(table);
  UnseenRouters unseen_routers(table, actual, expected);
  ThreadPool threads(asked.threads);
  bool has_other_rows = false;
  std::deque<NoiseFloor> inherited;
  for (int64_t index = 0; index < std::ssize(order); ++index) {
    const std::string& name = order[index]->name;
    if (!actual.has(name) || !expected.has(name)) continue;
    const StagePair pair(actual, expected, name);
    const int64_t rows = pair.stage().cols() > 0 ? pair.stage().rows() : 0;
    const DType type = coarser(got.type_of(actual.stage(name)), wanted.type_of(pair.stage()));
    const Stage* known = find_stage(table.layer, role_of(name));
    const Stage stage = known != nullptr ? *known : Stage{};
    const bool is_in_layer = name.starts_with(table.stem);
    const bool is_by_token = table.modalities == nullptr && (is_in_layer || name == table.outputs[0].name);
    NoiseFloor floor = floor_after(inherited, walk.advance(name), stage, numbers, type, rows, is_by_token);
    floor.relative = std::max(floor.relative, grid_noise(name, report.assumed.dtype));
    if (numbers.fp8_cache && is_in_layer) floor.relative = std::hypot(floor.relative, step_noise(DType::e4m3));
    const bool is_choice = !exact && (stage.kind == Stage::Kind::indices || stage.is_top_k_view());
    Agreement agreement;
    const auto noisy = [&, noise = floor.relative](int64_t begin, int64_t end) {
      if (is_choice) return pair.count_choices(stage, begin, end, agreement);
      if (exact) return Tensor();
      if (stage.kind == Stage::Kind::scores) return with_score_noise(pair.expected(begin, end), noise);
      return pair.propagated(table, begin, end);
    };
    // The statistics are of f32 values, which merge neighbouring integers beyond 2^24.
    const bool needs_equal_bits = exact || (pair.holds_one_integer_type() && !is_choice);
    bool has_unequal_bits = false;
    const auto compare = [&](NoiseFloor allowed) {
      ErrorStats all(rows, pair.stage().cols(), std::move(allowed));
      for (int64_t begin = 0; begin < rows; begin += pair.chunk_rows()) {
        const int64_t end = std::min(begin + pair.chunk_rows(), rows);
        all.add(pair.actual(begin, end), pair.expected(begin, end), noisy(begin, end), threads);
        has_unequal_bits = has_unequal_bits || (needs_equal_bits && !pair.has_same_bits(begin, end));
        if (progress) progress(index, std::ssize(order));
      }
      return all;
    };
    ErrorStats stats = compare(exact ? NoiseFloor{} : std::move(floor));
    Excuse excuse;
    if (const int64_t routers = unseen_routers.before(name); routers > 0 && !exact && !is_choice && stats.diverges()) {
      excuse = excuse_other_experts(stats, routers);
      if (excuse.rows > 0) stats = compare(excuse.floor);
    }
    const bool has_other_choices = agreement.is_beyond(std::max(stats.floor().relative, step_noise(numbers.dtype)));
    report.add(name, pair.stage().shape, stats, nullptr, has_unequal_bits || has_other_choices || stats.diverges(),
               [&] { return has_other_choices ? agreement.cause() : pair.find_cause(stats); });
    report.stages.back().excused_rows = excuse.rows;
    if (is_choice) report.choices.push_back({name, agreement});
    if (stage.kind == Stage::Kind::indices) continue;
    if (stats.relative() > 0) report.assumed.dtype = coarser(report.assumed.dtype, type);
    has_other_rows = has_other_rows || agreement.differing_rows + excuse.rows > 0;
    inherited.push_back(measured(stats, has_other_rows));
    if (inherited.size() > kInheritedStages) inherited.pop_front();
  }
  require(!report.stages.empty(), actual.path(), " and ", expected.path(), " have no stage in common",
          got.order.empty() ? "" : cat(": the second has no ", got.order.back()->name));
  return report;
}

}  // namespace halfbyte::verify
