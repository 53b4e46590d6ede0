// DeepSeek-V4's caches against their formulas in float64, written out here.
#include <algorithm>

#include "core/error.h"
#include "formats/codecs.h"
#include "ops/indexed_attention.h"
#include "support/indexed_formulas.h"
#include "support/support.h"

namespace halfbyte::test {
namespace {

using namespace formulas;

class SparseCache : public BackendTest {};

/// Three sequences' tokens, and the cache that they go through.
struct Feed {
  static constexpr int kSequences = 3;
  static constexpr int kTokens = 45;
  static constexpr int kWindow = 6;

  Context& ctx;
  RowFormat format;
  int ratio;
  int lanes;
  int64_t cols = int64_t{lanes} * format.width;
  Tensor tokens = random_normal({int64_t{kSequences} * kTokens, format.width + 2 * cols});
  Tensor bias = random_normal({ratio, cols}, DType::f32, 1);
  Tensor gain = random_normal({format.width}, DType::f32, 2);
  RowPages ring = ops::make_row_pages(ctx, format, int64_t{kSequences} * kWindow);
  RowPages rows = ops::make_row_pages(ctx, format, int64_t{kSequences} * (kTokens / ratio));
  Tensor open = random_normal({kSequences, lanes, 3, format.width}).to(ctx.device());

  /// Returns the rows that each query sees in the window, summed.
  std::vector<float> add(const std::vector<int32_t>& sequences, const std::vector<int32_t>& positions, bool one_run) {
    std::vector<Tensor> parts;
    for (size_t i = 0; i < positions.size(); ++i) {
      const int64_t token = sequences[i] * kTokens + positions[i];
      parts.push_back(tokens.slice_rows(token, token + 1));
    }
    const Device device = ctx.device();
    const Tensor x = join_rows(parts).to(device);
    const Compressor compressor{
        x.slice_cols(0, cols), x.slice_cols(cols, 2 * cols), bias.to(device), gain.to(device), rows, open};
    const VisibleRows visible =
        ops::update_cache(ctx, {{Tensor::from(sequences).to(device), Tensor::from(positions).to(device), one_run},
                                Tensor::from(frequencies(format.rope_dim)).to(device),
                                kEps,
                                {x.slice_cols(2 * cols, x.cols()), gain.to(device), ring, kWindow},
                                {compressor}});
    const std::vector<int32_t> spans = integers(visible.window.spans);
    const std::vector<int32_t> compressed = integers(visible.compressed_spans);
    std::vector<float> sums(positions.size() * format.width);
    for (size_t i = 0; i < positions.size(); ++i) {
      EXPECT_EQ(compressed[2 * i], sequences[i] * (kTokens / ratio));
      EXPECT_EQ(compressed[2 * i + 1], (positions[i] + 1) / ratio);
      const std::vector<float> seen = ops::read_rows(ctx, visible.window.rows, spans[2 * i], spans[2 * i + 1]).floats();
      for (size_t k = 0; k < seen.size(); ++k) sums[i * format.width + k % format.width] += seen[k];
    }
    return sums;
  }

  Vector window_sum(int sequence, int position) const {
    Vector sum(format.width);
    for (int u = std::max(0, position + 1 - kWindow); u <= position; ++u) {
      const Vector row = part_of(tokens, sequence * kTokens + u, 2 * cols, format.width);
      std::ranges::transform(sum, turned(normed(row, gain), format.rope_dim, u), sum.begin(), std::plus());
    }
    return sum;
  }

