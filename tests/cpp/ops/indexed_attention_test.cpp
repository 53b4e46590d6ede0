// Each operation against its formula in float64, written out here.
#include "ops/indexed_attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "ops/attention.h"
#include "ops/linear.h"
#include "ops/prepare.h"
#include "support/indexed_formulas.h"
#include "support/support.h"

namespace halfbyte::test {
namespace {

using namespace formulas;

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
  // Split rows; ragged heads; more tasks than the GPU has blocks.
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
    const Tensor result = ops::indexed_attention(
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
  EXPECT_LE(
      relative_error(ops::indexed_attention(ctx(), {q.to(device()), {}, {list}, no_sink}), Tensor::from(expected)),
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
    EXPECT_TRUE(integers(ops::topk_keys(ctx(), query, c.chosen)) == best) << c.most;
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

TEST(IndexedAttentionOp, RefusesOperandsThatDoNotFit) {
  Context ctx;
  const RowPages rows = ops::make_row_pages(ctx, {RowEncoding::f32, 8, 2}, 4);
  const Tensor indices = random_indices(6, 4).reshape({2, 3});
  const auto attempt = [&](int64_t cols, const RowList& list) {
    return [=, &ctx] { ops::indexed_attention(ctx, {random_normal({2, cols}), {}, {list}, random_normal({2})}); };
  };
  EXPECT_TRUE(fails_with(attempt(17, {rows, {}, indices, 3}), {"17 columns", "heads of 8"}));
  EXPECT_TRUE(fails_with(attempt(24, {rows, {}, indices, 3}), {"sinks"}));
  EXPECT_TRUE(fails_with(attempt(16, {rows, {}, indices, 4}), {"indices", "[2, 4]"}));
  EXPECT_TRUE(fails_with(attempt(16, {rows, {}, {}, 3}), {"neither spans nor indices"}));
}

}  // namespace
}  // namespace halfbyte::test
