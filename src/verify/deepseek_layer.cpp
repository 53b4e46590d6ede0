#include "verify/deepseek_layer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "core/error.h"
#include "models/deepseek_v4/config.h"
#include "verify/choices.h"
#include "verify/patterns.h"

namespace halfbyte::jobs::compare {
namespace {

namespace v4 = models::deepseek_v4;

/// What lies between a stage and those before it.
struct Role {
  std::string_view name;
  double steps = 0;
  double products = 0;     ///< in a row; all but the first quantise rows that are no stage
  bool is_cached = false;  ///< the FP8 cache rounds it
};

constexpr auto kRoles = std::to_array<Role>({{"attn_in", 1},
                                             {"q", 2, 2},
                                             {"kv", 1, 1, true},
                                             {"compressed_kv", 2, 1, true},
                                             {"index_k", 2, 1, true},
                                             {"index_scores", 4, 2},
                                             {"index_choices"},
                                             {"index_mask"},
                                             {"attn_out", 1},
                                             {"attn_unrotated", 1},
                                             {"wo_a", 1, 1},
                                             {"wo_b", 1, 1},
                                             {"moe_in", 1},
                                             {"expert_choices"},
                                             {"router", 1},
                                             {"moe_out", 3, 2},
                                             {"out", 1},
                                             {"head_in", 1},
                                             {"logits", 1, 1}});

/// One kind of top-k choice: its list and its dense view.
struct ChoiceKind {
  std::string_view list;
  std::string_view view;
};

constexpr std::array kChoiceKinds{ChoiceKind{"index_choices", "index_mask"}, ChoiceKind{"expert_choices", "router"}};

using Choices = std::map<std::string_view, std::vector<Chosen>>;

Choices captured_choices(const Stages& captured) {
  Choices found;
  for (const ChoiceKind& kind : kChoiceKinds) {
    const auto stage = captured.find(captured.contains(kind.list) ? kind.list : kind.view);
    if (stage != captured.end()) found[kind.list] = read_choices(stage->first, stage->second);
  }
  return found;
}

/// What a run takes in place of its own values.
struct Given {
  Stages stages{};
  Choices choices{};
  int64_t experts = 0;
};

/// Records a run's own stages, and hands it the given ones.
class Follower final : public nn::Observer {
 public:
  Follower(const LayerInput& input, const std::vector<std::string_view>& roles, Given given)
      : input_(input), roles_(roles), recorder_(names_of(input, roles)), given_(std::move(given)) {
    if (input.streams) given_.stages["streams"] = input.streams;
  }

  bool wants(const std::string& stage) const override {
    return recorder_.wants(stage) || given_.stages.contains(role_of(stage));
  }

  Tensor observe(Context& ctx, const std::string& stage, const Tensor& value) override {
    if (recorder_.wants(stage)) recorder_.observe(ctx, stage, value);
    const std::string_view role = role_of(stage);
    const int64_t first = std::exchange(rows_seen_[stage], rows_seen_[stage] + value.rows());
    if (lists_choices(role)) return given_.choices.contains(role) ? choose(ctx, role, first, value) : value;
    const auto found = given_.stages.find(role);
    if (found == given_.stages.end() || value.rows() == 0 || marks_choices(role) || role == "index_scores")
      return value;
    const Tensor& rows = found->second;
    // A misshapen capture is refused once this run has shown the right shape.
    if (rows.cols() != value.cols() || rows.rows() < first + value.rows()) return value;
    return ctx.upload(rows.slice_rows(first, first + value.rows()).to(value.dtype()).reshape(value.shape()));
  }

  Stages stages() const {
    Stages all;
    for (const std::string_view role : roles_) {
      const Tensor stage = recorder_.result(input_.stage(role));
      if (stage && stage.size() > 0) all.emplace(role, stage.reshape({stage.rows(), stage.cols()}));
    }
    return all;
  }

 private:
  static std::vector<std::string> names_of(const LayerInput& input, const std::vector<std::string_view>& roles) {
    std::vector<std::string> names(roles.size());
    std::ranges::transform(roles, names.begin(), [&](std::string_view role) { return input.stage(role); });
    return names;
  }

  /// A row keeps its own choice where the given one is none that the model could make.
  Tensor choose(Context& ctx, std::string_view role, int64_t first, const Tensor& value) const {
    const std::vector<Chosen>& given = given_.choices.at(role);
    const Tensor lists = ctx.download(value);
    for (int64_t row = 0; row < lists.rows() && first + row < std::ssize(given); ++row) {
      const Chosen& chosen = given[first + row];
      auto* own = lists.row<int32_t>(row);
      const int64_t count = std::count_if(own, own + lists.cols(), [](int32_t index) { return index >= 0; });
      const int64_t range = role == "expert_choices" ? given_.experts : (first + row + 1) / v4::kCsaRatio;
      if (count == 0 || std::ssize(chosen) != count || chosen.back() >= range) continue;
      if (!std::is_permutation(chosen.begin(), chosen.end(), own)) std::ranges::copy(chosen, own);
    }
    return ctx.upload(lists);
  }