  Vector compressed_row(int sequence, int j) const {
    Vector sums(format.width);
    Vector totals(format.width);
    for (int u = std::max(0, (j + 1 - lanes) * ratio); u < (j + 1) * ratio; ++u) {
      const float* token = tokens.row<float>(sequence * kTokens + u);
      for (int d = 0; d < format.width; ++d) {
        const int col = lanes == 2 && u / ratio == j ? format.width + d : d;
        const double weight = std::exp(double{token[cols + col]} + bias.row<float>(u % ratio)[col]);
        sums[d] += weight * token[col];
        totals[d] += weight;
      }
    }
    std::ranges::transform(sums, totals, sums.begin(), std::divides());
    return turned(normed(sums, gain), format.rope_dim, j * ratio);
  }
};

TEST_P(SparseCache, TakesChunksOfAnyLengthAndThenAllSequencesAtOnce) {
  const std::vector<std::vector<int>> chunks{{30}, {1, 2, 3, 13, 1, 5, 7}, {4, 4, 19}};
  // E4M3 rounds by 2^-4 / sqrt(3) at most.
  for (const auto& [format, bound] : {std::pair{RowFormat{RowEncoding::f32, 22, 6}, 1e-6},
                                      {{RowEncoding::bf16, 512, 64}, 2e-3},
                                      {{RowEncoding::fp8_blocks, 512, 64}, 2.8e-2},
                                      {{RowEncoding::fp8_whole, 128, 64}, 3e-2}}) {
    for (const auto& [ratio, lanes] : {std::pair{4, 2}, {11, 1}, {1, 1}}) {
      Feed feed{ctx(), format, ratio, lanes};
      std::vector<float> windows;
      std::vector<float> expected;
      const auto add = [&](const std::vector<int32_t>& sequences, const std::vector<int32_t>& positions, bool one_run) {
        for (const float sum : feed.add(sequences, positions, one_run)) windows.push_back(sum);
        for (size_t i = 0; i < positions.size(); ++i) append(expected, feed.window_sum(sequences[i], positions[i]));
      };
      std::vector<int32_t> lengths(Feed::kSequences);
      for (int sequence = 0; sequence < Feed::kSequences; ++sequence) {
        for (const int rows : chunks[sequence]) {
          add(std::vector<int32_t>(rows, sequence), counting(lengths[sequence], rows), true);
          lengths[sequence] += rows;
        }
      }
      for (int step = 0; step < 13; ++step) add({2, 0, 1}, {lengths[2]++, lengths[0]++, lengths[1]++}, false);
      EXPECT_LE(relative_error(Tensor::from(windows), Tensor::from(expected)), bound) << format.row_bytes();

      for (int sequence = 0; sequence < Feed::kSequences; ++sequence) {
        expected.clear();
        for (int j = 0; j < lengths[sequence] / ratio; ++j) append(expected, feed.compressed_row(sequence, j));
        const Tensor stored =
            ops::read_rows(ctx(), feed.rows, int64_t{sequence} * (Feed::kTokens / ratio), lengths[sequence] / ratio);
        EXPECT_LE(relative_error(stored, Tensor::from(expected)), bound) << cat(format.row_bytes(), " ", ratio);
      }
    }
  }
}

HB_TEST_ON_EVERY_BACKEND(SparseCache);

TEST(RowPages, HoldAllValuesOfAPageAndThenEightScaleBytesForEachRow) {
  Context ctx;
  const RowFormat format{RowEncoding::fp8_blocks, 512, 64};
  ASSERT_EQ(format.row_bytes(), 584);
  const RowPages pages{Tensor::zeros({2, 4L * 584}, DType::u8), format, 4};
  const Tensor row = Tensor::zeros({1, 512}, DType::f32);
  row.data<float>()[0] = 448;
  row.data<float>()[65] = -450;
  row.data<float>()[511] = 1.5F;
  ops::write_rows(ctx, pages, 6, row);
  const uint8_t* values = pages.pages.row<uint8_t>(1) + 2L * 576;
  const uint8_t* scales = pages.pages.row<uint8_t>(1) + 4L * 576 + 2L * 8;
  EXPECT_EQ(decode_e4m3(values[0]), 448);
  EXPECT_EQ(decode_e4m3(values[65]), -224);
  EXPECT_EQ(values[575] << 8 | values[574], 0x3FC0);
  // 2^0, 2^1, and for zeros the power of two above 1e-4 / 448.
  EXPECT_EQ(std::vector<int>(scales, scales + 8), (std::vector<int>{127, 128, 105, 105, 105, 105, 105, 0}));
}

}  // namespace
}  // namespace halfbyte::test
