// What the host and device kernels of indexed attention share.
#pragma once

#include "kernels/indexed_attention.h"
#include "kernels/pages_view.h"

namespace halfbyte::kernels {

struct Span {
  int first = 0;
  int count = 0;
};

struct ListView {
  PagesView pages;
  const int32_t* spans = nullptr;
  const int32_t* indices = nullptr;
  int64_t index_stride = 0;
  int most = 0;

  ListView(const RowList& list)
      : pages(list.rows),
        spans(list.spans.data<int32_t>()),
        indices(list.indices.data<int32_t>()),
        index_stride(list.indices.row_stride()),
        most(list.rows ? static_cast<int>(list.most) : 0) {}

  /// As stored; `entries` bounds its count.
  HB_HD Span span(int64_t query) const {
    return spans == nullptr ? Span{0, most} : Span{spans[2 * query], spans[2 * query + 1]};
  }
  HB_HD int entries(Span span) const { return span.count < 0 ? 0 : span.count < most ? span.count : most; }
  HB_HD int index(int64_t query, int entry) const {
    return indices == nullptr ? entry : indices[query * index_stride + entry];
  }
  /// The stored row, or -1 for none.
  HB_HD int row(Span span, int index) const {
    return index >= 0 && span.first >= 0 && index < pages.rows - span.first ? span.first + index : -1;
  }
};

/// A softmax-weighted mean that takes one item at a time, so that chunks of any length give the same bits.
struct Pool {
  float largest = -INFINITY;
  float total = 0;
  float sum = 0;

  HB_HD void add(float value, float gate) {
    const bool leads = gate > largest;
    const float smaller = expf(-fabsf(gate - largest));
    total = leads ? fmaf(total, smaller, 1) : total + smaller;
    sum = leads ? fmaf(sum, smaller, value) : fmaf(value, smaller, sum);
    largest = leads ? gate : largest;
  }
  HB_HD float mean() const { return sum / total; }

  /// `place` is this channel's in a [3, width] array.
  HB_HD static Pool load(const float* place, int64_t width) { return {place[0], place[width], place[2 * width]}; }
  HB_HD void store(float* place, int64_t width) const {
    place[0] = largest;
    place[width] = total;
    place[2 * width] = sum;
  }
};

/// The positions `begin` to `end` of a sequence, as a compressor sees them.
struct CompressedRun {
  int begin;
  int end;
  int ratio;
  int lanes;

  /// The run adds to rows `first_row` to `first_open_row() + lanes`, and closes those before the first open one.
  HB_HD int first_row() const { return begin / ratio; }
  HB_HD int first_open_row() const { return end / ratio; }

  HB_HD int first_token(int row) const { return row + 1 < lanes ? 0 : (row + 1 - lanes) * ratio; }
  HB_HD bool continues(int row) const { return first_token(row) < begin; }
  HB_HD int tokens_begin(int row) const { return continues(row) ? begin : first_token(row); }
  HB_HD int tokens_end(int row) const { return (row + 1) * ratio < end ? (row + 1) * ratio : end; }
  /// Which part of a token's columns goes to `row`.
  HB_HD int lane(int row, int token) const { return token < row * ratio ? 0 : lanes - 1; }
};

/// A value turned with its `partner`, which follows an even one and precedes an odd one.
HB_HD float turn_value(float value, float partner, bool is_odd, float cosine, float sine) {
  return fmaf(value, cosine, is_odd ? partner * sine : -partner * sine);
}

/// Grows with the score, and is defined for NaN too. The two zeros are equal.
HB_HD uint32_t rank_of(float score) {
  const uint32_t bits = score == 0 ? 0 : to_bits(score);
  return bits >> 31 == 0 ? bits | 0x80000000U : ~bits;
}

/// Where `update_cache` puts the normed low-rank rows. It has no rows if they are left for later.
inline PagesView computed_low_rank(const CacheUpdate& update, const VisibleRows& out) {
  if (out.low_rank.kind == update.low_rank.kind) return {};
  const Tensor& x = out.low_rank.x;
  const RowFormat format{x.dtype() == DType::f32 ? RowEncoding::f32 : RowEncoding::bf16, static_cast<int>(x.cols())};
  return RowPages{x.reinterpret(DType::u8, {x.rows(), format.row_bytes()}), format};
}

inline float index_scale(const IndexQuery& query) { return 1 / sqrtf(static_cast<float>(query.q.cols())); }

}  // namespace halfbyte::kernels
