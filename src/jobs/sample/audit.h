// Watches the 8-bit operations of an H3 run's first step, on sampled rows of the run's own data.
#pragma once

#include <array>
#include <map>
#include <string>
#include <vector>

#include "core/json.h"
#include "models/h3/packing.h"
#include "nn/probe.h"

namespace halfbyte::jobs {

/// Has two jobs, each of which can be off.
///
/// The guard tries each `int8-hadamard` layer before it runs. Massive outlier channels use up int8's range; where they
/// make a layer worse than E4M3 would, it runs in `e4m3-token` for the whole run.
///
/// The audit compares the result of every 8-bit product and attention with the unquantised one. It changes no bit.
class Audit final : public nn::Observer {
 public:
  Audit(const std::vector<models::h3::Segment>& segments, bool guards, bool audits);

  /// Later steps keep the guard's choices, and nothing more is measured.
  void end_first_step() { is_first_step_ = false; }

  /// Each guarded layer's `name`, its `errors` by modality before the change, and its `recipe` after.
  Json guarded() const { return guarded_; }
  /// `stages`, each with `name`, `mode`, `bound` and `errors` by modality; `first_out_of_bounds`, a stage or null; and
  /// the `seconds` spent.
  Json report() const;

  std::optional<Recipe> before_layer(Context& ctx, const std::string& stage, const nn::Linear& layer,
                                     const RowSource& x) override;
  void before_attention(Context& ctx, const std::string& stage, const Heads& heads, const HeadTransform& transform,
                        AttentionMode mode) override;
  bool wants(const std::string& stage) const override { return stage == expected_.stage; }
  Tensor observe(Context& ctx, const std::string& stage, const Tensor& value) override;

 private:
  static constexpr std::array kModalities{"text", "audio", "video"};
  using Errors = std::array<double, kModalities.size()>;

  struct Run {
    int64_t begin;
    int64_t rows;
    size_t modality;
  };
  /// The sampled rows of the stage that comes next, computed without quantising.
  struct Expected {
    std::string stage;
    Tensor rows;
    std::string_view mode;
    double bound = 0;
  };

  Tensor sample(Context& ctx, const Tensor& all) const;
  Errors errors(Context& ctx, const Tensor& actual, const Tensor& exact) const;
  static Json to_json(const Errors& errors);
  void guard(Context& ctx, const std::string& stage, const nn::Linear& layer, const RowSource& x, const Tensor& exact);

  std::vector<Run> runs_;
  int64_t sampled_rows_ = 0;
  bool guards_;
  bool audits_;
  bool is_first_step_ = true;
  std::map<std::string, Recipe> recipes_;
  Expected expected_;
  Json::Array guarded_;
  Json::Array stages_;
  Json first_out_of_bounds_;
  double seconds_ = 0;
};

}  // namespace halfbyte::jobs
