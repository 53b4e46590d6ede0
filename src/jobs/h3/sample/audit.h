// Watches the approximate operations of an H3 run, on rows of the run's own data.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/json.h"
#include "jobs/h3/sample/row_errors.h"
#include "jobs/h3/sample/suspect_rows.h"
#include "models/h3/packing.h"
#include "nn/probe.h"

namespace halfbyte::jobs {

/// The guard tries 8-bit attention on this many heads. Outlier channels come from the norms' gains, which all share.
constexpr int64_t kGuardedHeads = 4;

/// A layer or an attention that the guard moved to another recipe or mode.
struct GuardedStage {
  std::string name;
  std::string_view was;
  ModalityErrors errors;  ///< before the change
  std::string_view recipe;

  Json to_json() const;
};

struct AuditReport {
  struct Stage {
    std::string name;
    std::string mode;
    double bound;
    ModalityErrors errors;
    /// Of sparse attention: what the skipping itself costs. It has no bound.
    std::optional<ModalityErrors> from_dense;
  };

  std::vector<Stage> stages{};
  double seconds = 0;

  /// Null if there is none.
  const Stage* first_out_of_bounds() const;
  Json to_json() const;
};

/// The guard tries each `int8-hadamard` layer on sampled rows before it first runs, and on its `SuspectRows` in every
/// call. Massive outlier channels use up int8's range; where they make a layer err too much, it runs in `e4m3-token`
/// or unquantised from then on. Likewise 8-bit attention that errs too much in its first call falls back from
/// `int8-fp8` to `int8`, and from there to `exact`.
///
/// The audit compares the result of every 8-bit GEMM and attention with the unquantised one, and that of sparse
/// attention with the same blocks in f32. It changes no bit.
class Audit final : public nn::Observer {
 public:
  Audit(const std::vector<models::h3::Segment>& segments, bool guards_layers, bool audits);

  const std::vector<GuardedStage>& guarded() const { return guarded_; }
  const AuditReport& report() const { return report_; }

  std::optional<Recipe> before_layer(Context& ctx, const std::string& stage, const nn::Linear& layer,
                                     const RowSource& x) override;
  AttentionMode before_attention(Context& ctx, const std::string& stage, const Heads& heads,
                                 const AttentionOptions& options) override;
  bool watches_rows() const override { return guards_layers_; }
  bool accepts_rows(Context& ctx, const std::string& stage, const nn::Linear& layer, const RowSource& x,
                    const Tensor& coarseness) override;
  bool takes_parts() const override { return true; }
  void look_at(int64_t first, int64_t last) override;
  bool wants(const std::string& stage) const override { return expected_.contains(stage); }
  Tensor observe(Context& ctx, const std::string& stage, const Tensor& value) override;

 private:
  /// The sampled rows of a stage that is about to run, computed without quantising.
  struct Expected {
    Tensor rows;
    std::string mode;
    double bound = 0;
    Tensor dense_rows{};
  };
  /// Sampled rows of one attention call, and the blocks that it chose if it is sparse.
  struct Trial {
    Tensor rows;
    Tensor blocks;
  };

  /// Calls `work`. An audit adds its time on the device to the report; the guard alone does not wait for that.
  void timed(Context& ctx, const std::function<void()>& work);
  Tensor sample(Context& ctx, const Tensor& all) const { return gather(ctx, runs_, all); }
  ModalityErrors errors(Context& ctx, const Tensor& actual, const Tensor& exact) const;
  void guard(Context& ctx, const std::string& stage, const nn::Linear& layer, const RowSource& x, const Tensor& exact);
  void move_layer(const std::string& stage, const nn::Linear& safer, const ModalityErrors& in_int8);

  /// None of these changes `heads`. The last two give sampled rows without quantising.
  Trial try_attention(Context& ctx, const Heads& heads, AttentionOptions options) const;
  Tensor dense_rows(Context& ctx, const Heads& heads, const HeadTransform& transform) const;
  Tensor sparse_rows(Context& ctx, const Heads& heads, AttentionOptions options, const Tensor& blocks,
                     DType dtype) const;
  AttentionMode guard_attention(Context& ctx, const std::string& stage, const Heads& heads,
                                const AttentionOptions& options);
  void expect_attention(Context& ctx, const std::string& stage, const Heads& heads, const AttentionOptions& options);

  std::vector<models::h3::Segment> segments_;
  int64_t first_row_ = 0;  ///< of those in view, from which `runs_` count
  std::vector<RowRun> runs_;
  int64_t sampled_rows_ = 0;
  bool guards_layers_;
  bool audits_;
  std::set<std::pair<std::string, bool>> seen_;  ///< each stage, and whether it was sparse
  std::map<std::string, SuspectRows> suspects_;
  Tensor coarseness_;  ///< on the host, kept because the device waits for each copy
  std::map<std::string, Recipe> recipes_;
  std::map<std::string, AttentionMode> modes_;
  std::map<std::string, Expected> expected_;
  std::vector<GuardedStage> guarded_;
  AuditReport report_;
};

}  // namespace halfbyte::jobs
