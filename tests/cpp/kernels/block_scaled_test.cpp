// tests/python/test_block_scaled.py holds the same operands against comfy-kitchen's.
#include "support/block_scaled.h"

#include <algorithm>

#include "core/error.h"
#include "ops/elementwise.h"
#include "ops/linear.h"
#include "ops/prepare.h"
#include "support/kernel_watch.h"
#include "support/support.h"

namespace halfbyte::test {
namespace {

using kernels::BlockScaled;

Prepared input(int64_t rows, int64_t cols, DType dtype = DType::f32, uint64_t seed = 1) {
  Context host({.kernels = KernelSet::reference, .threads = 1});
  return ops::prepare(host, RowSource::plain(random_normal({rows, cols}, dtype, seed)), {Recipe::nvfp4});
}

// Both sides multiply the same values, so only the order of the f32 operations differs. That moves a few bf16 results
// by one step.
double tolerance(DType dtype) { return dtype == DType::f32 ? 1e-5 : 5e-4; }

class BlockScaledOperands : public BackendTest {
 protected:
  /// Of rows `begin` to `end` of w.
  double error(const Prepared& x, const QuantMatrix& w, int64_t begin, int64_t end) {
    const QuantMatrix moved_w = w.to(device());
    const Prepared moved_x = move_to(x, device());
    const BlockScaled weights = kernels::arrange_block_scaled(ctx(), moved_w.slice_rows(begin, end));
    const BlockScaled rows = kernels::arrange_block_scaled(ctx(), moved_x, weights);
    const Tensor sums = documented_product(ctx(), rows, weights);
    const std::vector<float> by_row = ctx().download(rows.row_factors).floats();
    const std::vector<float> by_output = ctx().download(weights.row_factors).floats();
    std::vector<float> y;
    for (int64_t m = 0; m < sums.rows(); ++m) {
      for (int64_t n = 0; n < sums.cols(); ++n) {
        const float sum = sums.row<float>(m)[n];
        if (m < x.rows && n < end - begin) {
          y.push_back(sum * by_row[m] * by_output[n]);
        } else if (sum != 0) {
          return NAN;
        }
      }
    }
    return relative_error(Tensor::from(y), ops::linear(reference(), x, w.slice_rows(begin, end)));
  }
};

TEST_P(BlockScaledOperands, GiveTheLayersProductWhenReadAsTheManualSays) {
  for (const Shape& size : {Shape{1, 8, 16}, Shape{17, 129, 48}, Shape{130, 72, 208}, Shape{128, 256, 64}}) {
    EXPECT_LE(error(input(size[0], size[2]), random_matrix(Format::nvfp4, size[1], size[2]), 0, size[1]), 1e-5)
        << cat(size);
  }
}

TEST_P(BlockScaledOperands, LeaveOutTheRowsAroundASlice) {
  EXPECT_LE(error(input(5, 96), random_matrix(Format::nvfp4, 128, 96), 32, 73), 1e-5);
}

TEST_P(BlockScaledOperands, KeepTheSignOfABlockScale) {
  const QuantMatrix w = random_matrix(Format::nvfp4, 64, 96);
  for (int64_t i = 0; i < w.block_scales.size(); i += 3) w.block_scales.data<uint8_t>()[i] |= 0x80U;
  EXPECT_LE(error(input(5, 96), w, 0, 64), 1e-5);
}

TEST_P(BlockScaledOperands, DoNotDependOnTheFirstRowsScale) {
  const QuantMatrix w = random_matrix(Format::nvfp4, 40, 64);
  for (const float scale : {0.0F, 1e-42F, -0.5F}) {
    w.global_scales.data<float>()[0] = scale;
    EXPECT_LE(error(input(5, 64), w, 0, 40), 1e-5) << scale;
  }
}

HB_TEST_ON_EVERY_BACKEND(BlockScaledOperands);

/// All of Blackwell's product but the library's call.
class HopperAsBlackwell : public ::testing::Test {
 protected:
  void SetUp() override {
    if (gpu::count() == 0) GTEST_SKIP() << gpu::why_absent();
    if (gpu::properties(0).capability != 90) GTEST_SKIP() << "needs a Hopper GPU";
    ctx_ = make_context({.device = Device::gpu(), .kernels = KernelSet::portable});
    pose_as_blackwell(ctx());
  }

