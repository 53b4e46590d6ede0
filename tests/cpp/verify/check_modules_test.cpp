// `check --modules` on kernels with a planted fault. The Python tests run it on the correct ones.
#include "verify/check_modules.h"

#include "jobs/synth/synth.h"
#include "kernels/reference/reference.h"
#include "support/scratch_folder.h"
#include "support/support.h"

namespace halfbyte::verify {
namespace {

enum class Fault { none, dropped_rotation, first_copy_for_all, fused_scale, wrong_gate, residual };

class Faulty final : public kernels::Reference {
 public:
  explicit Faulty(Fault fault) : fault_(fault) {}

  LinearPlan plan_linear(Context& /*ctx*/, const Prepared& /*x*/, const QuantMatrix& /*w*/,
                         const Epilogue& /*epilogue*/) const override {
    return {.joins_partitions = fault_ == Fault::first_copy_for_all};  // the reference's GEMM knows no partitions
  }

  void prepare(Context& ctx, const RowSource& source, const InputForm& form, const Prepared& out) const override {
    using enum RowSource::Kind;
    RowSource rows = source;
    if (fault_ == Fault::wrong_gate && source.kind == gate) rows.other = source.x;
    Reference::prepare(ctx, rows, fault_ == Fault::dropped_rotation ? InputForm{form.recipe} : form, out);
    if (fault_ == Fault::fused_scale && source.kind == gated_norm) *out.row_scales.data<float>() *= 1.001F;
    if (fault_ == Fault::residual && source.kind == add_norm) *source.sum.data<uint16_t>() ^= 1U;
  }

 private:
  Fault fault_;
};

TEST(RotationCheck, NamesTheComparisonThatEachFaultBreaks) {
  const test::ScratchFolder folder;
  const models::SynthModel inventory{.config = Json::Object{},
                                     .tensors = {{"layers.0.gate_proj", {64, 128}}, {"layers.0.up_proj", {32, 128}}}};
  jobs::synth(inventory, folder / "model", {.format = Format::mxfp4, .rotated = true});
  const auto diverging = [&](Fault fault) {
    const Faulty kernels(fault);
    const ModuleReport report = check_modules(io::Checkpoint(folder / "model"), {.device = "cpu", .threads = 1},
                                              {.modules = {"gate_up_proj"}, .rows = {3}, .kernels = &kernels});
    std::string names;
    for (const Json& stage : report.stages) {
      const std::string& name = stage["name"].string();
      if (stage["diverges"].boolean()) names += name.substr(name.find(']') + 1);
    }
    EXPECT_EQ(report.first_divergence.empty(), names.empty());
    return names;
  };
  EXPECT_EQ(diverging(Fault::none), "");
  EXPECT_EQ(diverging(Fault::dropped_rotation), ".reference");
  EXPECT_EQ(diverging(Fault::first_copy_for_all), ".reference.loop");
  EXPECT_EQ(diverging(Fault::fused_scale), ".gated_norm.fused");
  EXPECT_EQ(diverging(Fault::wrong_gate), ".gate.hs");
  EXPECT_EQ(diverging(Fault::residual), ".add_norm.residual");
}

}  // namespace
}  // namespace halfbyte::verify
