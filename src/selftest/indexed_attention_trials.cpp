#include "kernels/backend.h"
#include "ops/indexed_attention.h"
#include "selftest/trial.h"

namespace halfbyte::selftest {
namespace {

constexpr int kWidth = 512;
constexpr int kIndexWidth = 128;
constexpr int kRopeDim = 64;
constexpr float kEps = 1e-6F;

/// `most` keys for each of `rows` queries.
struct Size {
  int64_t rows, heads, most;
};

RowFormat plain_format(const Side& side, int width) {
  return {side.ctx.dtype() == DType::f32 ? RowEncoding::f32 : RowEncoding::bf16, width, kRopeDim};
}

RowPages random_rows(const Side& side, const RowFormat& format, int64_t rows, uint64_t seed) {
  RowPages pages = ops::make_row_pages(side.ctx, format, rows);
  ops::write_rows(side.ctx, pages, 0, random_normal({rows, format.width}, DType::f32, seed));
  return pages;
}

Tensor rotation(const Side& side, int64_t rows) {
  return random_transform(rows, kRopeDim, kRopeDim / 2, false, side.ctx.device()).rotation;
}

/// `count` entries for each query, from row 0, 1 or 2.
Tensor spans(const Side& side, int64_t rows, int64_t count) {
  std::vector<int32_t> values;
  for (int32_t row = 0; row < rows; ++row) values.insert(values.end(), {row % 3, static_cast<int32_t>(count)});
  return side.put(Tensor::from(values));
}

Step attend(const Side& side, const Size& size, bool is_fp8) {
  const RowFormat format = is_fp8 ? RowFormat{RowEncoding::fp8_blocks, kWidth, kRopeDim} : plain_format(side, kWidth);
  const Tensor indices = side.put(random_indices(size.rows * size.most, 320).reshape({size.rows, size.most}));
  const Tensor turns = rotation(side, size.rows);
  // A single query's keys are split among blocks, which rounds once more; the bound has no room for a turned q too.
  const IndexedAttention attention{
      side.activations({size.rows, size.heads * kWidth}, 3, 0.5F),
      size.rows > 1 ? HeadTurn{true, kEps, turns} : HeadTurn{},
      {RowList{random_rows(side, format, 80, 1), spans(side, size.rows, 70), {}, 70},
       RowList{random_rows(side, format, 330, 2), spans(side, size.rows, size.most), indices, size.most}},
      side.floats({size.heads}, 4, 3),
      turns};
  return [=](Context& ctx) { return Results{ops::indexed_attention(ctx, attention)}; };
}

IndexQuery index_query(const Side& side, const Size& size) {
  return {side.activations({size.rows, size.heads * kIndexWidth}, 2),
          side.activations({size.rows, size.heads}, 3, 0.3F),
          rotation(side, size.rows),
          {random_rows(side, plain_format(side, kIndexWidth), size.most + 2, 1),
           spans(side, size.rows, size.most),
           {},
           size.most}};
}

/// The choice is held against the reference's choice among this side's own scores, since near ties may fall either way.
void add_indexer(Plan& plan, const Size& size) {
  const int64_t count = size.most / 4;
  plan.add(against_unrounded(
      cat("index scores, ", size.rows, " rows"), plan.bound(1e-6, 1.5e-3), [=](const Side& side) -> Step {
        return [query = index_query(side, size)](Context& ctx) { return Results{ops::index_scores(ctx, query)}; };
      }));
  plan.add({cat("choose keys, ", size.rows, " rows"), 0,
            [=](const Side& side) -> Step {
              return [=, query = index_query(side, size)](Context& ctx) {
                return Results{ops::topk_keys(ctx, query, count)};
              };
            },
            [=](const Side& side) {
              const IndexQuery query = index_query(side, size);
              const Tensor scores = side.ctx.download(ops::index_scores(side.ctx, query));
              const Tensor choices = Tensor::empty({size.rows, count}, DType::i32);
              kernels::backend(side.reference)
                  .topk_keys(side.reference, scores, side.ctx.download(query.keys.spans), choices);
              return Results{choices};
            }});
}

/// A prompt, and then the token that completes a compressed row.
Step update_cache(const Side& side) {
  constexpr int64_t kTokens = 32;
  constexpr int64_t kRatio = 4;
  constexpr int64_t kWindow = 6;
  constexpr int64_t kCols = 2 * kWidth;
  const RowPages ring = ops::make_row_pages(side.ctx, plain_format(side, kWidth), kWindow);
  const RowPages rows = ops::make_row_pages(side.ctx, plain_format(side, kWidth), kTokens / kRatio);
  const Tensor gain = side.floats({kWidth}, 2);
  const Tensor open = side.floats({1, 2, 3, kWidth});
  const auto update = [&](const TokenPositions& places) -> CacheUpdate {
    const Tensor x = side.floats({places.positions.size(), 2 * kCols + kWidth});
    return {places,
            side.floats({kRopeDim / 2}),
            kEps,
            {x.slice_cols(2 * kCols, x.cols()), gain, ring, kWindow},
            {Compressor{x.slice_cols(0, kCols), x.slice_cols(kCols, 2 * kCols), side.floats({kRatio, kCols}, 1), gain,
                        rows, open}}};
  };
  return [=, prompt = update(side.run_of(0, kTokens - 1)),
          token = update({side.counting(0, 1), side.counting(kTokens - 1, 1)})](Context& ctx) {
    ops::update_cache(ctx, prompt);
    ops::update_cache(ctx, token);
    return Results{ops::read_rows(ctx, ring, 0, ring.rows()), ops::read_rows(ctx, rows, 0, rows.rows())};
  };
}

Step turn_heads(const Side& side) {
  return [x = side.floats({5, 3 * kWidth}), turn = HeadTurn{true, kEps, rotation(side, 5)}](Context& ctx) {
    return Results{ops::turn_heads(ctx, x, kWidth, turn)};
  };
}

void add_grouped_linear(Plan& plan, Format format, int64_t rows) {
  const int64_t outputs = plan.is_large ? 256 : 32;
  const int64_t inputs = plan.is_large ? 1792 : 512;
  plan.add(against_unrounded(cat("grouped linear ", name_of(format), ", ", rows, " rows"), plan.bound(1e-5, 3e-3),
                             [=](const Side& side) -> Step {
                               const Tensor x = side.activations({rows, 3 * inputs}, 1);
                               const QuantMatrix w = side.put(random_matrix(format, 3 * outputs, inputs));
                               return [=](Context& ctx) { return Results{ops::grouped_linear(ctx, x, w)}; };
                             }));
}

}  // namespace

void add_indexed_attention_trials(Plan& plan) {
  const bool is_large = plan.is_large;
  for (const bool is_fp8 : {false, true}) {
    for (const Size size :
         {is_large ? Size{1, 128, 1024} : Size{1, 4, 40}, is_large ? Size{300, 2, 150} : Size{5, 2, 40}}) {
      plan.add(against_unrounded(cat("sparse attention, ", is_fp8 ? "FP8 cache, " : "", size.rows, " rows"),
                                 plan.bound(2e-6, 3.5e-3),
                                 [=](const Side& side) { return attend(side, size, is_fp8); }));
    }
  }
  add_indexer(plan, {2, 64, is_large ? 5008 : 112});
  if (is_large) add_indexer(plan, {300, 2, 2112});
  plan.add({"sparse cache update", plan.bound(1e-6, 2e-3), update_cache});
  plan.add({"turn heads", 1e-6, turn_heads});
  for (const Format format : {Format::nvfp4, Format::fp8, Format::dense}) {
    for (const int64_t rows : {1, 11, 130}) add_grouped_linear(plan, format, rows);
  }
}

}  // namespace halfbyte::selftest
