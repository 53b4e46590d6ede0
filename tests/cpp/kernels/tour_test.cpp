// Launches every GPU kernel, at sizes small enough for compute-sanitizer's racecheck and long enough for each ring of
// shared memory to wrap. tests/sanitize_kernels.py names any kernel that this leaves out.
#include "ops/indexed_attention.h"
#include "ops/linear.h"
#include "ops/prepare.h"
#include "ops/vae.h"
#include "selftest/trial.h"
#include "support/kernel_watch.h"
#include "support/support.h"

#ifdef HALFBYTE_WRAPS_CUDA
#include "kernels/gpu/generic/generic.h"
#endif

namespace halfbyte::test {
namespace {

using namespace selftest;

constexpr Recipe kRecipes[] = {Recipe::wide,       Recipe::int8_block, Recipe::int8_hadamard,
                               Recipe::e4m3_token, Recipe::nvfp4,      Recipe::mxfp4};
/// More columns than a quantiser's threads hold at once.
constexpr int64_t kLongRow = 33024;

std::vector<Backend> gpu_backends() {
  std::vector<Backend> all = backends();
  std::erase_if(all, [](const Backend& backend) { return !backend.device.is_gpu(); });
  return all;
}

class Tour : public BackendTest {
 protected:
  /// Persistent blocks then take several tiles each, however small the work.
  static void shrink_card(Context& context, int multiprocessors) {
    const_cast<gpu::Properties&>(context.gpu()).multiprocessors = multiprocessors;
  }

  /// Doctor's trials, in bf16 for the tuned kernels and in f32 for the generic ones.
  static void pass_trials(void (*add_trials)(Plan&), bool is_large = false, int multiprocessors = 0) {
    Options how = options();
    how.dtype = how.kernels == KernelSet::generic ? DType::f32 : DType::bf16;
    const std::unique_ptr<Context> context = make_context(how);
    if (multiprocessors > 0) shrink_card(*context, multiprocessors);
    Context reference({.dtype = how.dtype, .kernels = KernelSet::reference});
    Plan plan{*context, {std::begin(kRecipes), std::end(kRecipes)}, is_large && how.kernels != KernelSet::generic};
    add_trials(plan);
    const Side side{*context, reference};
    for (const Trial& trial : plan.trials)
      EXPECT_LE(error_of(trial, trial.setup(side), side), trial.bound) << trial.name;
  }

  /// Every row of x is the same, so that the reference computes one.
  void expect_product(const QuantMatrix& w, Recipe recipe, int64_t rows) {
    const Tensor row = random_normal({1, w.cols}, DType::bf16, 1);
    const Prepared x = ops::prepare(reference(), RowSource::plain(join_rows(std::vector(rows, row))), {recipe});
    const Tensor expected = ops::linear(reference(), ops::prepare(reference(), RowSource::plain(row), {recipe}), w);
    // Both sides round to bf16, and so differ by at most its last place.
    EXPECT_LE(relative_error(ops::linear(ctx(), move_to(x, device()), w.to(device())),
                             join_rows(std::vector(rows, expected))),
              0x1p-8)
        << cat(name_of(w.format), " ", name_of(recipe), " ", Shape{rows, w.rows, w.cols});
  }

