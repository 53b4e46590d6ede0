#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/context.h"
#include "kernels/operands.h"

namespace halfbyte::nn {

class ExpertLinear;
class Linear;
struct TensorSpec;

/// What the experts of one layer are about to read.
struct ExpertInput {
  Tensor x;
  Tensor choices;    ///< `Routing::experts`
  bool is_per_pair;  ///< x has a row for each choice, and not one for each token that its experts share
};

/// Sees the named intermediates of a run, and may replace them.
class Observer {
 public:
  virtual ~Observer() = default;
  virtual bool wants(const std::string& stage) const = 0;
  /// Returns what the run goes on with. Later operations may overwrite `value`, so keep only a copy.
  virtual Tensor observe(Context& ctx, const std::string& stage, const Tensor& value) = 0;

  /// These see the operands of the layer or the attention that gives `stage`, wanted or not. The layer runs in the
  /// recipe that is returned, if any, and attention in the mode that is returned.
  virtual std::optional<Recipe> before_layer(Context& /*ctx*/, const std::string& /*stage*/, const Linear& /*layer*/,
                                             const RowSource& /*x*/) {
    return {};
  }
  virtual AttentionMode before_attention(Context& /*ctx*/, const std::string& /*stage*/, const Heads& /*heads*/,
                                         const AttentionOptions& options) {
    return options.mode;
  }

  /// If it `watches_rows`, it sees the `coarseness` of a layer's input once that is quantised. After false the layer
  /// starts again, from `before_layer`.
  virtual bool watches_rows() const { return false; }
  virtual bool accepts_rows(Context& /*ctx*/, const std::string& /*stage*/, const Linear& /*layer*/,
                            const RowSource& /*x*/, const Tensor& /*coarseness*/) {
    return true;
  }

  /// If it `takes_parts`, layers may run on some rows at a time. Each `look_at` says which the next stages hold.
  virtual bool takes_parts() const { return false; }
  virtual void look_at(int64_t /*begin*/, int64_t /*end*/) {}

  /// Each of these sees a projection's input, and may give other weights to run on it. `stage` is empty for an output
  /// that has no name, and `residual` is what the output will be added to, if anything.
  virtual const Linear* replace_layer(const std::string& /*stage*/, const Linear& /*layer*/, const RowSource& /*x*/,
                                      const Residual& /*residual*/) {
    return nullptr;
  }
  virtual const ExpertLinear* replace_experts(const ExpertLinear& /*layer*/, const ExpertInput& /*input*/) {
    return nullptr;
  }
  /// For `ops::grouped_linear`.
  virtual const QuantMatrix* replace_grouped(const TensorSpec& /*layer*/, const Tensor& /*x*/) { return nullptr; }
};

/// A model passes each intermediate through a probe under its name. Without an observer that costs one branch.
/// A stage that is wanted runs unfused.
class Probe {
 public:
  Probe() = default;
  explicit Probe(Observer& observer) : observer_(&observer) {}

  bool is_on() const { return observer_ != nullptr; }
  /// The probe for stages named "`name`.`index`.*".
  Probe scope(std::string_view name, int64_t index) const;
  bool wants(std::string_view stage) const { return is_on() && observer_->wants(full_name(stage)); }
  Tensor operator()(Context& ctx, std::string_view stage, const Tensor& value) const {
    return wants(stage) ? observer_->observe(ctx, full_name(stage), value) : value;
  }
  std::optional<Recipe> before_layer(Context& ctx, std::string_view stage, const Linear& layer,
                                     const RowSource& x) const {
    return is_on() ? observer_->before_layer(ctx, full_name(stage), layer, x) : std::nullopt;
  }
  AttentionMode before_attention(Context& ctx, std::string_view stage, const Heads& heads,
                                 const AttentionOptions& options) const {
    return is_on() ? observer_->before_attention(ctx, full_name(stage), heads, options) : options.mode;
  }
  bool watches_rows() const { return is_on() && observer_->watches_rows(); }
  bool accepts_rows(Context& ctx, std::string_view stage, const Linear& layer, const RowSource& x,
                    const Tensor& coarseness) const {
    return observer_->accepts_rows(ctx, full_name(stage), layer, x, coarseness);
  }
  bool takes_parts() const { return !is_on() || observer_->takes_parts(); }
  /// Calls `run(probe, begin, end)` for even parts of `rows`, of at most `most`. Their stages are "rows.`begin`.*".
  void in_parts(int64_t rows, int64_t most, const std::function<void(const Probe&, int64_t, int64_t)>& run) const;

  /// The weights to run: those given, unless the observer replaces them.
  const Linear& choose(const Linear& layer, const RowSource& x, std::string_view stage = {},
                       const Residual& residual = {}) const;
  const ExpertLinear& choose(const ExpertLinear& layer, const ExpertInput& input) const;
  const QuantMatrix& choose(const QuantMatrix& grouped, const TensorSpec& spec, const Tensor& x) const;

 private:
  std::string full_name(std::string_view stage) const { return prefix_ + std::string(stage); }

  Observer* observer_ = nullptr;
  std::string prefix_;
};

/// Keeps host f32 copies of chosen stages. A stage that is seen again, as in decoding, gains rows.
class Recorder final : public Observer {
 public:
  explicit Recorder(const std::vector<std::string>& stages);

  bool wants(const std::string& stage) const override { return parts_.contains(stage); }
  Tensor observe(Context& ctx, const std::string& stage, const Tensor& value) override;

  /// Absent if the run never reached `stage`. Rows that are narrower than others are padded with zeros.
  Tensor result(const std::string& stage) const;

 private:
  mutable std::map<std::string, std::vector<Tensor>>
      parts_;  ///< `result` widens them, so that a run need not wait for it
};

}  // namespace halfbyte::nn
