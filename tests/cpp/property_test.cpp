// Claims that hold for any input, tried on random ones. The seed is fixed, and a failure prints it.
// `--gtest_shuffle --gtest_repeat=N` tries new seeds, and `--gtest_shuffle --gtest_random_seed=S` repeats one.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "core/random.h"
#include "formats/codecs.h"
#include "formats/quantize.h"
#include "jobs/convert/convert.h"
#include "jobs/synth/synth.h"
#include "ops/attention.h"
#include "ops/linear.h"
#include "ops/prepare.h"
#include "support/heads.h"
#include "support/scratch_folder.h"
#include "support/support.h"

namespace halfbyte::test {
namespace {

class Draws {
 public:
  uint64_t bits() { return random_.bits(drawn_++); }
  /// Small numbers are as likely as large ones, by their logarithm.
  int64_t up_to(int64_t most) { return std::llround(std::pow(most, random_.uniform(drawn_++))); }
  template <class Item>
  Item one_of(std::initializer_list<Item> items) {
    return items.begin()[bits() % items.size()];
  }

 private:
  int seed_ = GTEST_FLAG_GET(shuffle) ? ::testing::UnitTest::GetInstance()->random_seed() : 1;
  ::testing::ScopedTrace note_{__FILE__, __LINE__, cat("seed ", seed_)};
  Random random_{static_cast<uint64_t>(seed_)};
  uint64_t drawn_ = 0;
};

void expect_nearest(float value, uint8_t code, int codes, float (*decode)(uint8_t)) {
  const auto distance = [&](int other) { return std::abs(double{decode(static_cast<uint8_t>(other))} - value); };
  double least = INFINITY;
  for (int other = 0; other < codes; ++other) least = std::fmin(least, distance(other));
  EXPECT_EQ(distance(code), least) << value;
}

TEST(CodecProperty, NoCodeIsNearerToAValueThanItsOwn) {
  Draws draws;
  for (int trial = 0; trial < 2000; ++trial) {
    const float value = std::ldexp(static_cast<float>(static_cast<int32_t>(draws.bits())), -45 + trial % 26);
    expect_nearest(value, encode_e2m1(value), 16, [](uint8_t code) { return decode_e2m1(code); });
    expect_nearest(value, encode_e4m3(value), 256, [](uint8_t code) { return decode_e4m3(code); });
  }
}

TEST(CodecProperty, PackingAnyMatrixKeepsEveryWeight) {
  Draws draws;
  ThreadPool threads(2);
  for (int trial = 0; trial < 30; ++trial) {
    const Format format = draws.one_of({Format::nvfp4, Format::mxfp4});
    const int64_t block = format == Format::nvfp4 ? kNvfp4Block : kMxBlock;
    const Shape shape{draws.up_to(150), block * draws.up_to(12)};
    const Fp4Rows rows = quantize_rows(random_normal(shape, DType::f32, draws.bits()), format, 1, threads).rows;
    std::vector<float> expected;
    for (int64_t i = 0; i < element_count(shape); ++i) {
      const uint8_t scale = rows.block_scales.data<uint8_t>()[i / block];
      expected.push_back(decode_e2m1(rows.codes.data<uint8_t>()[i / 2] >> (i % 2 * 4) & 15) *
                         (format == Format::nvfp4 ? decode_e4m3(scale) : decode_e8m0(scale)));
    }
    const QuantMatrix packed = QuantMatrix::pack(rows, threads);
    EXPECT_EQ(packed.dequantize(threads).floats(), expected) << cat(name_of(format), " ", shape);
    EXPECT_TRUE(same_bits(packed.unpack(threads).codes, rows.codes)) << cat(name_of(format), " ", shape);
  }
}

TEST(DialectProperty, AnyTourOfTheDialectsKeepsEveryCodeAndScale) {
  using enum io::Dialect;
  Draws draws;
  ThreadPool threads(1);
  for (int trial = 0; trial < 12; ++trial) {
    const ScratchFolder folder;
    const Format format = draws.one_of({Format::nvfp4, Format::mxfp4});
    const nn::TensorSpec layer{"fc", {draws.up_to(300), (format == Format::nvfp4 ? 16 : 32) * draws.up_to(12)}};
    jobs::synth({modelopt, Json::Object{}, {layer}}, folder / "0", {.format = format, .seed = draws.bits()});
    const QuantMatrix first = io::Checkpoint(folder / "0").linear("fc", threads).matrix;
    std::string tour = cat(name_of(format), " ", layer.shape);
    for (int step = 0; step < 3; ++step) {
      const io::Dialect next =
          draws.one_of({modelopt, compressed_tensors, quark, format == Format::nvfp4 ? comfy : quark});
      tour += cat(" to ", name_of(next));
      jobs::convert(io::Checkpoint(folder / cat(step)), folder / cat(step + 1), {.dialect = next, .threads = 1});
      const QuantMatrix now = io::Checkpoint(folder / cat(step + 1)).linear("fc", threads).matrix;
      EXPECT_TRUE(same_bits(now.codes, first.codes) && same_bits(now.block_scales, first.block_scales)) << tour;
      // compressed-tensors stores the reciprocal: two roundings of 2^-24 for each visit.
      EXPECT_LE(relative_error(now.global_scales, first.global_scales), 6 * 0x1p-24) << tour;
    }
  }
}

// In f32 and on equal quantised values, so that only the order of additions differs. A product has eight outputs or
// more, since a lone one may be a sum that cancels.
class KernelProperty : public BackendTest {};

TEST_P(KernelProperty, AProductOfAnySizeMatchesTheReference) {
  Draws draws;
  for (int trial = 0; trial < 24; ++trial) {
    const Format format = draws.one_of({Format::nvfp4, Format::mxfp4});
    const Recipe recipe = draws.one_of(
        {Recipe::wide, Recipe::int8_block, Recipe::int8_hadamard, Recipe::e4m3_token, Recipe::nvfp4, Recipe::mxfp4});
    const int64_t block = format == Format::nvfp4 && recipe != Recipe::mxfp4 ? kNvfp4Block : kMxBlock;
    const Shape size{draws.up_to(140), 7 + draws.up_to(200), block * draws.up_to(20)};
    SCOPED_TRACE(cat(name_of(format), " ", size, " ", name_of(recipe)));
    const QuantMatrix w = random_matrix(format, size[1], size[2], draws.bits());
    const RowSource rows = RowSource::plain(random_normal({size[0], size[2]}, DType::f32, draws.bits()));
    const Prepared x = ops::prepare(reference(), rows, {recipe});
    const Prepared own = ops::prepare(ctx(), move_to(rows, device()), {recipe});
    EXPECT_TRUE(same_bits(own.values, x.values) && same_bits(own.block_scales, x.block_scales) &&
                same_bits(own.row_scales, x.row_scales));
    EXPECT_LE(relative_error(ops::linear(ctx(), own, w.to(device())), ops::linear(reference(), x, w)), 1e-5);
  }
}

TEST_P(KernelProperty, NormsAndGatesOfAnyWidthMatchTheReference) {
  Draws draws;
  for (int trial = 0; trial < 24; ++trial) {
    const Shape size{draws.up_to(20), draws.up_to(1500)};
    const Tensor x = random_normal({size[0], 2 * size[1]}, DType::f32, draws.bits());
    const Tensor gain = random_normal({size[1]}, DType::f32, draws.bits(), 1);
    for (const RowSource& source :
         {RowSource::norm(x.slice_cols(0, size[1]).clone(), gain, 1e-5F), RowSource::swiglu(x)}) {
      EXPECT_LE(
          relative_error(ops::materialize(ctx(), move_to(source, device())), ops::materialize(reference(), source)),
          2e-6)
          << cat(size);
    }
  }
}

TEST_P(KernelProperty, AttentionOfAnySizeMatchesTheReference) {
  Draws draws;
  for (int trial = 0; trial < 12; ++trial) {
    const int64_t rows = draws.up_to(140);
    const int64_t head_dim = 4 * draws.up_to(40);
    const int64_t key_heads = draws.up_to(2);
    const int64_t heads = key_heads * draws.up_to(3);
    const int64_t window = draws.up_to(200) - 1;
    const Tensor qkv = random_normal({rows, (heads + 2 * key_heads) * head_dim}, DType::f32, draws.bits());
    std::vector<int32_t> positions(rows);
    std::iota(positions.begin(), positions.end(), 0);
    const auto run = [&](Context& context) {
      const Device place = context.device();
      const Heads parts = split_heads(qkv.to(place), heads, key_heads);
      const Shape room{key_heads, rows, head_dim};
      const KvCache cache{Tensor::zeros(room, DType::f32, place), Tensor::zeros(room, DType::f32, place)};
      const TokenPositions places{Tensor::zeros({rows}, DType::i32, place), Tensor::from(positions).to(place), true};
      ops::append_to_cache(context, parts, places, cache);
      return join_rows({context.download(ops::cached_attention(context, parts.q, places, cache, window)),
                        context.download(ops::attention(context, parts))});
    };
    EXPECT_LE(relative_error(run(ctx()), run(reference())), 1e-5)
        << cat(rows, " rows, ", heads, " and ", key_heads, " heads of ", head_dim, ", window ", window);
  }
}

HB_TEST_ON_EVERY_BACKEND(KernelProperty);

}  // namespace
}  // namespace halfbyte::test