  void expect_packed_products(Format format, Recipe recipe) {
    shrink_card(ctx(), 4);
    if (options().kernels == KernelSet::portable) {
      for (const int64_t rows : {1, 13, 35}) expect_product(random_matrix(format, 72, 2208), recipe, rows);
      expect_product(random_matrix(format, 1096, 160), recipe, 13);
    } else if (options().kernels == KernelSet::best && recipe == Recipe::wide) {
      const QuantMatrix w = random_matrix(format, 2056, 2048);
      for (const int64_t rows : {29, 61, 125, 253}) expect_product(w, recipe, rows);
    } else if (options().kernels == KernelSet::best) {
      for (const int64_t rows : {13, 29}) expect_product(random_matrix(format, 1784, 1536), recipe, rows);
      for (const int64_t rows : {61, 125, 189}) expect_product(random_matrix(format, 1288, 1536), recipe, rows);
    }
  }
};

TEST_P(Tour, Products) {
  pass_trials([](Plan& plan) {
    // The generic product is one kernel for floats and one for integers, whatever the recipe and the rows.
    const bool is_generic = plan.ctx.options().kernels == KernelSet::generic;
    if (is_generic) plan.recipes = {Recipe::int8_hadamard};
    add_linear_trials(plan);
    if (is_generic) std::erase_if(plan.trials, [](const Trial& trial) { return !trial.name.ends_with("x160"); });
  });
}

TEST_P(Tour, Producers) { pass_trials(add_prepare_trials); }
TEST_P(Tour, Elementwise) { pass_trials(add_elementwise_trials); }
TEST_P(Tour, Sampling) { pass_trials(add_sampling_trials); }
TEST_P(Tour, Attention) { pass_trials(add_attention_trials, /*is_large=*/true); }
TEST_P(Tour, DeltaNet) { pass_trials(add_delta_net_trials, /*is_large=*/true); }
TEST_P(Tour, IndexedAttention) { pass_trials(add_indexed_attention_trials, false, /*multiprocessors=*/2); }
TEST_P(Tour, Experts) { pass_trials(add_expert_trials); }
TEST_P(Tour, HyperConnections) { pass_trials(add_hyper_connection_trials); }
TEST_P(Tour, Vaes) { pass_trials(add_vae_trials); }
TEST_P(Tour, Solver) { pass_trials(add_solver_trials); }
TEST_P(Tour, Backward) { pass_trials(add_backward_trials, /*is_large=*/true); }

TEST_P(Tour, Int8Attention) {
  pass_trials([](Plan& plan) { add_quantized_attention_trial(plan, AttentionMode::int8); }, /*is_large=*/true);
}

TEST_P(Tour, Int8Fp8Attention) {
  pass_trials([](Plan& plan) { add_quantized_attention_trial(plan, AttentionMode::int8_fp8); }, /*is_large=*/true);
}

TEST_P(Tour, DenseProductsFillASmallCard) {
  if (options().kernels != KernelSet::best)
    return expect_product(random_matrix(Format::int8, 8, 37), Recipe::wide, 130);
  shrink_card(ctx(), 2);
  const QuantMatrix w = random_matrix(Format::nvfp4, 264, 1056);
  for (const Recipe recipe : {Recipe::wide, Recipe::int8_hadamard}) expect_product(w, recipe, 260);
}

#ifdef HALFBYTE_WRAPS_CUDA
// Alone, since the generic product that would follow takes racecheck minutes at this length.
TEST_P(Tour, LongRowsOfWeightsAreRotatedAsInputsAre) {
  const QuantMatrix w = random_matrix(Format::nvfp4, 2, kLongRow);
  const RowSource rows = RowSource::plain(w.dequantize(reference().threads()));
  // The global scale enters before the rounding on one side and after it on the other, which moves a few codes by one.
  EXPECT_LE(relative_error(kernels::generic::expand_rotated(ctx(), w.to(device())).values,
                           ops::prepare(reference(), rows, {Recipe::int8_hadamard}).values),
            0x1p-8);
}
#endif

TEST_P(Tour, Bf16RowsOfOddWidths) {
  const auto run = [](Context& side) -> Results {
    const Device device = side.device();
    const Window window{{5, 3, 1, 1, 2}, {4, 3, 1, 1, 1, 1, true}, {7, 3, 1, 1, 1, 1, true}};
    const Tensor pixels = random_normal({window.inputs(), 3}, DType::bf16).to(device);
    const RowPages ring = ops::make_row_pages(side, {RowEncoding::f32, 22, 6}, 4);
    ops::update_cache(side, {Side{side, side}.run_of(0, 4),
                             random_normal({3}).to(device),
                             1e-6F,
                             {random_normal({4, 22}, DType::bf16).to(device), random_normal({22}).to(device), ring, 4},
                             {}});
    return {ops::unfold(side, pixels, window, 0, window.outputs()), ops::read_rows(side, ring, 0, 4)};
  };
  const Results actual = run(ctx());
  const Results expected = run(reference());
  EXPECT_TRUE(same_bits(actual[0], expected[0]));
  EXPECT_LE(relative_error(actual[1], expected[1]), 0x1p-8);
}

TEST_P(Tour, LongRowsAreQuantisedAsTheirOwnValues) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for (const int64_t cols : {int64_t{256}, kLongRow}) {
      const Tensor x = random_normal({2, cols}, dtype).to(device());
      const Tensor gain = random_normal({cols}, DType::f32, 1).to(device());
      for (const RowSource& source : {RowSource::norm(x, gain, 1e-5F), RowSource::gate(x, x)}) {
        const RowSource rows = RowSource::plain(ctx().download(ops::materialize(ctx(), source)));
        for (const Recipe recipe : kRecipes) {
          EXPECT_TRUE(
              same_bits(ops::prepare(ctx(), source, {recipe}).values, ops::prepare(reference(), rows, {recipe}).values))
              << cat(name_of(dtype), " ", cols, " ", name_of(recipe));
        }
      }
    }
  }
}

