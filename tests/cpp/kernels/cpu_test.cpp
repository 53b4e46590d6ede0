// What the CPU kernels promise beyond agreeing with the reference, in every instruction set of this processor.
#include <array>
#include <cfloat>
#include <cmath>

#include "core/arena.h"
#include "core/error.h"
#include "kernels/cpu/instruction_sets.h"
#include "ops/attention.h"
#include "ops/elementwise.h"
#include "ops/experts.h"
#include "ops/linear.h"
#include "ops/prepare.h"
#include "support/support.h"

namespace halfbyte::test {
namespace {

using kernels::cpu::InstructionSet;

class CpuKernels : public ::testing::TestWithParam<InstructionSet> {
 protected:
  void SetUp() override {
    if (!is_available(GetParam())) GTEST_SKIP() << "this processor lacks " << name_of(GetParam());
    use_instruction_set(one_thread, GetParam());
    use_instruction_set(many_threads, GetParam());
  }

  static Tensor product(Context& ctx, const Tensor& x, const QuantMatrix& w, Recipe recipe, const Epilogue& more = {}) {
    // A stored global scale, as one taken from the rows would tie them together.
    return ops::linear(ctx, ops::prepare(ctx, RowSource::plain(x), {.recipe = recipe, .global_scale = 0.002F}), w,
                       more);
  }

