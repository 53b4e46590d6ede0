// The operands of DeepSeek-V4's attention. `ops/indexed_attention.h` has the formulas.
//
// A `rotation` is f32 [rows, pairs, 2] of (cos, sin), and turns the last 2 * pairs values of a head in adjacent pairs.
// `spans` are i32 [rows, 2]: the first stored row that a query may read, and how many it may.
#pragma once

#include <array>

#include "core/context.h"
#include "kernels/operands.h"
#include "kernels/row_pages.h"

namespace halfbyte {

/// The last `length` rows of each sequence.
struct SlidingWindow {
  Tensor x{};       ///< [rows, width], before the norm
  Tensor gain{};    ///< f32 [width]
  RowPages ring{};  ///< `length` rows for each sequence; position p is at p % length
  int64_t length = 0;
};

/// Pools every `ratio` tokens into one row. With two `lanes`, a row also pools the block before its own: the first
/// half of the columns from that block, and the second half from its own.
struct Compressor {
  Tensor values{};  ///< [rows, lanes * width]
  Tensor gates{};   ///< likewise
  Tensor bias{};    ///< f32 [ratio, lanes * width], added to the gates by position in the block
  Tensor gain{};    ///< f32 [width]
  RowPages rows{};  ///< as many for each sequence
  Tensor open{};    ///< f32 [sequences, lanes, 3, width]: a `Pool` for each channel of row j, at j % lanes

  explicit operator bool() const { return static_cast<bool>(values); }
  int64_t ratio() const { return bias.rows(); }
  int64_t lanes() const { return open.dim(1); }
};

/// All that a step adds to one layer's cache.
struct CacheUpdate {
  TokenPositions places;  ///< one run of one sequence, or one row each of different sequences
  Tensor frequencies;     ///< f32 [pairs]
  float eps = 0;
  SlidingWindow window;
  std::array<Compressor, 2> compressors{};  ///< either may be absent; they have one ratio and as many rows
  RowSource
      low_rank{};  ///< the queries' norm, with this `eps`, or absent. Decoding saves a launch by computing it here.
};

/// Stored rows for each query. Entry k < count of query i is row first + indices[i, k], or first + k without indices.
/// Without spans, first is 0 and count is the width of `indices`. A negative index, or a row past the last, is skipped.
struct RowList {
  RowPages rows{};
  Tensor spans{};
  Tensor indices{};  ///< i32 [queries, most], or absent
  int64_t most = 0;  ///< no query reads more entries, whatever its span says
};

/// What the queries of a step may read.
struct VisibleRows {
  Tensor rotation;
  RowList window;  ///< for a run: a copy of the `length` positions before it, and then its own rows
  Tensor compressed_spans;
  RowSource low_rank;  ///< the update's: computed, or as it was given
};

struct IndexQuery {
  Tensor q;        ///< [rows, heads * width], before RoPE
  Tensor weights;  ///< [rows, heads]
  Tensor rotation;
  RowList keys;  ///< without indices
};

/// What happens to each head: an RMS norm without a gain, then RoPE.
struct HeadTurn {
  bool normalizes = false;
  float eps = 0;
  Tensor rotation{};     ///< or absent
  bool inverse = false;  ///< by the negative angle
};

struct IndexedAttention {
  Tensor q;                      ///< [rows, heads * width]
  HeadTurn turn{};               ///< of q, forwards
  std::array<RowList, 2> lists;  ///< the second may be absent; both have one format
  Tensor sinks{};                ///< f32 [heads]
  Tensor out_rotation{};         ///< the result is turned back by it, unless it is absent

  int64_t width() const { return lists[0].rows.format.width; }
  int64_t heads() const { return q.cols() / width(); }
};

}  // namespace halfbyte
