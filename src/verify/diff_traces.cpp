// Without the model a stage's floor is what it inherits, as measured, and what the steps since then can add.
#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstring>
#include <deque>
#include <tuple>
#include <utility>

#include "core/error.h"
#include "verify/choices.h"
#include "verify/diff.h"
#include "verify/patterns.h"
#include "verify/report.h"

namespace halfbyte::jobs {
namespace {

using namespace compare;

constexpr int64_t kChunkElements = 1 << 20;
/// A stage reads no further back than this many, unless through the residual stream, which the norms carry on.
constexpr size_t kInheritedStages = 4;

/// Trained weights have outliers, which steer inherited error into a few places. Measured on SmolLM2-135M.
constexpr double kTail = 5;

/// Work done so far in a run.
struct Depth {
  double steps = 0;
  double products = 0;
  double attentions = 0;
  bool is_diluted = false;  ///< it ends just after one attention's residual sum
};

struct Role {
  std::string_view name;
  Depth in_block;
};

constexpr auto kRoles = std::to_array<Role>({{"norm1", {1, 0, 0}},
                                             {"qkv", {2, 1, 0}},
                                             {"qkvz", {2, 1, 0}},
                                             {"q", {3, 1, 0}},
                                             {"k", {3, 1, 0}},
                                             {"v", {3, 1, 0}},
                                             {"mixed", {5, 1, 1}},
                                             {"attention", {6, 2, 1}},
                                             {"delta", {6, 2, 1}},
                                             {"gated", {6, 2, 1}},
                                             {"attention_out", {6, 3, 1}},
                                             {"post_attention", {7, 3, 1}},
                                             {"norm2", {8, 3, 1}},
                                             {"fc1", {9, 4, 1}},
                                             {"activated", {10, 4, 1}},
                                             {"fc2", {11, 5, 1}},
                                             {"attn_in", {1, 0, 0}},
                                             {"kv", {3, 1, 0}},
                                             {"compressed_kv", {4, 2, 0}},
                                             {"index_k", {5, 2, 0}},
                                             {"index_scores", {6, 3, 0}},
                                             {"index_choices", {6, 3, 0}},
                                             {"index_mask", {6, 3, 0}},
                                             {"attn_out", {7, 3, 1}},
                                             {"attn_unrotated", {7, 3, 1}},
                                             {"wo_a", {7, 3, 1}},
                                             {"wo_b", {8, 3, 1}},
                                             {"moe_in", {8, 3, 1}},
                                             {"expert_choices", {9, 3, 1}},
                                             {"router", {9, 3, 1}},
                                             {"moe_out", {11, 5, 1}},
                                             {"out", {12, 5, 1}}});
constexpr auto kOutputs = std::to_array<std::string_view>(
    {"norm", "head_in", "logits", "velocity.video", "velocity.audio", "video", "audio"});
constexpr auto kInputs = std::to_array<std::string_view>(
    {"input_ids", "position_ids", "timesteps", "segments", "adaln_rows", "embedded", "streams", "weight", "sigmas"});
/// The blocks supposed before an output of which the trace shows no block.
constexpr double kUsualBlocks = 32;

Depth after_blocks(double blocks, const Depth& more) {
  const Depth block = kRoles.back().in_block;
  return {blocks * block.steps + more.steps, blocks * block.products + more.products,
          blocks * block.attentions + more.attentions};
}

/// N of "blocks.N.fc1", or 0.
int64_t block_of(std::string_view name) {
  int64_t block = 0;
  const std::string_view number = role_of(name.substr(0, name.rfind('.')));
  std::from_chars(number.data(), number.data() + number.size(), block);
  return block;
}

/// Tells from their names how much work lies between one stage and the next.
class Walk {
 public:
  Depth advance(std::string_view name) {
    if (std::ranges::find(kInputs, name) != kInputs.end()) return {1, 0, 0};
    const bool is_output = std::ranges::find(kOutputs, name) != kOutputs.end();
    // The blocks after the last one shown are unknown too, but errors add in squares, so one stands for several.
    if (is_output) return after_blocks(reached_.steps > 0 ? 1 : kUsualBlocks, {});
    const auto* role = std::ranges::find(kRoles, role_of(name), &Role::name);
    if (role == kRoles.end()) return {2, 1, 0};
    const Depth from = std::exchange(reached_, after_blocks(static_cast<double>(block_of(name)), role->in_block));
    Depth work{std::max(reached_.steps - from.steps, 1.0), std::max(reached_.products - from.products, 0.0),
               std::max(reached_.attentions - from.attentions, 0.0)};
    // Attention joins the residual stream as a small part of it, and its roundings shrink with it.
    work.is_diluted = (role->name == "norm2" || role->name == "post_attention") && work.attentions == 1;
    if (work.is_diluted) work.steps = std::min(work.steps, 4.0);
    return work;
  }