  Context& ctx() { return *ctx_; }
  bool has_used(std::string_view kernel) { return std::ranges::count(ctx().uses(), kernel) > 0; }
  Tensor run(const Prepared& x, const QuantMatrix& w, const Epilogue& epilogue = {}) {
    const Device gpu = ctx().device();
    return ctx().download(ops::linear(ctx(), move_to(x, gpu), w.to(gpu), move_to(epilogue, gpu)));
  }
  static Tensor expected(const Prepared& x, const QuantMatrix& w, const Epilogue& epilogue = {}) {
    Context host({.kernels = KernelSet::reference});
    return ops::linear(host, x, w, epilogue);
  }
  static Epilogue with_everything(int64_t rows, int64_t outputs, DType dtype) {
    return {random_normal({outputs}), random_normal({rows, 8}, dtype), random_normal({outputs, 8}, dtype, 1), false,
            Residual{random_normal({rows, outputs}, dtype, 2), random_normal({3, outputs}, dtype, 3),
                     random_indices(rows, 3)}};
  }

 private:
  std::unique_ptr<Context> ctx_;
};

TEST_F(HopperAsBlackwell, MatchesTheReferenceAtRaggedSizesWithEveryEpilogue) {
  for (const Shape& size : {Shape{129, 34, 48}, Shape{300, 264, 288}}) {
    const QuantMatrix w = random_matrix(Format::nvfp4, size[1], size[2]);
    for (const DType dtype : {DType::f32, DType::bf16}) {
      const Prepared x = input(size[0], size[2], dtype);
      for (const Epilogue& epilogue :
           {Epilogue{}, Epilogue{.swiglu = true}, with_everything(size[0], size[1], dtype)}) {
        ctx().forget_uses();
        EXPECT_LE(relative_error(run(x, w, epilogue), expected(x, w, epilogue)), tolerance(dtype)) << cat(size);
        EXPECT_TRUE(has_used("stand-in"));
      }
    }
  }
}

TEST_F(HopperAsBlackwell, LeavesOtherProductsToThePortableKernels) {
  run(input(128, 64, DType::bf16), random_matrix(Format::nvfp4, 64, 64));
  run(input(200, 64, DType::bf16), random_matrix(Format::mxfp4, 64, 64));
  EXPECT_FALSE(has_used("stand-in"));
}

TEST_F(HopperAsBlackwell, FusedEpiloguesGiveTheBitsOfSeparateOnes) {
  const Device gpu = ctx().device();
  const Prepared x = input(200, 96, DType::bf16);
  const QuantMatrix w = random_matrix(Format::nvfp4, 136, 96);
  const Epilogue epilogue{.residual = with_everything(200, 136, DType::bf16).residual};
  EXPECT_TRUE(ops::plan_linear(ctx(), move_to(x, gpu), w.to(gpu), {.swiglu = true}).fuses_epilogue);
  const Tensor y = run(x, w).to(gpu);
  EXPECT_TRUE(same_bits(run(x, w, {.swiglu = true}), ops::materialize(ctx(), RowSource::swiglu(y))));
  EXPECT_TRUE(same_bits(run(x, w, epilogue), ops::add_residual(ctx(), move_to(epilogue, gpu).residual, y)));
}

// 300 rows of 50,000 sums and branch sums are two pieces. The second is refused, after the first has changed the base.
TEST_F(HopperAsBlackwell, WorksInPiecesAndFallsBackForThoseThatTheLibraryRefuses) {
  const Device gpu = ctx().device();
  const Prepared x = move_to(input(300, 32), gpu);
  const QuantMatrix w = random_matrix(Format::nvfp4, 50000, 32).to(gpu);
  const Epilogue epilogue = move_to(with_everything(300, 50000, DType::f32), gpu);
  const Tensor dense =
      ops::linear(*make_context({.device = gpu, .kernels = KernelSet::generic}), x, w, epilogue).to(Device::cpu());
  int pieces = 0;
  pose_as_blackwell(ctx(), [&](const Tensor& /*sums*/) { require(++pieces == 1, "no kernel today"); });
  ::testing::internal::CaptureStderr();
  const Tensor in_place = ops::linear(ctx(), x, w, epilogue, epilogue.residual.base);
  EXPECT_NE(::testing::internal::GetCapturedStderr().find("no kernel today"), std::string::npos);
  EXPECT_EQ(pieces, 2);
  EXPECT_LE(relative_error(ctx().download(in_place), dense), 1e-5);
}

TEST_F(HopperAsBlackwell, TheRealCallFailsHereAndSaysSoOnce) {
  ctx().backend_state<kernels::BlockScaledGemm>() = nullptr;
  const Prepared x = input(200, 96, DType::bf16);
  const QuantMatrix w = random_matrix(Format::nvfp4, 136, 96);
  ::testing::internal::CaptureStderr();
  for (const Epilogue& epilogue : {Epilogue{}, Epilogue{.swiglu = true}, with_everything(200, 136, DType::bf16)})
    EXPECT_LE(relative_error(run(x, w, epilogue), expected(x, w, epilogue)), tolerance(DType::bf16));
  const std::string said = ::testing::internal::GetCapturedStderr();
  EXPECT_EQ(std::ranges::count(said, '\n'), 1) << said;
  // Any other complaint would be about the description of the call.
  EXPECT_NE(said.find("has no FP4 kernel for 208 rows, 144 outputs and 96 inputs"), std::string::npos) << said;
  EXPECT_NE(said.find(ctx().gpu().name), std::string::npos) << said;
}

// A graph cannot hold the stand-in, so it hands back a product made beforehand, and keeps the input that it was given.
TEST_F(HopperAsBlackwell, CanBeRecordedAndReplayedOnNewRows) {
  const Device gpu = ctx().device();
  const QuantMatrix w = random_matrix(Format::nvfp4, 72, 96).to(gpu);
  const Tensor rows = random_normal({140, 96}, DType::bf16, 1).to(gpu);
  const Tensor out = Tensor::zeros({140, 72}, DType::bf16, gpu);
  const auto step = [&] {
    ops::linear(ctx(), ops::prepare(ctx(), RowSource::plain(rows), {Recipe::nvfp4}), w, {}, out);
  };

  const Prepared later = move_to(input(140, 96, DType::bf16, 2), gpu);
  const Tensor eager = ctx().download(ops::linear(ctx(), later, w));
  const BlockScaled weights = kernels::arrange_block_scaled(ctx(), w);
  const BlockScaled arranged = kernels::arrange_block_scaled(ctx(), later, weights);
  const Tensor product = documented_product(ctx(), arranged, weights).to(gpu);
  const Tensor codes = Tensor::zeros(arranged.codes.shape(), DType::u8, gpu);
  const Tensor alpha = Tensor::zeros({1}, DType::f32, gpu);
  ctx().backend_state<kernels::BlockScaledGemm>() = [&](Context& caller, const BlockScaled& x, const BlockScaled&,
                                                        const Tensor& sums) {
    caller.copy(x.codes, codes);
    caller.copy(x.alpha, alpha);
    caller.copy(product, sums);
  };
  const std::function<void()> replay = ctx().record(step);
  ctx().copy(random_normal({140, 96}, DType::bf16, 2), rows);
  replay();
  EXPECT_TRUE(same_bits(ctx().download(out), eager));
  EXPECT_TRUE(same_bits(codes, arranged.codes) && same_bits(alpha, arranged.alpha));
}

}  // namespace
}  // namespace halfbyte::test
