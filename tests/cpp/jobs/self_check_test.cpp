#include "selftest/self_check.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "kernels/backend.h"
#include "kernels/borrowed_stream.h"
#include "kernels/reference/reference.h"
#include "selftest/trial.h"
#include "support/block_scaled.h"
#include "support/support.h"

namespace halfbyte::test {
namespace {

using selftest::SelfCheck;

gpu::Properties card_of(const char* name, int capability) {
  gpu::Properties card;
  card.name = name;
  card.capability = capability;
  return card;
}

gpu::Properties ada() { return card_of("RTX 4090", 89); }
gpu::Properties blackwell() { return card_of("B200", 100); }

enum class Fault : uint8_t { wrong_value, not_a_number, library_error, caught_library_error, wrong_attention };

/// Goes wrong in the products of one recipe, or in 8-bit attention.
class Faulty : public kernels::Reference {
 public:
  explicit Faulty(Fault fault, Recipe recipe = Recipe::wide) : fault_(fault), recipe_(recipe) {}

  void linear(Context& ctx, const Gemm& product) const override {
    Reference::linear(ctx, product);
    if (product.x.recipe != recipe_) return;
    auto& first = *product.out.data<uint16_t>();
    if (fault_ == Fault::wrong_value) first ^= 0x8000U;
    if (fault_ == Fault::not_a_number) first = encode_bf16(NAN);
    require(fault_ != Fault::library_error, "status 13");
    if (fault_ == Fault::caught_library_error) kernels::fall_back(ctx, "a library", "status 15", "our own product");
  }

  bool offers(Context& /*ctx*/, AttentionMode /*mode*/, DType /*dtype*/, int64_t /*head_dim*/) const override {
    return true;
  }

  void attention(Context& ctx, const Heads& heads, const AttentionOptions& options, const Tensor& out) const override {
    const AttentionMode mode = options.mode;
    if (mode == AttentionMode::exact) return Reference::attention(ctx, heads, options, out);
    const Tensor result = kernels::reference::quantized_attention(heads, mode, ctx.threads()).to(out.dtype());
    ctx.copy(result, out);
    if (fault_ == Fault::wrong_attention && mode == AttentionMode::int8_fp8) ctx.fill_zero(out.slice_rows(0, 1));
  }

 private:
  Fault fault_;
  Recipe recipe_;
};

struct Settled {
  Options options;
  std::string said;

