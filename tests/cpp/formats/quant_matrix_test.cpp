#include "formats/quant_matrix.h"

#include <cmath>

#include "core/random.h"
#include "support/support.h"

namespace halfbyte {
namespace {

using test::same_bits;

Tensor random_bytes(const Shape& shape, int first, int count) {
  Tensor bytes = Tensor::empty(shape, DType::u8);
  for (int64_t i = 0; i < bytes.size(); ++i) bytes.data<uint8_t>()[i] = first + Random(count).bits(i) % count;
  return bytes;
}

Fp4Rows random_rows(Format format, int64_t rows, int64_t cols) {
  const Tensor scales = format == Format::nvfp4
                            ? random_bytes({rows, cols / 16}, 0, 127).reinterpret(DType::e4m3, {rows, cols / 16})
                            : random_bytes({rows, cols / 32}, 100, 50).reinterpret(DType::e8m0, {rows, cols / 32});
  return {format, random_bytes({rows, cols / 2}, 0, 256), scales, test::random_normal({rows})};
}

class Fp4Matrix : public ::testing::TestWithParam<std::tuple<Format, int64_t, int64_t>> {
 protected:
  ThreadPool threads_{2};
  const Fp4Rows source_ = std::apply(random_rows, GetParam());
  const QuantMatrix matrix_ = QuantMatrix::pack(source_, threads_);
};

TEST_P(Fp4Matrix, UnpacksToTheBytesThatWerePacked) {
  const Fp4Rows unpacked = matrix_.unpack(threads_);
  EXPECT_TRUE(same_bits(unpacked.codes, source_.codes));
  EXPECT_TRUE(same_bits(unpacked.block_scales, source_.block_scales));
  EXPECT_TRUE(same_bits(unpacked.global_scales, source_.global_scales));
}

TEST_P(Fp4Matrix, DequantisesAsCodeTimesTheProductOfItsScales) {
  const Tensor weights = matrix_.dequantize(threads_);
  for (int64_t row = 0; row < matrix_.rows; ++row) {
    for (int64_t col = 0; col < matrix_.cols; ++col) {
      const float code = decode_e2m1(source_.codes.row<uint8_t>(row)[col / 2] >> (col % 2 * 4));
      const uint8_t byte = source_.block_scales.row<uint8_t>(row)[col / matrix_.block_cols];
      const float scale = matrix_.format == Format::nvfp4 ? decode_e4m3(byte) : decode_e8m0(byte);
      ASSERT_EQ(weights.row<float>(row)[col], code * (scale * source_.global_scales.data<float>()[row]));
      ASSERT_LE(std::fabs(code * scale / matrix_.e4m3_units.data<float>()[row]), kE4m3Max);
    }
  }
}

TEST_P(Fp4Matrix, IsPaddedWithZeros) {
  const MatrixView view = matrix_.view();
  for (int64_t row = 0; row < round_up(view.rows, kTileRows); ++row) {
    for (int64_t col = row < view.rows ? view.cols : 0; col < view.padded_cols; ++col)
      ASSERT_EQ(view.unscaled(row, col), 0);
  }
}

INSTANTIATE_TEST_SUITE_P(Ragged, Fp4Matrix,
                         ::testing::Values(std::tuple(Format::nvfp4, 1, 16), std::tuple(Format::nvfp4, 67, 80),
                                           std::tuple(Format::mxfp4, 33, 96), std::tuple(Format::mxfp4, 64, 32)));

TEST(QuantMatrix, GatheringAndSlicingRowsRoundsNothingInAnyFormat) {
  ThreadPool threads(2);
  for (const Format format : {Format::nvfp4, Format::mxfp4, Format::fp8, Format::mxfp8, Format::int8, Format::dense}) {
    const QuantMatrix a = test::random_matrix(format, 45, 96, 1);
    const QuantMatrix b = test::random_matrix(format, 70, 96, 2);
    const Tensor wide_a = a.dequantize(threads);
    const Tensor wide_b = b.dequantize(threads);
    const QuantMatrix gathered = gather_rows({{&b, 31, 70}, {&a, 0, 45}, {&b, 3, 4}}, threads);
    EXPECT_TRUE(same_bits(gathered.dequantize(threads),
                          join_rows({wide_b.slice_rows(31, 70), wide_a, wide_b.slice_rows(3, 4)})))
        << name_of(format);
    EXPECT_TRUE(same_bits(b.slice_rows(32, 69).dequantize(threads), wide_b.slice_rows(32, 69))) << name_of(format);
  }
}

TEST(QuantMatrix, OnlyMatricesOfOneFormatAndWidthCanJoin) {
  const QuantMatrix matrix = test::random_matrix(Format::nvfp4, 8, 64);
  EXPECT_TRUE(can_join(matrix, test::random_matrix(Format::nvfp4, 3, 64)));
  EXPECT_FALSE(can_join(matrix, test::random_matrix(Format::mxfp4, 8, 64)));
  EXPECT_FALSE(can_join(matrix, test::random_matrix(Format::nvfp4, 8, 32)));
}

}  // namespace
}  // namespace halfbyte