  const LayerInput& input_;
  std::vector<std::string_view> roles_;
  nn::Recorder recorder_;
  Given given_;
  std::map<std::string, int64_t> rows_seen_;
};

Stages follow(Context& ctx, const models::LanguageModel& model, const LayerInput& input, Follower follower) {
  constexpr int64_t kCacheGranule = 256;
  const std::unique_ptr<nn::Cache> cache = model.make_cache(1);
  cache->grow(ctx, round_up(input.rows(), kCacheGranule));
  const nn::Probe probe(follower);
  Tensor hidden;
  int64_t begin = 0;
  for (const int64_t end : input.call_ends) {
    std::vector<int32_t> positions(end - begin);
    const Tensor sequences = Tensor::from(positions).to(ctx.device());
    std::iota(positions.begin(), positions.end(), static_cast<int32_t>(begin));
    const Tensor ids = Tensor::from(input.ids).slice_rows(begin, end).to(ctx.device());
    const TokenPositions places{sequences, Tensor::from(positions).to(ctx.device()), /*one_run=*/true};
    hidden = model.forward(ctx, {ids, places, end - begin}, *cache, probe);
    ctx.synchronize();
    begin = end;
  }
  if (input.has_head) model.logits(ctx, hidden, ctx.empty({hidden.rows(), model.vocabulary()}, DType::f32), probe);
  ctx.synchronize();
  return follower.stages();
}

/// The honest error of each stage in turn.
class Floors {
 public:
  explicit Floors(const Numbers& numbers) : numbers_(numbers) {}

  /// From the captured stages before it.
  Floor own(const Role& role) const {
    constexpr double kTail = 3;
    // A softmax makes relative errors of its operands into absolute ones of logits, which may be larger than 1.
    constexpr double kGain = 2;
    const double unseen = kGain * std::sqrt(uncaptured_);
    const double codes = role.products > 1 || (role.products > 0 && unseen > 0) ? moved_codes(unseen) : 0;
    return {.relative = std::sqrt(rounding(role) + unseen * unseen + codes * codes), .tail = kTail};
  }
  /// From the layer's input.
  Floor total() const { return {std::sqrt(total_)}; }

  void reach(const Role& role) { total_ += rounding(role) + role.products * std::pow(quantizing_noise(numbers_), 2); }
  void pass_uncaptured(const Role& role) {
    uncaptured_ += rounding(role) + role.products * std::pow(moved_codes(std::sqrt(uncaptured_)), 2);
  }

 private:
  double rounding(const Role& role) const {
    // Hopper's FP8 tensor cores keep about 14 bits of a sum between promotions to f32.
    const double sums = numbers_.recipe == Recipe::e4m3_token && numbers_.precision == Precision::w4a8 ? 0x1p-11 : 0;
    const double cache = role.is_cached && numbers_.fp8_cache ? step_noise(DType::e4m3) : 0;
    return role.steps * std::pow(step_noise(numbers_.dtype), 2) + role.products * sums * sums + cache * cache;
  }

  /// An input that is off by e moves e / s of its codes by a whole step s, which is sqrt(12) of the RMS error that
  /// quantising leaves. In f32 that is too rare for one run to show, so bf16's rate stands in. A block scale that
  /// moves takes all its codes along, so some rows gather more.
  double moved_codes(double input_error) const {
    constexpr double kGathering = 1.5;
    const double noise = quantizing_noise(numbers_);
    const double error = std::hypot(input_error, step_noise(DType::bf16));
    return std::min(kGathering * std::sqrt(error * noise * std::sqrt(12.0)), std::sqrt(2.0) * noise);
  }

  Numbers numbers_;
  double total_ = 0;
  double uncaptured_ = 0;
};

class Judge {
 public:
  Judge(const io::Checkpoint& checkpoint, const LayerInput& input, const Stages& captured, const LayerReplay& replay)
      : input_(input),
        captured_(captured),
        replay_(replay),
        config_(v4::Config::read(checkpoint.config())),
        choices_(captured_choices(captured)),
        exact_(run(checkpoint, replay.exact, replay.isolates)),
        alike_(run(checkpoint, replay.alike, true)) {}

  Stages report_to(Report& report) const {
    Floors floors(replay_.numbers);
    double score_noise = 0;
    for (const Role& role : kRoles) {
      if (role.name == "index_scores" || role.name == "moe_in") score_noise = floors.own(role).relative;
      if (choices_.contains(role.name)) judge_choices(role.name, score_noise, report);
      if (role.steps == 0 || !exact_.contains(role.name)) continue;
      floors.reach(role);
      if (captured_.contains(role.name)) {
        judge_stage(role, floors, report);
      } else if (role.name != "index_scores" && role.name != "router") {
        floors.pass_uncaptured(role);
      }
    }
    return exact_;
  }