  ::testing::AssertionResult says(int lines, const std::vector<std::string>& words) const {
    const auto is_there = [&](const std::string& word) { return said.find(word) != std::string::npos; };
    const bool matches = std::ranges::count(said, '\n') == lines && std::ranges::all_of(words, is_there);
    return ::testing::AssertionResult(matches) << said;
  }
};

Settled settle(SelfCheck& check, const Options& asked) {
  ::testing::internal::CaptureStderr();
  const Options options = check.settle(asked);
  return {options, ::testing::internal::GetCapturedStderr()};
}

/// Plants `faulty` in every set of kernels down to `last`.
SelfCheck::Plant down_to(KernelSet last, const Faulty& faulty) {
  return [last, &faulty](Context& ctx) {
    if (ctx.options().kernels <= last) kernels::substitute(ctx, faulty);
  };
}

TEST(SelfCheck, RunsNothingForHopperUnlessTheBuildIsForOtherCards) {
  bool has_tried = false;
  SelfCheck check(card_of("H100", 90), [&](Context& /*ctx*/) { has_tried = true; });
  for (const KernelSet kernels : {KernelSet::best, KernelSet::portable, KernelSet::generic})
    EXPECT_EQ(settle(check, {.kernels = kernels, .attention = AttentionMode::int8}).options.kernels, kernels);
  EXPECT_EQ(has_tried, !kernels::kWithSm90);
}

TEST(SelfCheck, AWrongFp4ProductLeavesThePortableKernelsAndIsToldOnce) {
  const Faulty faulty(Fault::wrong_value, Recipe::nvfp4);
  int rounds = 0;
  SelfCheck check(blackwell(), [&](Context& ctx) {
    ++rounds;
    down_to(KernelSet::best, faulty)(ctx);
  });
  const Settled first = settle(check, {.precision = Precision::w4a4, .threads = 1});
  EXPECT_EQ(first.options.kernels, KernelSet::portable);
  EXPECT_EQ(first.options.precision, Precision::w4a4);
  EXPECT_TRUE(first.says(1, {"B200", "linear nvfp4 nvfp4", "reference.linear", "an error of",
                             "Using the portable kernels", "halfbyte doctor"}));
  const Settled second = settle(check, {});
  EXPECT_EQ(second.options.kernels, KernelSet::portable);
  EXPECT_EQ(second.said, "");
  EXPECT_EQ(rounds, 2);
}

TEST(SelfCheck, FailingPortableKernelsTakeEightBitAttentionWithThem) {
  const Faulty faulty(Fault::not_a_number);
  SelfCheck check(ada(), down_to(KernelSet::portable, faulty));
  const Settled settled = settle(check, {.attention = AttentionMode::int8, .threads = 1});
  EXPECT_EQ(settled.options.kernels, KernelSet::generic);
  EXPECT_EQ(settled.options.attention, AttentionMode::exact);
  EXPECT_TRUE(settled.says(2, {"RTX 4090", "Using the generic kernels", "int8 attention", "Using exact attention"}));
}

TEST(SelfCheck, EachKindOfFaultIsFollowedDownToTheCpu) {
  for (const auto& [fault, word] : {std::pair{Fault::wrong_value, "an error of"},
                                    {Fault::not_a_number, "nan"},
                                    {Fault::library_error, "status 13"},
                                    {Fault::caught_library_error, "status 15"}}) {
    const Faulty faulty(fault);
    SelfCheck check(blackwell(), down_to(KernelSet::generic, faulty));
    EXPECT_TRUE(settle(check, {.threads = 1}).says(3, {word, "the Blackwell kernels failed", "Using the CPU"}));
  }
}

TEST(SelfCheck, ACardThatNoLongerStartsAContextIsLeftForTheCpu) {
  SelfCheck check(ada(), [](Context& /*ctx*/) { fail("an illegal memory access"); });
  EXPECT_TRUE(settle(check, {.threads = 1}).says(2, {"an illegal memory access", "Using the CPU"}));
}

TEST(SelfCheck, AWrongModeOfAttentionBecomesExactAndLeavesTheRest) {
  const Faulty faulty(Fault::wrong_attention);
  SelfCheck check(ada(), down_to(KernelSet::best, faulty));
  const Settled right = settle(check, {.attention = AttentionMode::int8, .threads = 1});
  EXPECT_EQ(right.options.attention, AttentionMode::int8);
  EXPECT_EQ(right.said, "");
  const Settled wrong = settle(check, {.attention = AttentionMode::int8_fp8, .threads = 1});
  EXPECT_EQ(wrong.options.attention, AttentionMode::exact);
  EXPECT_EQ(wrong.options.kernels, KernelSet::best);
  EXPECT_TRUE(wrong.says(1, {"int8-fp8 attention failed on RTX 4090", "Using exact attention"}));
}

/// The real trials on the real GPU, which poses as one that has never been run.
class HopperAsUnrun : public ::testing::Test {
 protected:
  void SetUp() override {
    if (gpu::count() == 0) GTEST_SKIP() << gpu::why_absent();
    if (gpu::properties(0).capability != 90) GTEST_SKIP() << "needs a Hopper GPU";
  }

