// `check` on kernels with a planted fault. The Python tests run it on the correct ones.
#include "verify/check.h"

#include "jobs/synth/synth.h"
#include "kernels/reference/reference.h"
#include "models/h3/family.h"
#include "support/scratch_folder.h"
#include "support/support.h"
#include "support/tiny_models.h"

namespace halfbyte::verify {
namespace {

constexpr models::h3::Config kModel{
    .hidden = 128, .blocks = 2, .refiner_blocks = 1, .heads = 1, .ffn = 256, .text_width = 64};
constexpr int64_t kRows = 40;
constexpr int64_t kLastTile = 32;

enum class Fault { none, last_tile, one_scale_block, attention_factor, fused_swiglu };

void enlarge(const Tensor& part) {
  std::vector<float> values = part.floats();
  for (float& value : values) value *= 1.03F;
  copy(Tensor::from(values, part.shape()).to(part.dtype()), part);
}

/// The reference, but 3% too large in one place.
class Faulty final : public kernels::Reference {
 public:
  explicit Faulty(Fault fault) : fault_(fault) {}

  void linear(Context& ctx, const Gemm& gemm) const override {
    Reference::linear(ctx, gemm);
    const Tensor& out = gemm.out;
    if (out.rows() != kRows) return;
    if (fault_ == Fault::last_tile && out.cols() == 2 * kModel.ffn) enlarge(out.slice_rows(kLastTile, kRows));
    if (fault_ == Fault::one_scale_block && gemm.x.cols == kModel.ffn) enlarge(out.slice_cols(32, 48));
  }

  void attention(Context& ctx, const Heads& heads, const AttentionOptions& options, const Tensor& out) const override {
    Reference::attention(ctx, heads, options, out);
    if (fault_ == Fault::attention_factor) enlarge(out);
  }

  void prepare(Context& ctx, const RowSource& source, const InputForm& form, const Prepared& out) const override {
    Reference::prepare(ctx, source, form, out);
    if (fault_ == Fault::fused_swiglu && source.kind == RowSource::Kind::swiglu && out.row_scales)
      enlarge(out.row_scales);
  }

 private:
  Fault fault_;
};

class Check : public ::testing::TestWithParam<const char*> {
 protected:
  Check() { jobs::synth(describe_h3(kModel), folder_ / "model.safetensors"); }

  Report run(Fault fault) const {
    const Faulty kernels(fault);
    return check(io::Checkpoint(folder_ / "model.safetensors"),
                 {.device = "cpu", .dtype = GetParam(), .recipe = "int8-hadamard"},
                 {.first_layer = 1, .rows = kRows, .kernels = &kernels});
  }

 private:
  test::ScratchFolder folder_;
};

Divergence first_of(const Report& report) { return report.first_divergence.value_or(Divergence{}); }

/// Empty unless exactly one stage diverges.
std::string ranges_of_only_divergence(const Report& report, const char* axis) {
  std::vector<std::string> found;
  for (const StageReport& stage : report.stages) {
    if (stage.diverges) found.push_back(stage.where[axis]["ranges"].dump());
  }
  return found.size() == 1 ? found[0] : "";
}

std::string one_range(int64_t begin, int64_t end) { return Json(Json::Array{Json(Json::Array{begin, end})}).dump(); }

TEST_P(Check, PassesKernelsWithoutAFault) { EXPECT_FALSE(run(Fault::none).first_divergence); }

TEST_P(Check, LocatesAFaultInTheLastTileOfRows) {
  const Report report = run(Fault::last_tile);
  EXPECT_EQ(first_of(report).stage, "blocks.1.fc1");
  EXPECT_EQ(ranges_of_only_divergence(report, "rows"), one_range(kLastTile, kRows));
}

TEST_P(Check, LocatesAFaultInOneScaleBlock) {
  const Report report = run(Fault::one_scale_block);
  EXPECT_EQ(first_of(report).stage, "blocks.1.fc2");
  EXPECT_EQ(ranges_of_only_divergence(report, "scale_blocks"), one_range(2, 3));
}

TEST_P(Check, NamesAConstantFactorInAttention) {
  const Report report = run(Fault::attention_factor);
  EXPECT_EQ(first_of(report).stage, "blocks.1.mixed");
  EXPECT_EQ(first_of(report).cause.kind, "constant_factor");
}

TEST_P(Check, BlamesAFusionThatDiffersFromItsParts) {
  const Report report = run(Fault::fused_swiglu);
  EXPECT_EQ(first_of(report).stage, "blocks.1.fused");
  EXPECT_EQ(first_of(report).cause.kind, "fusion");
}

TEST_P(Check, GivesTheSameReportWhenItJudgesSeveralLayersAtOnce) {
  const test::ScratchFolder folder;
  models::h3::Config deeper = kModel;
  deeper.blocks = 5;
  jobs::synth(describe_h3(deeper), folder / "model.safetensors");
  const io::Checkpoint checkpoint(folder / "model.safetensors");
  const Faulty kernels(Fault::one_scale_block);
  const auto report_on = [&](int threads, const Progress& progress = {}) {
    Json report = check(checkpoint, {.device = "cpu", .dtype = GetParam(), .threads = threads},
                        {.rows = kRows, .kernels = &kernels}, progress)
                      .to_json();
    report.erase("run");
    return report;
  };
  const Json alone = report_on(1);
  EXPECT_EQ(alone["first_divergence"].string(), "blocks.0.fc2");
  for (const int threads : {4, 16}) EXPECT_EQ(report_on(threads).dump(), alone.dump()) << threads << " threads";
  const auto stop = [](int64_t done, int64_t /*total*/) { require(done < 1, "interrupted"); };
  EXPECT_TRUE(test::fails_with([&] { report_on(6, stop); }, {"interrupted"}));
}

/// The reference, but the prompt's cached attention is 3% too large.
class FaultyDecoder final : public kernels::Reference {
 public:
  void cached_attention(Context& ctx, const Tensor& q, const TokenPositions& places, const KvCache& cache,
                        int64_t window, const Tensor& sinks, const Tensor& out) const override {
    Reference::cached_attention(ctx, q, places, cache, window, sinks, out);
    enlarge(out);
  }
};

TEST_P(Check, NeedsOnlyTheTableOfStagesFromALanguageFamily) {
  const io::Checkpoint checkpoint(test::tiny_models().language);
  models::Family family = models::family_of(checkpoint);
  family.open_layers = nullptr;
  const LoadOptions asked{.device = "cpu", .dtype = GetParam(), .recipe = "int8-block"};
  const Report correct = check(checkpoint, asked, {.rows = kRows, .family = &family});
  EXPECT_EQ(first_of(correct).stage, "");
  EXPECT_EQ(correct.layers, (std::vector<int64_t>{0, 1}));

  const FaultyDecoder kernels;
  const Report faulty =
      check(checkpoint, asked, {.first_layer = 1, .rows = kRows, .kernels = &kernels, .family = &family});
  EXPECT_EQ(first_of(faulty).stage, "layers.1.attention");
  EXPECT_EQ(first_of(faulty).cause.kind, "constant_factor");
}

INSTANTIATE_TEST_SUITE_P(Dtypes, Check, ::testing::Values("f32", "bf16"));

}  // namespace
}  // namespace halfbyte::verify
