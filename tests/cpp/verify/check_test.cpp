// `check` on kernels with a planted fault. The Python tests run it on the honest ones.
#include "verify/check.h"

#include "jobs/synth/synth.h"
#include "kernels/reference/reference.h"
#include "models/h3/family.h"
#include "support/scratch_folder.h"
#include "support/support.h"

namespace halfbyte::jobs {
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

  void linear(Context& ctx, const Gemm& product) const override {
    Reference::linear(ctx, product);
    const Tensor& out = product.out;
    if (out.rows() != kRows) return;
    if (fault_ == Fault::last_tile && out.cols() == 2 * kModel.ffn) enlarge(out.slice_rows(kLastTile, kRows));
    if (fault_ == Fault::one_scale_block && product.x.cols == kModel.ffn) enlarge(out.slice_cols(32, 48));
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
  Check() { synth(describe_h3(kModel), folder_ / "model.safetensors"); }

  Json run(Fault fault) const {
    const Faulty kernels(fault);
    return check(io::Checkpoint(folder_ / "model.safetensors"),
                 {.device = "cpu", .dtype = GetParam(), .recipe = "int8-hadamard"},
                 {.first_layer = 1, .rows = kRows, .kernels = &kernels});
  }

 private:
  test::ScratchFolder folder_;
};

/// Empty unless exactly one stage diverges.
std::string ranges_of_only_divergence(const Json& report, const char* axis) {
  std::vector<std::string> found;
  for (const Json& stage : report["stages"].array()) {
    if (stage["diverges"].boolean()) found.push_back(stage["where"][axis]["ranges"].dump());
  }
  return found.size() == 1 ? found[0] : "";
}

std::string one_range(int64_t begin, int64_t end) { return Json(Json::Array{Json(Json::Array{begin, end})}).dump(); }

TEST_P(Check, PassesKernelsWithoutAFault) { EXPECT_TRUE(run(Fault::none)["first_divergence"].is_null()); }

TEST_P(Check, LocatesAFaultInTheLastTileOfRows) {
  const Json report = run(Fault::last_tile);
  EXPECT_EQ(report["first_divergence"].string_or(""), "blocks.1.fc1");
  EXPECT_EQ(ranges_of_only_divergence(report, "rows"), one_range(kLastTile, kRows));
}

TEST_P(Check, LocatesAFaultInOneScaleBlock) {
  const Json report = run(Fault::one_scale_block);
  EXPECT_EQ(report["first_divergence"].string_or(""), "blocks.1.fc2");
  EXPECT_EQ(ranges_of_only_divergence(report, "scale_blocks"), one_range(2, 3));
}

TEST_P(Check, NamesAConstantFactorInAttention) {
  const Json report = run(Fault::attention_factor);
  EXPECT_EQ(report["first_divergence"].string_or(""), "blocks.1.mixed");
  EXPECT_EQ(report["cause_kind"].string_or(""), "constant_factor");
}

TEST_P(Check, BlamesAFusionThatDiffersFromItsParts) {
  const Json report = run(Fault::fused_swiglu);
  EXPECT_EQ(report["first_divergence"].string_or(""), "blocks.1.fused");
  EXPECT_EQ(report["cause_kind"].string_or(""), "fusion");
}

INSTANTIATE_TEST_SUITE_P(Dtypes, Check, ::testing::Values("f32", "bf16"));

}  // namespace
}  // namespace halfbyte::jobs