  static Options on_gpu(KernelSet kernels, AttentionMode attention = AttentionMode::exact) {
    return {.device = Device::gpu(), .dtype = DType::bf16, .kernels = kernels, .attention = attention};
  }
  /// The real call, which this GPU cannot serve.
  static void call_the_library(Context& ctx) { kernels::substitute(ctx, kernels::gpu_backend(kernels::Tier::sm100)); }
  static SelfCheck::Plant in_best(const SelfCheck::Plant& plant) {
    return [plant](Context& ctx) {
      if (ctx.options().kernels == KernelSet::best) plant(ctx);
    };
  }
};

TEST_F(HopperAsUnrun, RightKernelsPassInSilence) {
  SelfCheck check(ada());
  for (const Options& asked : {on_gpu(KernelSet::portable, AttentionMode::int8),
                               on_gpu(KernelSet::portable, AttentionMode::int8_fp8), on_gpu(KernelSet::generic)}) {
    const Settled settled = settle(check, asked);
    EXPECT_EQ(settled.said, "");
    EXPECT_TRUE(settled.options.kernels == asked.kernels && settled.options.attention == asked.attention);
  }
  SelfCheck with_fp4(blackwell(), [](Context& ctx) { pose_as_blackwell(ctx); });
  EXPECT_EQ(settle(with_fp4, on_gpu(KernelSet::best)).said, "");
}

TEST_F(HopperAsUnrun, AFaultyFp4ProductLeavesThePortableKernels) {
  const auto planting = [](float value) {
    return [=](Context& ctx) { pose_as_blackwell(ctx, [=](const Tensor& sums) { *sums.data<float>() = value; }); };
  };
  for (const auto& [plant, word] : {std::pair<SelfCheck::Plant, std::string>{planting(1000), "an error of"},
                                    {planting(NAN), "nan"},
                                    {call_the_library, "no FP4 kernel"}}) {
    SelfCheck check(blackwell(), in_best(plant));
    const Settled settled = settle(check, on_gpu(KernelSet::best));
    EXPECT_EQ(settled.options.kernels, KernelSet::portable);
    EXPECT_TRUE(settled.says(1, {"linear nvfp4 nvfp4", word}));
  }
}

TEST_F(HopperAsUnrun, WithNoKernelsLeftAJobGoesToTheCpuAndAnExternalContextIsRefused) {
  SelfCheck check(ada(), call_the_library);
  EXPECT_FALSE(settle(check, on_gpu(KernelSet::portable)).options.device.is_gpu());
  EXPECT_TRUE(fails_with([&] { check.settle(on_gpu(KernelSet::portable), kernels::borrow_stream(0)); },
                         {"RTX 4090", "halfbyte doctor"}));
}

TEST_F(HopperAsUnrun, NoTrialRunsWhileAGraphIsRecorded) {
  SelfCheck check(ada());
  Context ctx(on_gpu(KernelSet::generic));
  const Tensor target = ctx.empty({4}, DType::f32);
  const auto step = [&] {
    check.settle(ctx.options(), ctx.stream());
    ctx.fill_zero(target);
  };
  EXPECT_TRUE(fails_with([&] { ctx.record(step); }, {"run the model once before"}));
  step();
  ctx.record(step)();
  ctx.synchronize();
}

TEST_F(HopperAsUnrun, SmallTrialsReachEveryKernelThatLargeOnesDo) {
  const auto kernels_used = [](bool is_large) {
    Context ctx(on_gpu(KernelSet::portable));
    Context reference({.dtype = DType::bf16});
    selftest::Plan plan{ctx, {Recipe::wide, Recipe::int8_hadamard}, is_large};
    selftest::add_all_trials(plan);
    for (const auto& trial : plan.trials) trial.setup({ctx, reference})(ctx);
    ctx.synchronize();
    return ctx.uses();
  };
  const std::vector<std::string> small = kernels_used(false);
  for (const std::string& kernel : kernels_used(true)) EXPECT_EQ(std::ranges::count(small, kernel), 1) << kernel;
}

}  // namespace
}  // namespace halfbyte::test
