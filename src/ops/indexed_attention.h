#pragma once

#include "core/context.h"
#include "kernels/indexed_attention.h"

namespace halfbyte::ops {

/// Zeroed rows that outlive a step, one to a page.
RowPages make_row_pages(Context& ctx, const RowFormat& format, int64_t rows);
/// Rows `first` onwards as a host f32 matrix, and the reverse. Both wait for the device.
Tensor read_rows(Context& ctx, const RowPages& pages, int64_t first, int64_t count);
void write_rows(Context& ctx, const RowPages& pages, int64_t first, const Tensor& values);

/// Stores rope(norm(x), position) in the window, and adds each row to the compressors. Once its last token is in, row
/// j of a compressor is stored as rope(norm(sum of softmax(gates + bias) * values), j * ratio), with a softmax over
/// the tokens for each channel. All of it is f32 until the one rounding to the cache's format.
/// The caller keeps the places inside the cache.
VisibleRows update_cache(Context& ctx, const CacheUpdate& update);

/// `turn` applied to each head of x [rows, heads * width], in f32 with one rounding.
Tensor turn_heads(Context& ctx, const Tensor& x, int64_t width, const HeadTurn& turn);

/// f32 [rows, keys.most]: the sum over heads of weights[h] * relu(rope(q[h]) . key) / sqrt(heads * width), and 0 past
/// a query's span. Tensor cores round the turned q to bf16.
Tensor index_scores(Context& ctx, const IndexQuery& query);

/// i32 [rows, count]: each query's entries of highest `index_scores` in rising order, then -1. A tie goes to the
/// earlier entry. Scratch memory is bounded, and a query with no more than `count` keys is not scored.
Tensor topk_keys(Context& ctx, const IndexQuery& query, int64_t count);

/// For each head, with p[s] = exp(turn(q) . s / sqrt(width)) over the rows s of both lists, the sum of p[s] s over
/// (the sum of p[s] + exp(sink)), turned back by `out_rotation`. The result has q's shape; it is 0 without any row.
/// Tensor cores round the turned q and p to bf16.
Tensor indexed_attention(Context& ctx, const IndexedAttention& attention);

/// Group g of x's columns times group g of w's rows, side by side, with x left as it is whatever the precision.
/// x: [rows, groups * in]  w: [groups * out, in]. For FP4, `out` is a multiple of `kTileRows`.
Tensor grouped_linear(Context& ctx, const Tensor& x, const QuantMatrix& w);

}  // namespace halfbyte::ops