TEST_P(Tour, GroupedProducts) {
  constexpr int64_t kOutputs = 512;
  constexpr int64_t kInputs = 1792;
  const QuantMatrix fp8 =
      QuantMatrix::eight_bit(Format::fp8, random_matrix(Format::mxfp8, kOutputs, kInputs).codes,
                             random_normal({kOutputs}), random_normal({kOutputs, kInputs / 128}), 128);
  const QuantMatrix dense = QuantMatrix::dense(random_normal({kOutputs, kInputs}, DType::bf16));
  for (const auto& [w, rows] : {std::pair{fp8, 1}, {dense, 1}, {dense, 11}}) {
    const Tensor x = random_normal({rows, 2 * kInputs}, DType::bf16, 1);
    EXPECT_LE(relative_error(ops::grouped_linear(ctx(), x.to(device()), w.to(device())),
                             ops::grouped_linear(reference(), x.to(DType::f32), w)),
              3e-3);  // the result is rounded to bf16
  }
}

TEST_P(Tour, Fp8CacheRowsThatAreReadOften) {
  const auto attend = [](Context& side, DType dtype) {
    const RowPages rows = ops::make_row_pages(side, {RowEncoding::fp8_blocks, 512, 64}, 8);
    ops::write_rows(side, rows, 0, random_normal({8, 512}));
    const Device device = side.device();
    const RowList list{rows, {}, random_indices(140, 8).reshape({2, 70}).to(device), 70};
    const Tensor q = random_normal({2, 512}, DType::bf16, 1).to(dtype).to(device);
    return ops::indexed_attention(side, {q, {}, {list}, random_normal({1}).to(device)});
  };
  // The weights, a split's part and the result are each rounded to bf16.
  EXPECT_LE(relative_error(attend(ctx(), DType::bf16), attend(reference(), DType::f32)), 0x1p-8);
}

TEST_P(Tour, Fp8IndexKeys) {
  const auto score = [](Context& side) {
    const RowPages keys = ops::make_row_pages(side, {RowEncoding::fp8_whole, 128, 64}, 100);
    ops::write_rows(side, keys, 0, random_normal({100, 128}));
    const Device device = side.device();
    return ops::index_scores(side, {random_normal({1, 7 * 128L}, DType::bf16, 1).to(device),
                                    random_normal({1, 7}, DType::bf16, 2).to(device),
                                    selftest::random_transform(1, 64, 32, false, device).rotation,
                                    {keys, Tensor::from(std::vector{0, 100}).to(device), {}, 100}});
  };
  EXPECT_LE(relative_error(score(ctx()), score(reference())), 0x1p-8);  // tensor cores round half of q to bf16 again
}

TEST_P(Tour, PackedNvfp4ByBf16) { expect_packed_products(Format::nvfp4, Recipe::wide); }
TEST_P(Tour, PackedMxfp4ByBf16) { expect_packed_products(Format::mxfp4, Recipe::wide); }
TEST_P(Tour, PackedNvfp4ByE4m3) { expect_packed_products(Format::nvfp4, Recipe::e4m3_token); }
TEST_P(Tour, PackedMxfp4ByE4m3) { expect_packed_products(Format::mxfp4, Recipe::e4m3_token); }

INSTANTIATE_TEST_SUITE_P(On, Tour, ::testing::ValuesIn(gpu_backends()),
                         [](const auto& instance) { return std::string(instance.param.name); });

}  // namespace
}  // namespace halfbyte::test