 private:
  Stages run(const io::Checkpoint& checkpoint, const Options& options, bool takes_stages) const {
    replay_.poll();
    Context ctx(options);
    const auto model = load_deepseek_layer(ctx, checkpoint, input_);
    Stages stages =
        follow(ctx, *model, input_,
               {input_, deepseek_roles(), {takes_stages ? captured_ : Stages{}, choices_, config_.experts}});
    for (const auto& [role, stage] : captured_) {
      const Shape shape = stages.contains(role) ? stages.at(role).shape() : Shape{0, stage.cols()};
      require(stage.shape() == shape, input_.stage(role), " has the shape ", stage.shape(), ", but the model gives it ",
              shape);
    }
    return stages;
  }

  Tally tally(std::string_view role, const Stages& reference, const Floor& floor) const {
    const Tensor& expected = reference.find(role)->second;
    Tally result(expected.rows(), expected.cols(), floor);
    result.add(captured_.find(role)->second, expected,
               role == "index_scores" ? with_score_noise(expected, floor.relative) : Tensor());
    return result;
  }

  void judge_stage(const Role& role, const Floors& floors, Report& report) const {
    replay_.poll();
    const Tensor& actual = captured_.find(role.name)->second;
    const Tensor& expected = alike_.find(role.name)->second;
    const Tally shown = tally(role.name, exact_, replay_.isolates ? floors.own(role) : floors.total());
    const Tally own = tally(role.name, alike_, floors.own(role));
    const std::string objection = replay_.objection ? replay_.objection(role.name, shown.statistics()) : "";
    const bool has_other_bits =
        replay_.needs_equal_bits &&
        std::memcmp(actual.data(), exact_.find(role.name)->second.data(), static_cast<size_t>(actual.bytes())) != 0;
    const bool diverges = own.diverges();
    report.add(input_.stage(role.name), actual.shape(), shown, &own, diverges || has_other_bits || !objection.empty(),
               {});
    if (!report.wants_cause()) return;
    if (!objection.empty()) return report.set_cause({"limit", objection});
    report.set_cause(diverges ? find_pattern(role.name, actual, expected, {}, own.floor()) : Cause{});
  }

  Agreement agreement(std::string_view list, const Stages& reference) const {
    const std::vector<Chosen>& actual = choices_.at(list);
    const std::vector<Chosen> expected = read_choices(list, reference.find(list)->second);
    Agreement counts;
    for (size_t row = 0; row < expected.size(); ++row) {
      const bool takes_all =
          list == "index_choices" && static_cast<int64_t>(row + 1) / v4::kCsaRatio <= config_.index_topk;
      if (!takes_all || actual[row] != expected[row]) counts.add(actual[row], expected[row]);
    }
    return counts;
  }

  void judge_choices(std::string_view list, double score_noise, Report& report) const {
    const bool is_hashed = list == "expert_choices" && config_.layers[input_.layer].hashed;
    if (is_hashed && !input_.knows_ids) return;
    const Agreement own = agreement(list, alike_);
    const std::string name = input_.stage(list);
    Json entry = agreement(list, exact_).json(name);
    entry.set("own_agreement", own.share());
    report.add_choices(entry);
    if (!own.is_beyond(is_hashed ? 0 : score_noise)) return;
    const Tensor& expected = alike_.find(list)->second;
    Tensor actual = Tensor::from(std::vector<float>(expected.size(), -1), expected.shape());
    Tensor sorted = actual.clone();
    const std::vector<Chosen> own_choices = read_choices(list, expected);
    for (int64_t row = 0; row < expected.rows(); ++row) {
      const Chosen& chosen = choices_.at(list)[row];
      std::copy_n(chosen.begin(), std::min(std::ssize(chosen), expected.cols()), actual.row<float>(row));
      std::ranges::copy(own_choices[row], sorted.row<float>(row));
    }
    report.add(name, expected.shape(), Tally::of(actual, sorted, Floor{}), nullptr, true, {});
    if (report.wants_cause()) report.set_cause(own.cause());
  }

  const LayerInput& input_;
  const Stages& captured_;
  const LayerReplay& replay_;
  v4::Config config_;
  Choices choices_;
  Stages exact_;
  Stages alike_;
};

}  // namespace

std::string LayerInput::stage(std::string_view role) const {
  return role == "head_in" || role == "logits" ? std::string(role) : cat("layers.", layer, ".", role);
}

std::vector<std::string_view> deepseek_roles() {
  std::vector<std::string_view> names(kRoles.size());
  std::ranges::transform(kRoles, names.begin(), &Role::name);
  return names;
}

std::unique_ptr<models::LanguageModel> load_deepseek_layer(Context& ctx, const io::Checkpoint& checkpoint,
                                                           const LayerInput& input) {
  return models::load_language_model(ctx, checkpoint, models::ModelPart{{input.layer}, !input.streams, input.has_head});
}

Stages record_deepseek_layer(Context& ctx, const models::LanguageModel& model, const LayerInput& input,
                             const std::vector<std::string_view>& roles) {
  return follow(ctx, model, input, {input, roles, {}});
}

Stages replay_deepseek_layer(const io::Checkpoint& checkpoint, const LayerInput& input, const Stages& captured,
                             const LayerReplay& replay, Report& report) {
  return Judge(checkpoint, input, captured, replay).report_to(report);
}

}  // namespace halfbyte::jobs::compare