  Context one_thread{{.threads = 1}};
  Context many_threads{{.threads = 5}};
  Context reference{{.kernels = KernelSet::reference}};
};

// One output for each scale byte, with `code` in every column.
QuantMatrix uniform_rows(Format format, int64_t cols, uint8_t code, const std::vector<int>& scale_bytes) {
  const auto rows = std::ssize(scale_bytes);
  const Fp4Rows stored{format, Tensor::empty({rows, cols / 2}, DType::u8),
                       Tensor::empty({rows, cols / (format == Format::nvfp4 ? kNvfp4Block : kMxBlock)}, DType::u8),
                       Tensor::from(std::vector<float>(rows, 1))};
  std::fill_n(stored.codes.data<uint8_t>(), stored.codes.size(), code * 17);
  for (int64_t n = 0; n < rows; ++n)
    std::fill_n(stored.block_scales.row<uint8_t>(n), stored.block_scales.cols(), scale_bytes[n]);
  ThreadPool threads(1);
  return QuantMatrix::pack(stored, threads);
}

Tensor filled(int64_t rows, int64_t cols, float value) {
  return Tensor::from(std::vector<float>(rows * cols, value), {rows, cols});
}

TokenPositions run_of(int32_t begin, int32_t end) {
  std::vector<int32_t> positions;
  for (int32_t position = begin; position < end; ++position) positions.push_back(position);
  return {Tensor::from(std::vector<int32_t>(positions.size(), 0)), Tensor::from(positions), true};
}

TEST_P(CpuKernels, ReportTheirInstructionSetAndMethod) {
  const Tensor x = random_normal({2, 32});
  product(one_thread, x, random_matrix(Format::mxfp4, 8, 32), Recipe::int8_block);
  product(one_thread, x, random_matrix(Format::mxfp4, 8, 32), Recipe::wide);
  product(one_thread, x, random_matrix(Format::dense, 8, 32), Recipe::wide);
  ops::attention(one_thread, {x, x, x, 16});
  std::vector<std::string> expected;
  for (const char* kernel : {".attention", ".linear_dense", ".linear_int8", ".linear_wide"})
    expected.push_back(cat(name_of(GetParam()), kernel));
  EXPECT_EQ(one_thread.uses(), expected);
}

// The sizes cross every boundary: streams, registers or panel, each count of left-over rows, chunks, tasks and slabs.
TEST_P(CpuKernels, ARowOfAProductHasTheSameBitsInAnyBatchAndOnAnyThreads) {
  const std::pair<Format, Recipe> cases[] = {
      {Format::nvfp4, Recipe::int8_block}, {Format::mxfp4, Recipe::int8_block},    {Format::nvfp4, Recipe::wide},
      {Format::mxfp4, Recipe::wide},       {Format::nvfp4, Recipe::nvfp4},         {Format::mxfp4, Recipe::mxfp4},
      {Format::nvfp4, Recipe::e4m3_token}, {Format::mxfp4, Recipe::int8_hadamard}, {Format::dense, Recipe::wide},
      {Format::fp8, Recipe::wide}};
  const Tensor x = random_normal({530, 608});
  const Epilogue all{random_normal({555}), random_normal({530, 12}), random_normal({555, 12})};
  for (const auto& [format, recipe] : cases) {
    const QuantMatrix w = random_matrix(format, 555, 608);
    const Tensor y = product(many_threads, x, w, recipe, all);
    for (int64_t rows = 1, begin = 530; rows <= 15; begin -= 3 * rows++) {
      const Epilogue some{all.bias, all.lora_input.slice_rows(begin - rows, begin), all.lora_weight};
      const Tensor part = x.slice_rows(begin - rows, begin);
      const Tensor alone = product(one_thread, part, w, recipe, some);
      const std::string what = cat(name_of(format), " ", name_of(recipe), " ", rows, " rows");
      EXPECT_TRUE(same_bits(alone, y.slice_rows(begin - rows, begin))) << what;
      EXPECT_TRUE(same_bits(alone, product(many_threads, part, w, recipe, some))) << what;
      // The same quantised values on both sides, so only the order of 608 additions differs.
      if (rows % 7 == 1) {
        EXPECT_LE(relative_error(alone, product(reference, part, w, recipe, some)), 1e-6) << what;
      }
    }
  }
}

TEST_P(CpuKernels, APairHasTheBitsOfItsExpertsOwnProductInAnyBatchAndOnAnyThreads) {
  // Expert 0 gets more pairs than a GEMM takes at once, expert 1 a few, and expert 2 none.
  std::vector<int32_t> choices(300, 0);
  choices[1] = choices[7] = choices[298] = 1;
  const Tensor x = random_normal({150, 544});
  for (const Recipe recipe : {Recipe::wide, Recipe::int8_block, Recipe::e4m3_token, Recipe::nvfp4}) {
    ExpertMatrices w{1, 290, 544, Format::nvfp4};
    for (uint64_t expert = 0; expert < 3; ++expert) w.matrices.push_back(random_matrix(w.format, 290, 544, expert));
    ops::publish(one_thread, w);
    const std::array alone{product(one_thread, x, w.matrices[0], recipe),
                           product(one_thread, x, w.matrices[1], recipe)};
    for (Context* ctx : {&one_thread, &many_threads}) {
      for (const int64_t rows : {1, 150}) {
        const Routing routing{Tensor::from(choices, {150, 2}).slice_rows(0, rows), {}};
        const Prepared input =
            ops::prepare(*ctx, RowSource::plain(x.slice_rows(0, rows)), {.recipe = recipe, .global_scale = 0.002F});
        const Tensor out = Tensor::empty({2 * rows, w.rows}, DType::f32);
        ops::expert_gemm(*ctx, {input, ops::group_by_expert(*ctx, routing, 3), w, out});
        for (int64_t pair = 0; pair < 2 * rows; ++pair) {
          ASSERT_TRUE(
              same_bits(out.slice_rows(pair, pair + 1), alone.at(choices[pair]).slice_rows(pair / 2, pair / 2 + 1)))
              << name_of(recipe) << ", pair " << pair << " of " << 2 * rows;
        }
      }
    }
  }
}

TEST_P(CpuKernels, TheExpertsActivationAndSumAgreeWithTheReference) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    // The exponentials differ in their last bits, which moves a rare bf16 result by one step of 2^-8.
    const double bound = dtype == DType::f32 ? 5e-7 : 5e-4;
    const Tensor x = random_normal({6, 2 * int64_t{77}}, dtype);
    for (const ExpertSwiglu& rule : {ExpertSwiglu{}, {0.5F}, {0.5F, 1.702F, 1, true}})
      EXPECT_LE(relative_error(ops::clamped_swiglu(many_threads, x, rule), ops::clamped_swiglu(reference, x, rule)),
                bound);
    const auto combine = [&](Context& ctx) {
      return ops::combine_experts(ctx, x, {{}, random_normal({2, 3})}, random_normal({2, x.cols()}, dtype, 1),
                                  random_normal({2, 1}, DType::f32, 2));
    };
    EXPECT_LE(relative_error(combine(many_threads), combine(reference)), bound);
  }
}

