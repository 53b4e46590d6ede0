#include "formats/codecs.h"

#include <cmath>

#include "formats/hadamard.h"
#include "support/support.h"

namespace halfbyte {
namespace {

// The value of a small float's unsigned bits, from its definition.
double value_of(int bits, int fraction_bits, int bias) {
  const int exponent = bits >> fraction_bits;
  const double fraction = std::ldexp(bits % (1 << fraction_bits), -fraction_bits);
  return exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias);
}

// Every value encodes to itself, each tie to the even neighbour, and the floats beside a tie to the nearer one.
void expect_nearest_even(uint8_t (*encode)(float), int largest, int fraction_bits, int bias, int sign) {
  for (int bits = 0; bits < largest; ++bits) {
    const auto value = static_cast<float>(value_of(bits, fraction_bits, bias));
    const float tie = (value + static_cast<float>(value_of(bits + 1, fraction_bits, bias))) / 2;
    for (const auto& [input, expected] :
         {std::pair(value, bits), std::pair(std::nextafter(tie, 0.0F), bits), std::pair(tie, bits + bits % 2),
          std::pair(std::nextafter(tie, INFINITY), bits + 1)}) {
      EXPECT_EQ(encode(input), expected) << input;
      EXPECT_EQ(encode(-input), expected | sign) << -input;
    }
  }
  for (const float large : {static_cast<float>(value_of(largest, fraction_bits, bias)), 465.0F, 1e30F, INFINITY}) {
    EXPECT_EQ(encode(large), largest) << large;
    EXPECT_EQ(encode(-large), largest | sign) << -large;
  }
}

TEST(Codecs, EveryE2m1CodeHasItsValue) {
  for (int code = 0; code < 16; ++code) {
    EXPECT_EQ(std::fabs(decode_e2m1(code)), value_of(code % 8, 1, 1)) << code;
    EXPECT_EQ(std::signbit(decode_e2m1(code)), code >= 8) << code;
  }
}

TEST(Codecs, EveryE4m3ByteHasItsValue) {
  for (int byte = 0; byte < 256; ++byte) {
    const float value = decode_e4m3(byte);
    EXPECT_TRUE(byte % 128 == 127 ? std::isnan(value) : std::fabs(value) == value_of(byte % 128, 3, 7)) << byte;
    EXPECT_EQ(std::signbit(value), byte >= 128) << byte;
    EXPECT_EQ(is_nan_e4m3(byte), std::isnan(value)) << byte;
  }
}

TEST(Codecs, EveryE5m2ByteHasItsValue) {
  for (int byte = 0; byte < 256; ++byte) {
    const int bits = byte % 128;
    const double expected = (byte < 128 ? 1 : -1) * (bits == 0x7C ? INFINITY : value_of(bits, 2, 15));
    EXPECT_TRUE(bits > 0x7C ? std::isnan(decode_e5m2(byte)) : decode_e5m2(byte) == expected) << byte;
  }
}

TEST(Codecs, EveryE8m0ByteIsAPowerOfTwoButTheLast) {
  for (int byte = 0; byte < 255; ++byte) EXPECT_EQ(decode_e8m0(byte), std::ldexp(1.0, byte - 127)) << byte;
  EXPECT_TRUE(std::isnan(decode_e8m0(255)));
}

TEST(Codecs, E2m1RoundsToNearestEvenAndSaturates) {
  expect_nearest_even([](float value) { return encode_e2m1(value); }, 7, 1, 1, 8);
}

TEST(Codecs, E4m3RoundsToNearestEvenAndSaturates) {
  expect_nearest_even([](float value) { return encode_e4m3(value); }, 0x7E, 3, 7, 0x80);
  EXPECT_TRUE(is_nan_e4m3(encode_e4m3(NAN)));
}

TEST(Codecs, ACodeTimesItsScaleIsExactInSixteenBits) {
  for (int code = 0; code < 16; ++code) {
    for (int byte = 0; byte < 0x7F; ++byte) {
      const float product = decode_e2m1(code) * decode_e4m3(byte);
      ASSERT_EQ(decode_bf16(encode_bf16(product)), product);
      ASSERT_EQ(decode_f16(encode_f16(product)), product);
    }
  }
}

TEST(Codecs, TheEvenRuleStepsUpFromASignificandOfSevenQuarters) {
  for (int exponent = -125; exponent < 127; ++exponent) {
    const float step = std::ldexp(1.75F, exponent);
    EXPECT_EQ(mxfp4_scale_even(std::ldexp(1.0F, exponent)), exponent + 125);
    EXPECT_EQ(mxfp4_scale_even(std::nextafter(step, 0.0F)), exponent + 125);
    EXPECT_EQ(mxfp4_scale_even(step), exponent + 126);
  }
  EXPECT_EQ(mxfp4_scale_even(0), 0);
}

TEST(Hadamard, IsTheKroneckerPowerOfItsSmallMatrixAndItsOwnInverse) {
  for (const int64_t group : {4, 16, 256}) {
    const Tensor x = test::random_normal({2 * group});
    std::vector<float> expected;
    for (int64_t i = 0; i < x.size(); ++i) {
      double sum = 0;
      for (int64_t j = 0; j < group; ++j) {
        double term = x.data<float>()[i / group * group + j];
        // The small matrix is -1 where row and column add up to 3.
        for (int64_t digit = 1; digit < group; digit *= 4) term *= i / digit % 4 + j / digit % 4 == 3 ? -0.5 : 0.5;
        sum += term;
      }
      expected.push_back(static_cast<float>(sum));
    }
    const Tensor rotated = x.clone();
    rotate_groups(rotated.data<float>(), x.size(), group);
    EXPECT_LE(test::relative_error(rotated, Tensor::from(expected)), 1e-6) << group;  // a dozen f32 roundings
    rotate_groups(rotated.data<float>(), x.size(), group);
    EXPECT_LE(test::relative_error(rotated, x), 1e-6) << group;
  }
}

}  // namespace
}  // namespace halfbyte
