#include "formats/quantize.h"

#include <algorithm>
#include <cmath>

#include "support/support.h"

namespace halfbyte {
namespace {

class Quantize : public ::testing::Test {
 protected:
  Tensor round_trip(const Tensor& weights, Format format) {
    return quantize(weights, format, threads_).dequantize(threads_);
  }

  ThreadPool threads_{2};
};

double block_error(const float* weights, int64_t count, double step) {
  double error = 0;
  for (const float* weight = weights; weight < weights + count; ++weight) {
    double miss = INFINITY;
    for (const double value : {0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0})
      miss = std::min(miss, std::fabs(std::fabs(*weight) - value * step));
    error += miss * miss;
  }
  return error;
}

TEST_F(Quantize, GaussianWeightsLoseLessThanUnderAbsmax) {
  const Tensor weights = test::random_normal({256, 2048});
  EXPECT_LE(test::relative_error(round_trip(weights, Format::nvfp4), weights), 0.083);  // absmax: 0.095
  EXPECT_LE(test::relative_error(round_trip(weights, Format::mxfp4), weights), 0.113);  // absmax: 0.115
}

TEST_F(Quantize, TheSearchIsAsGoodAsTryingEveryScale) {
  const Tensor weights = test::random_normal({8, 512});
  for (const Format format : {Format::nvfp4, Format::mxfp4}) {
    const bool is_nvfp4 = format == Format::nvfp4;
    const int64_t block = is_nvfp4 ? kNvfp4Block : kMxBlock;
    const float global_scale = is_nvfp4 ? nvfp4_weight_scale(largest_magnitude(weights, threads_)) : 1;
    double best = 0;
    for (int64_t first = 0; first < weights.size(); first += block) {
      double least = INFINITY;
      for (int byte = is_nvfp4 ? 1 : 110; byte < (is_nvfp4 ? 127 : 140); ++byte) {
        const double step = global_scale * (is_nvfp4 ? decode_e4m3(byte) : decode_e8m0(byte));
        least = std::min(least, block_error(weights.data<float>() + first, block, step));
      }
      best += least;
    }
    // A rare NVFP4 block does best just outside the nine scales that are tried.
    EXPECT_NEAR(quantize_rows(weights, format, global_scale, threads_).squared_error, best,
                best * (is_nvfp4 ? 1e-3 : 1e-6));
  }
}

TEST_F(Quantize, CodesAreThePlainEncodingUnderTheChosenScale) {
  std::vector<float> values;
  for (int quarter = -24; quarter < 24; ++quarter)
    values.insert(values.end(), {6, -6, 6, static_cast<float>(quarter) / 4});
  const Fp4Rows rows = quantize_rows(Tensor::from(values, {1, 192}), Format::mxfp4, 1, threads_).rows;
  for (size_t col = 0; col < values.size(); ++col) {
    ASSERT_EQ(rows.block_scales.data<uint8_t>()[col / kMxBlock], 127);
    EXPECT_EQ(rows.codes.data<uint8_t>()[col / 2] >> (col % 2 * 4) & 15, encode_e2m1(values[col])) << values[col];
  }
}

TEST_F(Quantize, TheErrorIsTheSameAtEverySize) {
  for (const Format format : {Format::nvfp4, Format::mxfp4}) {
    const Tensor weights = test::random_normal({4, 256});
    const Tensor expected = round_trip(weights, format);
    for (const int exponent : {-100, 120}) {
      const auto scaled = [&](const Tensor& tensor) {
        std::vector<float> values = tensor.floats();
        for (float& value : values) value = std::ldexp(value, exponent);
        return Tensor::from(values, tensor.shape());
      };
      EXPECT_TRUE(test::same_bits(round_trip(scaled(weights), format), scaled(expected))) << exponent;
    }
  }
}

TEST_F(Quantize, ZerosStayZeroAndValuesThatAreNotFiniteAreRefused) {
  for (const Format format : {Format::nvfp4, Format::mxfp4}) {
    const Tensor weights = Tensor::zeros({3, 64}, DType::f32);
    EXPECT_TRUE(test::same_bits(round_trip(weights, format), weights));
    weights.data<float>()[70] = -NAN;
    EXPECT_TRUE(test::fails_with([&] { round_trip(weights, format); }, {"NaN"}));
    EXPECT_TRUE(test::fails_with(
        [&] {
          round_trip(Tensor::zeros({3, 40}, DType::f32), format);
        },
        {"whole blocks", "40"}));
  }
}

}  // namespace
}  // namespace halfbyte
