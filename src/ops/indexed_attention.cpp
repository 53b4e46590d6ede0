#include "ops/indexed_attention.h"

#include <algorithm>

#include "core/error.h"
#include "kernels/backend.h"
#include "kernels/pages_view.h"
#include "ops/checks.h"
#include "ops/linear.h"
#include "ops/prepare.h"

namespace halfbyte::ops {
namespace {

constexpr int64_t kScoreScratchBytes = int64_t{256} << 20;

void check_pages(const Checks& check, std::string_view name, const RowPages& rows) {
  const RowFormat& format = rows.format;
  check.matrix(name, rows.pages, DType::u8, Checks::kAny, rows.page_rows * format.row_bytes());
  require(format.width > 0 && format.rope_dim >= 0 && format.rope_dim <= format.width && format.rope_dim % 2 == 0, name,
          ": rows of ", format.width, " values cannot turn their last ", format.rope_dim, " in pairs");
  require(format.encoding != RowEncoding::fp8_blocks || format.width % 2 == 0, name,
          ": FP8 rows need an even width, not ", format.width);
  const int64_t element = format.encoding == RowEncoding::f32 || format.encoding == RowEncoding::fp8_whole ? 4 : 2;
  require((reinterpret_cast<uintptr_t>(rows.pages.data()) | rows.pages.row_stride()) % element == 0, name,
          ": pages must start on multiples of ", element, " bytes");
  require(rows.rows() <= INT32_MAX, name, " has ", rows.rows(), " rows, more than an i32 can index");
}

void check_list(const Checks& check, std::string_view name, const RowList& list, int64_t queries) {
  check_pages(check, name, list.rows);
  require(list.spans || list.indices, name, " has neither spans nor indices");
  if (list.spans) check.vector("spans", list.spans, DType::i32, 2 * queries);
  if (list.indices) check.matrix("indices", list.indices, DType::i32, queries, list.most);
}

void check_heads(const Checks& check, const Tensor& x, int64_t width) {
  check.activations("the heads", x);
  require(width > 0 && x.cols() % width == 0, x.cols(), " columns are no whole number of heads of ", width);
}

void check_rotation(const Checks& check, const Tensor& rotation, int64_t rows, int64_t width) {
  if (!rotation) return;
  check.vector("rotation", rotation, DType::f32, rows * rotation.cols());
  require(rotation.cols() <= width && rotation.cols() % 2 == 0, "a rotation of ", rotation.cols(),
          " values does not fit heads of ", width);
}

void check_compressor(const Checks& check, const Compressor& compressor, const CacheUpdate& update) {
  const Tensor& x = update.window.x;
  const int64_t width = compressor.rows.format.width;
  check_pages(check, "the compressed rows", compressor.rows);
  HB_ASSERT(compressor.open.rank() == 4 && compressor.lanes() <= 2 && compressor.ratio() > 0);
  HB_ASSERT(compressor.rows.format.rope_dim == 2 * update.frequencies.size());
  HB_ASSERT(compressor.ratio() == update.compressors[0].ratio());
  HB_ASSERT(compressor.rows.rows() == update.compressors[0].rows.rows());
  const int64_t cols = compressor.lanes() * width;
  check.matrix("values", compressor.values, x.dtype(), x.rows(), cols);
  check.matrix("gates", compressor.gates, x.dtype(), x.rows(), cols);
  check.vector("bias", compressor.bias, DType::f32, compressor.ratio() * cols);
  check.vector("gain", compressor.gain, DType::f32, width);
  check.vector("open", compressor.open, DType::f32, update.window.ring.rows() / update.window.length * 3 * cols);
}

void check_index_query(Context& ctx, const IndexQuery& query) {
  const Checks check(ctx, "the indexer");
  const int64_t width = query.keys.rows.format.width;
  check_heads(check, query.q, width);
  check_list(check, "keys", query.keys, query.q.rows());
  HB_ASSERT(!query.keys.indices && query.keys.most > 0);
  check.matrix("weights", query.weights, query.q.dtype(), query.q.rows(), query.q.cols() / width);
  check.on_device("rotation", query.rotation);
  check_rotation(check, query.rotation, query.q.rows(), width);
}

Tensor padded_scores(Context& ctx, int64_t rows, int64_t keys) {
  return ctx.empty({rows, round_up(keys, 16)}, DType::f32);
}

/// The pages that hold some rows, and their copy on the host.
struct HostPages {
  Tensor original;
  RowPages copy;
  int first;