// Codes of 6 and activations of 127 bring AVX2's 16-bit sums as near to overflow as they can come.
TEST_P(CpuKernels, IntegerSumsAreExactAtTheirExtremes) {
  for (const auto& [format, scale_of_one] : {std::pair{Format::nvfp4, 0x38}, {Format::mxfp4, 127}}) {
    for (const auto& [code, weight] : {std::pair{7, 6.0F}, {15, -6.0F}, {8, 0.0F}}) {
      const QuantMatrix w = uniform_rows(format, 1024, code, {scale_of_one});
      for (const float input : {127.0F, -127.0F}) {
        for (const int64_t rows : {1, 9}) {
          EXPECT_EQ(product(one_thread, filled(rows, 1024, input), w, Recipe::int8_block).floats(),
                    std::vector<float>(rows, 1024 * weight * input));
        }
      }
    }
  }
}

TEST_P(CpuKernels, IntegerProductsHonourEveryScaleByte) {
  std::vector<int> bytes(256);
  for (int byte = 0; byte < 256; ++byte) bytes[byte] = byte;
  for (const Format format : {Format::nvfp4, Format::mxfp4}) {
    const QuantMatrix w = uniform_rows(format, 32, /*code of 1*/ 2, bytes);
    for (const int64_t rows : {1, 9}) {
      // The activations' scale is 2^-13, so every product is exact and the largest is finite.
      const std::vector<float> y =
          product(one_thread, filled(rows, 32, 127 * 0x1p-13F), w, Recipe::int8_block).floats();
      for (int byte = 0; byte < 256; ++byte) {
        const float scale = format == Format::nvfp4 ? decode_e4m3(byte) : decode_e8m0(byte);
        const float sum = y[(rows - 1) * 256 + byte];
        EXPECT_TRUE(std::isnan(scale) ? std::isnan(sum) : sum == 127 * 0x1p-8F * scale)
            << cat(name_of(format), " byte ", byte, " gives ", sum);
      }
    }
  }
}

TEST_P(CpuKernels, EveryByteOfAnEightBitWeightHasItsValue) {
  for (const DType dtype : {DType::e4m3, DType::e5m2, DType::i8}) {
    const Tensor codes = Tensor::empty({256, 1}, dtype);
    for (int byte = 0; byte < 256; ++byte) codes.data<uint8_t>()[byte] = byte;
    const QuantMatrix w = QuantMatrix::eight_bit(dtype == DType::i8 ? Format::int8 : Format::fp8, codes,
                                                 Tensor::from(std::vector<float>(256, 1)));
    const std::vector<float> y = product(one_thread, filled(1, 1, 1), w, Recipe::wide).floats();
    for (int byte = 0; byte < 256; ++byte) {
      const float value = w.view().code(byte, 0);
      EXPECT_TRUE(std::isnan(value) ? std::isnan(y[byte]) : y[byte] == value) << name_of(dtype) << " " << byte;
    }
  }
}

// Every finite bf16 value up to the largest E4M3, which includes each tie of E4M3 and E2M1, in blocks of every scale.
TEST_P(CpuKernels, QuantisersAgreeWithTheReferenceOnEveryBf16Value) {
  const Tensor x = Tensor::empty({2, 0x43E0 + 32}, DType::bf16);
  for (int64_t k = 0; k < x.cols(); ++k) {
    x.row<uint16_t>(0)[k] = std::min<int64_t>(k, 0x43E0);
    x.row<uint16_t>(1)[k] = 0x8000 | x.row<uint16_t>(0)[k * 37 % (k + 1)];
  }
  for (const Recipe recipe :
       {Recipe::int8_block, Recipe::int8_hadamard, Recipe::e4m3_token, Recipe::nvfp4, Recipe::mxfp4}) {
    const Prepared actual = ops::prepare(many_threads, RowSource::plain(x), {recipe});
    const Prepared expected = ops::prepare(reference, RowSource::plain(x), {recipe});
    EXPECT_TRUE(same_bits(actual.values, expected.values)) << name_of(recipe);
    EXPECT_TRUE(same_bits(actual.block_scales, expected.block_scales)) << name_of(recipe);
    EXPECT_TRUE(same_bits(actual.row_scales, expected.row_scales)) << name_of(recipe);
  }
}

