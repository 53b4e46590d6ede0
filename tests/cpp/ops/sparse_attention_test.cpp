// Each operation against its formula in float64, written out here.
#include "ops/sparse_attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "formats/codecs.h"
#include "ops/attention.h"
#include "ops/linear.h"
#include "ops/prepare.h"
#include "support/support.h"

namespace halfbyte::test {
namespace {

using Vector = std::vector<double>;

constexpr float kEps = 1e-6F;

Vector part_of(const Tensor& matrix, int64_t row, int64_t first, int64_t count) {
  const std::vector<float> values = matrix.slice_rows(row, row + 1).slice_cols(first, first + count).floats();
  return {values.begin(), values.end()};
}

double dot(const Vector& a, const Vector& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }

Vector normed(Vector x, const Tensor& gain = {}) {
  const double rms = std::sqrt(dot(x, x) / static_cast<double>(x.size()) + kEps);
  for (size_t i = 0; i < x.size(); ++i) x[i] *= (gain ? gain.data<float>()[i] : 1) / rms;
  return x;
}

std::vector<float> frequencies(int rope_dim) {
  std::vector<float> values;
  for (int i = 0; i < rope_dim; i += 2) values.push_back(std::pow(100.0F, -static_cast<float>(i) / 64));
  return values;
}

Vector turned(Vector x, int rope_dim, int position) {
  double* pair = x.data() + x.size() - rope_dim;
  for (const float frequency : frequencies(rope_dim)) {
    const double angle = static_cast<float>(position) * frequency;
    const double even = pair[0];
    pair[0] = even * std::cos(angle) - pair[1] * std::sin(angle);
    pair[1] = even * std::sin(angle) + pair[1] * std::cos(angle);
    pair += 2;
  }
  return x;
}

void append(std::vector<float>& all, const Vector& more) { all.insert(all.end(), more.begin(), more.end()); }

std::vector<int32_t> counting(int begin, int count) {
  std::vector<int32_t> values(count);
  std::iota(values.begin(), values.end(), begin);
  return values;
}

std::vector<int32_t> integers(const Tensor& tensor) {
  const Tensor host = tensor.to(Device::cpu());
  return {host.data<int32_t>(), host.data<int32_t>() + host.size()};
}

class SparseOp : public BackendTest {
 protected:
  /// For rows at positions 0, 1, ...
  Tensor rotation(int rows, int rope_dim) {
    return ops::rope_table(ctx(), Tensor::from(counting(0, rows)).to(device()),
                           Tensor::from(frequencies(rope_dim)).to(device()));
  }

  /// Random rows, in pages that lie apart unless they hold one row.
  RowPages random_pages(const RowFormat& format, int64_t pages, int64_t page_rows, uint64_t seed) {
    const int64_t bytes = page_rows * format.row_bytes();
    const Tensor memory = Tensor::zeros({pages, page_rows == 1 ? bytes : bytes + 32}, DType::u8, device());
    RowPages made{memory.slice_cols(0, bytes), format, page_rows};
    ops::write_rows(ctx(), made, 0, random_normal({made.rows(), format.width}, DType::f32, seed));
    return made;
  }
};

struct AttentionCase {
  RowFormat format;
  DType dtype;
  int heads;
  int rows;
  int most;       ///< entries of the second list
  int pages = 5;  ///< of the second list; in a prompt, FP8 rows are widened first unless they are many
};

/// The first list is a window of up to 70 rows; the second has holes, and a query in seven has neither.
struct Lists {
  std::vector<int32_t> window_spans;
  std::vector<int32_t> spans;
  Tensor indices;

  explicit Lists(const AttentionCase& c)
      : indices(random_indices(int64_t{c.rows} * c.most, 330).reshape({c.rows, c.most})) {
    for (int row = 0; row < c.rows; ++row) {
      const bool is_empty = row % 7 == 2;
      window_spans.insert(window_spans.end(), {row % 10, is_empty ? 0 : 70 - row % 70});
      spans.insert(spans.end(), {row % 3, is_empty ? 0 : c.most + 1 - row * 37 % c.most});
      for (int k = row % 5; k < c.most; k += 11) indices.row<int32_t>(row)[k] = -1;
    }
  }