  HostPages(Context& ctx, const RowPages& pages, int64_t first_row, int64_t count)
      : original(pages.pages.slice_rows(first_row / pages.page_rows, ceil_div(first_row + count, pages.page_rows))),
        copy{ctx.download(original), pages.format, pages.page_rows},
        first(static_cast<int>(first_row % pages.page_rows)) {}
};

}  // namespace

RowPages make_row_pages(Context& ctx, const RowFormat& format, int64_t rows) {
  RowPages made{Tensor::empty({rows, format.row_bytes()}, DType::u8, ctx.device()), format};
  ctx.fill_zero(made.pages);
  return made;
}

Tensor read_rows(Context& ctx, const RowPages& pages, int64_t first, int64_t count) {
  const HostPages host(ctx, pages, first, count);
  const kernels::PagesView view(host.copy);
  Tensor values = Tensor::empty({count, view.width}, DType::f32);
  for (int row = 0; row < count; ++row) {
    for (int col = 0; col < view.width; ++col) values.row<float>(row)[col] = view.load(host.first + row, col);
  }
  return values;
}

void write_rows(Context& ctx, const RowPages& pages, int64_t first, const Tensor& values) {
  require(values.cols() == pages.format.width, "rows of ", values.cols(), " values cannot be stored as rows of ",
          pages.format.width);
  const HostPages host(ctx, pages, first, values.rows());
  const kernels::PagesView view(host.copy);
  const Tensor floats = (values.device().is_gpu() ? ctx.download(values) : values).to(DType::f32);
  for (int row = 0; row < floats.rows(); ++row) {
    for (int col = 0; col < view.width; ++col) view.store(host.first + row, col, floats.row<float>(row));
  }
  ctx.copy(host.copy.pages, host.original);
  ctx.synchronize();
}

VisibleRows update_cache(Context& ctx, const CacheUpdate& update) {
  const Checks check(ctx, "update_cache");
  const SlidingWindow& window = update.window;
  const RowFormat& format = window.ring.format;
  const int64_t rows = window.x.rows();
  check.activations("x", window.x);
  check_pages(check, "the window", window.ring);
  check.matrix("x", window.x, window.x.dtype(), rows, format.width);
  check.vector("gain", window.gain, DType::f32, format.width);
  check.vector("frequencies", update.frequencies, DType::f32, format.rope_dim / 2);
  check.vector("sequences", update.places.sequences, DType::i32, rows);
  check.vector("positions", update.places.positions, DType::i32, rows);
  HB_ASSERT(rows > 0 && window.length > 0 && window.ring.rows() % window.length == 0);
  for (const Compressor& compressor : update.compressors) {
    if (compressor) check_compressor(check, compressor, update);
  }

  VisibleRows visible{ctx.empty({rows, format.rope_dim / 2, 2}, DType::f32),
                      {window.ring, ctx.empty({rows, 2}, DType::i32), {}, window.length},
                      update.compressors[0] ? ctx.empty({rows, 2}, DType::i32) : Tensor(),
                      update.low_rank};
  // On the CPU, where a token has the same bits in any step, the ring is read as a run is: from the oldest row on.
  if (update.places.has_single_rows() && !ctx.device().is_gpu())
    visible.window.indices = ctx.empty({rows, window.length}, DType::i32);
  // In the ring, a run's later rows would overwrite what its first queries need.
  if (!update.places.has_single_rows()) {
    visible.window.rows = {ctx.empty({window.length + rows, format.row_bytes()}, DType::u8), format};
  } else if (const RowSource& source = update.low_rank; source.x) {
    HB_ASSERT(source.kind == RowSource::Kind::norm && source.eps == update.eps && !source.modulation.scale);
    check.matrix("the low-rank rows", source.x, window.x.dtype(), rows, source.x.cols());
    check.vector("their gain", source.gain, DType::f32, source.x.cols());
    visible.low_rank = RowSource::plain(ctx.empty(source.x.shape(), source.x.dtype()));
  }
  kernels::backend(ctx).update_cache(ctx, update, visible);
  return visible;
}

Tensor turn_heads(Context& ctx, const Tensor& x, int64_t width, const HeadTurn& turn) {
  const Checks check(ctx, "turn_heads");
  check_heads(check, x, width);
  check_rotation(check, turn.rotation, x.rows(), width);
  Tensor out = ctx.empty(x.shape(), x.dtype());
  if (x.rows() > 0) kernels::backend(ctx).turn_heads(ctx, x, width, turn, out);
  return out;
}

Tensor index_scores(Context& ctx, const IndexQuery& query) {
  check_index_query(ctx, query);
  const Tensor padded = padded_scores(ctx, query.q.rows(), query.keys.most);
  ctx.fill_zero(padded);
  Tensor scores = padded.slice_cols(0, query.keys.most);
  if (query.q.rows() > 0) kernels::backend(ctx).score_keys(ctx, query, 0, scores);
  return scores;
}

Tensor topk_keys(Context& ctx, const IndexQuery& query, int64_t count) {
  check_index_query(ctx, query);
  HB_ASSERT(count > 0);
  const int64_t rows = query.q.rows();
  const int64_t most = query.keys.most;
  Tensor choices = ctx.empty({rows, count}, DType::i32);
  const int64_t rows_at_once = std::max<int64_t>(1, kScoreScratchBytes / (4 * most));
  for (int64_t begin = 0; begin < rows; begin += rows_at_once) {
    const int64_t end = std::min(rows, begin + rows_at_once);
    const auto part = [&](const Tensor& tensor) { return tensor.slice_rows(begin, end); };
    const RowList keys{query.keys.rows, part(query.keys.spans), {}, most};
    const Tensor scores = padded_scores(ctx, end - begin, most).slice_cols(0, most);
    if (most > count)
      kernels::backend(ctx).score_keys(ctx, {part(query.q), part(query.weights), part(query.rotation), keys}, count,
                                       scores);
    kernels::backend(ctx).topk_keys(ctx, scores, keys.spans, part(choices));
  }
  return choices;
}

Tensor indexed_attention(Context& ctx, const IndexedAttention& attention) {
  const Checks check(ctx, "sparse_attention");
  const auto& [first, second] = attention.lists;
  const int64_t rows = attention.q.rows();
  check_list(check, "the first list", first, rows);
  if (second.rows) {
    check_list(check, "the second list", second, rows);
    require(first.rows.format == second.rows.format, "sparse_attention: the two lists have rows of different formats");
  }
  check_heads(check, attention.q, attention.width());
  check.vector("sinks", attention.sinks, DType::f32, attention.heads());
  check_rotation(check, attention.turn.rotation, rows, attention.width());
  check_rotation(check, attention.out_rotation, rows, attention.width());
  HB_ASSERT(!attention.turn.inverse);
  Tensor out = ctx.empty(attention.q.shape(), attention.q.dtype());
  if (rows > 0) kernels::backend(ctx).indexed_attention(ctx, attention, out);
  return out;
}

Tensor grouped_linear(Context& ctx, const Tensor& x, const QuantMatrix& w) {
  const Checks check(ctx, "grouped_linear");
  check.activations("x", x);
  check.on_device("the weight", w.codes);
  const int64_t groups = x.cols() / w.cols;
  require(x.cols() % w.cols == 0 && w.rows % groups == 0, "grouped_linear: x's ", x.cols(),
          " columns do not part into groups for the weight [", w.rows, ", ", w.cols, "]");
  HB_ASSERT(w.rotation_group == 0);
  Tensor out = ctx.empty({x.rows(), w.rows}, x.dtype());
  if (x.rows() == 0 || kernels::backend(ctx).try_grouped_linear(ctx, x, w, out)) return out;
  const int64_t outputs = w.rows / groups;
  for (int64_t group = 0; group < groups; ++group) {
    const int64_t first = group * outputs;
    linear(ctx, prepare(ctx, RowSource::plain(x.slice_cols(group * w.cols, (group + 1) * w.cols))),
           w.slice_rows(first, first + outputs), {}, out.slice_cols(first, first + outputs));
  }
  return out;
}

}  // namespace halfbyte::ops