TEST_P(CpuKernels, SiluHoldsOverTheWholeRangeOfExp) {
  std::vector<float> x{-1e30F, 1e30F, 0, 1e-30F};
  for (int i = -10000; i <= 10000; ++i) x.push_back(static_cast<float>(i) * 0.0101F);
  const std::vector<float> y = ops::silu(one_thread, Tensor::from(x, {1, std::ssize(x)})).floats();
  for (size_t i = 0; i < x.size(); ++i) {
    const double exact = x[i] / (1 + std::exp(-double{x[i]}));
    // Two units in the last place for exp, and half a unit each for the sum and the quotient. Below -88 it gives 0.
    ASSERT_LE(std::abs(y[i] - exact), 3 * FLT_EPSILON * std::abs(exact) + (x[i] < -88 ? 1e-36 : 0)) << x[i];
  }
  EXPECT_TRUE(std::isnan(ops::silu(one_thread, filled(1, 1, NAN)).floats()[0]));
}

TEST_P(CpuKernels, PrefillChunksAndDecodeStepsAttendWithTheSameBits) {
  for (const auto& [head_dim, window] : {std::pair{64, 0}, {20, 70}}) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      const Shape slots{2, 300, head_dim};
      const KvCache cache{random_normal(slots, dtype, 1), random_normal(slots, dtype, 2)};
      const Tensor q = random_normal({300, int64_t{6} * head_dim}, dtype);
      const Tensor all = ops::cached_attention(one_thread, q, run_of(0, 300), cache, window);
      for (const auto& [begin, end] : {std::pair{0, 1}, {127, 128}, {128, 129}, {299, 300}, {100, 141}, {190, 300}}) {
        const Tensor part =
            ops::cached_attention(many_threads, q.slice_rows(begin, end), run_of(begin, end), cache, window);
        EXPECT_TRUE(same_bits(part, all.slice_rows(begin, end))) << cat(head_dim, ": rows ", begin, " to ", end);
      }
    }
  }
}

TEST_P(CpuKernels, AttentionReadsNoSlotBeyondItsRows) {
  const KvCache cache{filled(40, 16, NAN).reshape({1, 40, 16}), filled(40, 16, NAN).reshape({1, 40, 16})};
  const Tensor x = random_normal({9, 16});
  ops::append_to_cache(one_thread, {x, x, x, 16}, run_of(0, 9), cache);
  EXPECT_LE(relative_error(ops::cached_attention(one_thread, x, run_of(0, 9), cache),
                           ops::cached_attention(reference, x, run_of(0, 9), cache)),
            1e-6);
}

TEST_P(CpuKernels, ScratchDoesNotGrowWithTheRows) {
  const auto scratch_bytes = [&](int64_t rows) {
    Context ctx({.threads = 2});
    use_instruction_set(ctx, GetParam());
    const Tensor x = random_normal({rows, 32});
    const Tensor y = ops::attention(ctx, {x, x, x, 32});
    ops::linear(ctx, ops::prepare(ctx, RowSource::plain(x)), random_matrix(Format::nvfp4, 32, 32), {}, y);
    return ctx.arena().peak_used_bytes() - y.bytes();
  };
  EXPECT_EQ(scratch_bytes(768), scratch_bytes(1536));
}

INSTANTIATE_TEST_SUITE_P(In, CpuKernels,
                         ::testing::Values(InstructionSet::portable, InstructionSet::avx2, InstructionSet::avx512),
                         [](const auto& instance) { return std::string(name_of(instance.param)); });

TEST(InstructionSets, BestIsTheWidestAvailableAndPortableIsPlain) {
  Context best;
  Context portable({.kernels = KernelSet::portable});
  EXPECT_EQ(kernels::cpu::instruction_set(portable), InstructionSet::portable);
  for (const InstructionSet set : {InstructionSet::portable, InstructionSet::avx2, InstructionSet::avx512})
    EXPECT_EQ(is_available(set), set <= kernels::cpu::instruction_set(best)) << name_of(set);
}

}  // namespace
}  // namespace halfbyte::test