  std::vector<Vector> keys(int row, const Tensor& window, const Tensor& others) const {
    std::vector<Vector> found;
    found.reserve(window_spans[2L * row + 1]);
    for (int k = 0; k < window_spans[2L * row + 1]; ++k)
      found.push_back(part_of(window, window_spans[2L * row] + k, 0, window.cols()));
    for (int k = 0; k < std::min<int64_t>(spans[2L * row + 1], indices.cols()); ++k) {
      const int index = indices.row<int32_t>(row)[k];
      if (index >= 0 && spans[2L * row] + index < others.rows())
        found.push_back(part_of(others, spans[2L * row] + index, 0, others.cols()));
    }
    return found;
  }
};

Vector attend(const Vector& q, const std::vector<Vector>& keys, double sink) {
  Vector result(q.size());
  double total = std::exp(sink);
  for (const Vector& key : keys) {
    const double weight = std::exp(dot(q, key) / std::sqrt(q.size()));
    total += weight;
    for (size_t d = 0; d < q.size(); ++d) result[d] += weight * key[d];
  }
  for (double& value : result) value /= total;
  return result;
}

TEST_P(SparseOp, AttentionFollowsItsFormula) {
  const RowFormat real{RowEncoding::bf16, 512, 64};
  const RowFormat packed{RowEncoding::fp8_blocks, 512, 64};
  std::vector<AttentionCase> cases{{{RowEncoding::f32, 40, 6}, DType::f32, 5, 9, 23},
                                   {{RowEncoding::fp8_blocks, 90, 16}, DType::f32, 3, 4, 9},
                                   {real, DType::bf16, 6, 3, 150}};
  // Split rows; ragged heads; more tasks than the card has blocks.
  for (const RowFormat& format : {real, packed}) {
    if (!device().is_gpu() || GetParam().kernels == KernelSet::generic) break;
    cases.insert(cases.end(), {{format, DType::bf16, 128, 1, 1024},
                               {format, DType::bf16, 72, 4, 400},
                               {format, DType::bf16, 1, 450, 200},
                               {format, DType::bf16, 2, 300, 150, 70}});
  }
  for (const AttentionCase& c : cases) {
    const int width = c.format.width;
    const Lists lists(c);
    const RowPages window = random_pages(c.format, 80, 1, 1);
    const RowPages others = random_pages(c.format, c.pages, 64, 2);
    const Tensor q = random_normal({c.rows, int64_t{c.heads} * width}, c.dtype, 3, 0.5F);
    const Tensor sinks = random_normal({c.heads}, DType::f32, 4, 3);
    const Tensor table = rotation(c.rows, c.format.rope_dim);
    const Tensor result = ops::sparse_attention(
        ctx(), {q.to(device()),
                {true, kEps, table},
                {RowList{window, Tensor::from(lists.window_spans).to(device()), {}, 70},
                 RowList{others, Tensor::from(lists.spans).to(device()), lists.indices.to(device()), c.most}},
                sinks.to(device()),
                table});

    const Tensor stored[] = {ops::read_rows(ctx(), window, 0, 80),
                             ops::read_rows(ctx(), others, 0, std::min<int64_t>(others.rows(), 340))};
    std::vector<float> expected;
    for (int row = 0; row < c.rows; ++row) {
      const std::vector<Vector> keys = lists.keys(row, stored[0], stored[1]);
      for (int64_t head = 0; head < c.heads; ++head) {
        const Vector query = turned(normed(part_of(q, row, head * width, width)), c.format.rope_dim, row);
        append(expected, turned(attend(query, keys, sinks.data<float>()[head]), c.format.rope_dim, -row));
      }
    }
    // In bf16 the weights, a split's part and the result are each rounded by 2^-9 / sqrt(3) or so.
    EXPECT_LE(relative_error(result, Tensor::from(expected)), c.dtype == DType::f32 ? 2e-6 : 3.5e-3)
        << cat(c.heads, " heads, ", c.rows, " rows of ", c.format.row_bytes(), " bytes");
  }
}

TEST_P(SparseOp, AttentionSurvivesScoresThatKeepGrowing) {
  constexpr int kKeys = 300;
  constexpr int kRows = 140;
  const RowPages pages = ops::make_row_pages(ctx(), {RowEncoding::bf16, 512, 64}, kKeys);
  Tensor keys = random_normal({kKeys, 512});
  for (int key = 0; key < kKeys; ++key) keys.row<float>(key)[0] = static_cast<float>(key);
  ops::write_rows(ctx(), pages, 0, keys);
  keys = ops::read_rows(ctx(), pages, 0, kKeys);
  Tensor q = random_normal({kRows, 512});
  std::vector<int32_t> indices;
  for (int row = 0; row < kRows; ++row) {
    q.row<float>(row)[0] = static_cast<float>(row % 20 - 4);
    for (const int32_t key : counting(0, kKeys)) indices.push_back(key);
  }
  q = q.to(DType::bf16);
  std::vector<Vector> all(kKeys);
  for (int key = 0; key < kKeys; ++key) all[key] = part_of(keys, key, 0, 512);
  std::vector<float> expected;
  for (int row = 0; row < kRows; ++row) append(expected, attend(part_of(q, row, 0, 512), all, -INFINITY));
  const RowList list{pages, {}, Tensor::from(indices, {kRows, kKeys}).to(device()), kKeys};
  const Tensor no_sink = Tensor::from(std::vector<float>{-INFINITY}).to(device());
  EXPECT_LE(relative_error(ops::sparse_attention(ctx(), {q.to(device()), {}, {list}, no_sink}), Tensor::from(expected)),
            3.5e-3);
}

TEST_P(SparseOp, TurnsHeadsBothWays) {
  const Tensor x = random_normal({5, 3L * 38});
  for (const bool inverse : {false, true}) {
    std::vector<float> expected;
    for (int i = 0; i < 15; ++i)
      append(expected, turned(normed(part_of(x, i / 3, i % 3 * 38L, 38)), 10, inverse ? -i / 3 : i / 3));
    const Tensor result = ops::turn_heads(ctx(), x.to(device()), 38, {true, kEps, rotation(5, 10), inverse});
    EXPECT_LE(relative_error(result, Tensor::from(expected)), 1e-6);
  }
}

struct IndexCase {
  RowFormat format;
  DType dtype;
  int heads;
  int rows;
  int most;
  int chosen;
};

TEST_P(SparseOp, IndexerScoresAndChoosesByItsFormula) {
  std::vector<IndexCase> cases{{{RowEncoding::f32, 20, 6}, DType::f32, 3, 11, 75, 9},
                               // One head leaves half the scores at exactly 0, so ties decide.
                               {{RowEncoding::f32, 4, 2}, DType::f32, 1, 4, 35000, 20000},
                               {{RowEncoding::fp8_whole, 128, 64}, DType::bf16, 7, 5, 100, 16}};
  if (device().is_gpu()) {
    cases.push_back({{RowEncoding::bf16, 128, 64}, DType::bf16, 64, 2, 5003, 1024});
    cases.push_back({{RowEncoding::bf16, 128, 64}, DType::bf16, 2, 300, 2100, 512});
  }
  for (const IndexCase& c : cases) {
    const int width = c.format.width;
    const RowPages pages = random_pages(c.format, c.most + 2, 1, 1);
    const Tensor keys = ops::read_rows(ctx(), pages, 0, pages.rows());
    const Tensor q = random_normal({c.rows, int64_t{c.heads} * width}, c.dtype, 2);
    const Tensor weights = random_normal({c.rows, c.heads}, c.dtype, 3);
    std::vector<int32_t> spans;
    for (int row = 0; row < c.rows; ++row) spans.insert(spans.end(), {row % 3, c.most - c.most * row / c.rows});
    const IndexQuery query{q.to(device()),
                           weights.to(device()),
                           rotation(c.rows, c.format.rope_dim),
                           {pages, Tensor::from(spans).to(device()), {}, c.most}};
    const std::vector<float> scores = ops::index_scores(ctx(), query).floats();

    std::vector<float> expected(scores.size());
    std::vector<int32_t> best;
    for (int64_t row = 0; row < c.rows; ++row) {
      for (int64_t head = 0; head < c.heads; ++head) {
        const Vector own = turned(part_of(q, row, head * width, width), c.format.rope_dim, static_cast<int>(row));
        const double weight = part_of(weights, row, head, 1)[0] / std::sqrt(c.heads * width);
        for (int64_t j = 0; j < spans[2 * row + 1]; ++j) {
          const double product = std::inner_product(own.begin(), own.end(), keys.row<float>(spans[2 * row] + j), 0.0);
          expected[row * c.most + j] += static_cast<float>(weight * std::max(product, 0.0));
        }
      }
      std::vector<int32_t> order = counting(0, spans[2 * row + 1]);
      std::ranges::stable_sort(order, std::greater(), [&](int32_t j) { return scores[row * c.most + j]; });
      order.resize(std::min<size_t>(order.size(), c.chosen));
      std::ranges::sort(order);
      order.resize(c.chosen, -1);
      best.insert(best.end(), order.begin(), order.end());
    }
    // Tensor cores round half of q to bf16 again.
    EXPECT_LE(relative_error(Tensor::from(scores), Tensor::from(expected)), c.dtype == DType::f32 ? 1e-6 : 1.5e-3)
        << c.most;
    EXPECT_TRUE(integers(ops::choose_keys(ctx(), query, c.chosen)) == best) << c.most;
  }
}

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

TEST_P(SparseOp, CacheTakesChunksOfAnyLengthAndThenAllSequencesAtOnce) {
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

TEST_P(SparseOp, GroupedProductGivesEachGroupItsOwnRowsOfTheWeight) {
  constexpr int64_t kGroups = 3;
  const int64_t outputs = device().is_gpu() ? 256 : 32;
  constexpr int64_t kInputs = 1792;
  const QuantMatrix eight_bit = QuantMatrix::eight_bit(
      Format::fp8, random_matrix(Format::mxfp8, kGroups * outputs, kInputs).codes, random_normal({kGroups * outputs}),
      random_normal({kGroups * outputs, kInputs / 128}), 128);
  for (const QuantMatrix& w : {QuantMatrix::dense(random_normal({kGroups * outputs, kInputs}, DType::bf16)), eight_bit,
                               random_matrix(Format::nvfp4, kGroups * outputs, kInputs)}) {
    const Tensor weights = w.dequantize(reference().threads());
    for (const int64_t rows : {1, 11, 67, 130}) {
      const Tensor x = random_normal({rows, kGroups * kInputs}, DType::bf16, 1);
      const Tensor expected = Tensor::empty({rows, w.rows}, DType::f32);
      for (int64_t group = 0; group < kGroups; ++group) {
        const Tensor own = x.slice_cols(group * kInputs, (group + 1) * kInputs).to(DType::f32);
        ops::linear(reference(), ops::prepare(reference(), RowSource::plain(own)),
                    QuantMatrix::dense(weights.slice_rows(group * outputs, (group + 1) * outputs)), {},
                    expected.slice_cols(group * outputs, (group + 1) * outputs));
      }
      // The result is rounded to bf16, and in a large product so is an FP8 weight.
      EXPECT_LE(relative_error(ops::grouped_linear(ctx(), x.to(device()), w.to(device())), expected), 3e-3)
          << cat(name_of(w.format), " ", rows);
    }
  }
}

HB_TEST_ON_EVERY_BACKEND(SparseOp);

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

TEST(SparseAttentionOp, RefusesOperandsThatDoNotFit) {
  Context ctx;
  const RowPages rows = ops::make_row_pages(ctx, {RowEncoding::f32, 8, 2}, 4);
  const Tensor indices = random_indices(6, 4).reshape({2, 3});
  const auto attempt = [&](int64_t cols, const RowList& list) {
    return [=, &ctx] { ops::sparse_attention(ctx, {random_normal({2, cols}), {}, {list}, random_normal({2})}); };
  };
  EXPECT_TRUE(fails_with(attempt(17, {rows, {}, indices, 3}), {"17 columns", "heads of 8"}));
  EXPECT_TRUE(fails_with(attempt(24, {rows, {}, indices, 3}), {"sinks"}));
  EXPECT_TRUE(fails_with(attempt(16, {rows, {}, indices, 4}), {"indices", "[2, 4]"}));
  EXPECT_TRUE(fails_with(attempt(16, {rows, {}, {}, 3}), {"neither spans nor indices"}));
}

}  // namespace
}  // namespace halfbyte::test