 private:
  Depth reached_;
};

/// A few values, such as a schedule or a loss, cannot show how they were rounded, so the trace's last stage tells.
DType type_in(const io::TraceSource& source, const io::TraceStage& stage) {
  constexpr int64_t kFewValues = 16;
  const DType own = rounded_type(source, stage);
  if (own != DType::f32 || element_count(stage.shape) > kFewValues) return own;
  const DType last = rounded_type(source, source.stages().back());
  return is_eight_bit_float(last) ? own : coarser(own, last);
}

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
  DType rounded_type() const { return coarser(type_in(actual_, got_), type_in(expected_, wanted_)); }
  bool holds_one_integer_type() const { return got_.dtype == wanted_.dtype && step_noise(got_.dtype) == 0; }
  bool has_same_bits(int64_t begin, int64_t end) const {
    const bool is_one_type = got_.dtype == wanted_.dtype;
    const Tensor got = is_one_type ? actual_.stored_rows(got_.name, own_row(begin), own_row(end)) : actual(begin, end);
    const Tensor wanted = is_one_type ? expected_.stored_rows(wanted_.name, begin, end) : expected(begin, end);
    return std::memcmp(got.data(), wanted.data(), static_cast<size_t>(got.bytes())) == 0;
  }

  /// The expected rows plus the error that earlier stages hand down, where that needs no weights: through SwiGLU, and
  /// into a language model's residual stream. Outliers and cancellation make these steps amplify without bound.
  Tensor handed_down(int64_t begin, int64_t end) const {
    const bool is_swiglu = role_of(wanted_.name) == "activated";
    std::vector<std::string> terms;
    if (is_swiglu) terms = {sibling("fc1")};
    if (role_of(wanted_.name) == "out" && wanted_.name.starts_with("layers."))
      terms = {cat("layers.", block_of(wanted_.name) - 1, ".out"), sibling("attention_out"), sibling("fc2")};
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

  /// Counts the rows' top-k choices, and returns an honest run's rows: a few choices may differ, and with them a row.
  Tensor count_choices(int64_t begin, int64_t end, Agreement& agreement) const {
    const std::string_view role = role_of(wanted_.name);
    const Tensor got = actual(begin, end);
    Tensor honest = expected(begin, end);
    const std::vector<Chosen> chosen = read_choices(role, got);
    const std::vector<Chosen> wanted = read_choices(role, honest);
    for (int64_t row = 0; row < got.rows(); ++row) {
      agreement.add(chosen[row], wanted[row]);
      if (chosen[row] != wanted[row] || lists_choices(role))
        copy(got.slice_rows(row, row + 1), honest.slice_rows(row, row + 1));
    }
    return honest;
  }

  /// Looks at the chunk that holds the worst element.
  Cause find_cause(const Tally& tally) const {
    const int64_t begin = tally.worst_row() / chunk_rows() * chunk_rows();
    const int64_t end = std::min(begin + chunk_rows(), wanted_.rows());
    Floor floor = tally.floor();
    floor.by_row.clear();
    if (const std::vector<float>& by_row = tally.floor().by_row; std::ssize(by_row) == wanted_.rows())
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

Floor floor_after(const std::deque<Floor>& inherited, const Depth& work, const Numbers& numbers, DType stage_type,
                  int64_t rows, bool by_token) {
  if (step_noise(stage_type) == 0) return {};
  const double attention = std::hypot(score_noise(numbers.attention), mixing_noise(numbers.attention));
  const double step = step_noise(coarser(numbers.dtype, stage_type));
  // Over several blocks that the trace does not show, some rows gather much more error than others.
  const double unseen = work.attentions > 1 ? 2 : 1;
  const double own =
      unseen * std::sqrt(work.steps * step * step + work.products * std::pow(quantizing_noise(numbers), 2) +
                         work.attentions * attention * attention);
  // A softmax turns relative errors of q and k into absolute ones of logits, which are usually larger than 1.
  // In a row that attends sharply they count for more again.
  const double gain = work.attentions > 0 && !work.is_diluted ? 2 : 1;
  // The latest roundings, and the input's last one, have passed through too little to gather.
  Floor floor{
      .relative = own, .even = step * std::sqrt(std::min(work.steps, 2.0) + 0.3), .tail = kTail, .is_guess = true};
  for (const Floor& earlier : inherited) {
    floor.relative = std::max(floor.relative, std::hypot(own, gain * earlier.relative));
    const bool fits = by_token || std::ssize(earlier.by_row) == rows;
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

/// A few large rows can hide the others' error from the total, and a norm brings it out again. Once a row has chosen
/// otherwise, it is the other way round: the total is that row's alone.
Floor measured(const Tally& tally, bool has_strays) {
  Floor error{std::isfinite(tally.relative()) ? tally.relative() : 0, tally.error_by_row()};
  if (error.by_row.empty()) return error;
  std::vector<float> sorted = error.by_row;
  std::ranges::nth_element(sorted, sorted.begin() + std::ssize(sorted) / 2);
  error.relative = std::max<double>(has_strays ? 0 : error.relative, sorted[sorted.size() / 2]);
  return error;
}

Numbers noisier(Numbers first, const Numbers& second) {
  if (quantizing_noise(second) > quantizing_noise(first))
    std::tie(first.precision, first.recipe) = std::tie(second.precision, second.recipe);
  return {coarser(first.dtype, second.dtype), first.precision, first.recipe,
          std::max(first.attention, second.attention), first.fp8_cache || second.fp8_cache};
}

}  // namespace

Json diff_traces(const io::TraceSource& actual, const io::TraceSource& expected, const Choices& choices, bool exact,
                 const Progress& progress) {
  const Numbers numbers = chosen_numbers(choices, noisier(declared_numbers(actual), declared_numbers(expected)));
  Numbers assumed = numbers;
  const Modalities modalities = modalities_of(actual.has("segments") || actual.has("adaln_rows") ? actual : expected);
  const bool follows_expected = !actual.metadata().contains("order") && expected.metadata().contains("order");
  const io::TraceSource& ordered = follows_expected ? expected : actual;
  Report report(actual.path(), expected.path());
  for (const io::TraceSource* source : {&actual, &expected}) {
    for (const io::TraceStage& stage : source->stages()) {
      if (!actual.has(stage.name) || !expected.has(stage.name)) report.skip(stage.name);
    }
  }

  Walk walk;
  bool has_strays = false;
  std::deque<Floor> inherited;
  for (const io::TraceStage& next : ordered.stages()) {
    if (!actual.has(next.name) || !expected.has(next.name)) continue;
    const StagePair pair(actual, expected, next.name);
    const io::TraceStage& stage = pair.stage();
    const int64_t rows = stage.cols() > 0 ? stage.rows() : 0;
    const DType type = pair.rounded_type();
    Floor floor = floor_after(inherited, walk.advance(stage.name), numbers, type, rows,
                              stage.name.starts_with("layers.") || role_of(stage.name) == "head_in");
    floor.relative = std::max(floor.relative, grid_noise(stage.name, assumed.dtype));
    const std::string_view role = role_of(stage.name);
    if (numbers.fp8_cache)
      floor.relative = std::hypot(floor.relative, stage.name.starts_with("layers.") ? step_noise(DType::e4m3) : 0);
    const bool is_choice = !exact && (lists_choices(role) || marks_choices(role));
    Agreement agreement;
    const auto honest = [&, noise = floor.relative](int64_t begin, int64_t end) {
      if (is_choice) return pair.count_choices(begin, end, agreement);
      if (exact) return Tensor();
      return role == "index_scores" ? with_score_noise(pair.expected(begin, end), noise) : pair.handed_down(begin, end);
    };
    Tally tally(rows, stage.cols(), exact ? Floor{} : std::move(floor));
    // The tally reads f32, which merges neighbouring integers beyond 2^24.
    const bool needs_equal_bits = exact || (pair.holds_one_integer_type() && !is_choice);
    bool has_unequal_bits = false;
    for (int64_t begin = 0; begin < rows; begin += pair.chunk_rows()) {
      const int64_t end = std::min(begin + pair.chunk_rows(), rows);
      tally.add(pair.actual(begin, end), pair.expected(begin, end), honest(begin, end));
      has_unequal_bits = has_unequal_bits || (needs_equal_bits && !pair.has_same_bits(begin, end));
      if (progress) progress(&next - ordered.stages().data(), std::ssize(ordered.stages()));
    }
    const bool has_other_choices = agreement.is_beyond(std::max(tally.floor().relative, step_noise(numbers.dtype)));
    report.add(stage.name, stage.shape, tally, nullptr, has_unequal_bits || has_other_choices || tally.diverges(),
               modalities);
    if (report.wants_cause()) report.set_cause(has_other_choices ? agreement.cause() : pair.find_cause(tally));
    if (is_choice) report.add_choices(agreement.json(stage.name));
    if (lists_choices(role)) continue;
    if (tally.relative() > 0) assumed.dtype = coarser(assumed.dtype, type);
    has_strays = has_strays || agreement.differing_rows > 0;
    inherited.push_back(measured(tally, has_strays));
    if (inherited.size() > kInheritedStages) inherited.pop_front();
  }
  require(!report.is_empty(), actual.path(), " and ", expected.path(), " have no stage in common",
          actual.stages().empty() ? "" : cat(": the second has no ", actual.stages().back().name));
  return report.json(assumed);
}

}  // namespace halfbyte::jobs
