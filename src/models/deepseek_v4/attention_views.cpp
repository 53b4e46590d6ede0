#include "models/deepseek_v4/attention_cache.h"

#include <algorithm>
#include <vector>

#include "core/error.h"
#include "ops/indexed_attention.h"

namespace halfbyte::models::deepseek_v4 {
namespace {

std::vector<int32_t> integers(Context& ctx, const Tensor& tensor) {
  const Tensor host = ctx.download(tensor);
  return {host.data<int32_t>(), host.data<int32_t>() + host.size()};
}

/// Returns what the probe gave in place of the stored `rows`, or an absent tensor.
Tensor watch_rows(Context& ctx, const nn::Probe& probe, std::string_view stage, const RowPages& pages,
                  const std::vector<int64_t>& rows) {
  std::vector<Tensor> parts;
  for (size_t begin = 0, end = 0; begin < rows.size(); begin = end) {
    for (++end; end < rows.size() && rows[end] == rows[end - 1] + 1;) ++end;
    parts.push_back(ops::read_rows(ctx, pages, rows[begin], static_cast<int64_t>(end - begin)));
  }
  if (parts.empty()) return {};
  const Tensor shown = ctx.upload(join_rows(parts).to(ctx.dtype()));
  Tensor kept = probe(ctx, stage, shown);
  if (kept.data() == shown.data()) return {};
  require(kept.rows() == shown.rows(), stage, " has ", shown.rows(), " rows, but its replacement has ", kept.rows());
  return kept;
}

void store_rows(Context& ctx, const Tensor& values, const RowPages& pages, const std::vector<int64_t>& rows) {
  for (int64_t i = 0; values && i < values.rows(); ++i)
    ops::write_rows(ctx, pages, rows[i], values.slice_rows(i, i + 1));
}

int64_t most_visible(Context& ctx, const Tensor& spans) {
  return std::ranges::max(integers(ctx, spans.slice_cols(1, 2)));
}

}  // namespace

void watch_window(Context& ctx, const nn::Probe& probe, const CacheUpdate& update, const VisibleRows& visible) {
  if (!probe.wants("kv")) return;
  const std::vector<int32_t> sequences = integers(ctx, update.places.sequences);
  const std::vector<int32_t> positions = integers(ctx, update.places.positions);
  const SlidingWindow& window = update.window;
  const bool is_ring = visible.window.rows.pages.data() == window.ring.pages.data();
  std::vector<int64_t> slots;
  std::vector<int64_t> places;
  for (int64_t i = 0; i < std::ssize(positions); ++i) {
    slots.push_back(sequences[i] * window.length + positions[i] % window.length);
    places.push_back(is_ring ? slots.back() : window.length + i);
  }
  const Tensor replacement = watch_rows(ctx, probe, "kv", visible.window.rows, places);
  store_rows(ctx, replacement, visible.window.rows, places);
  if (!is_ring) store_rows(ctx, replacement, window.ring, slots);
}

void watch_closed_rows(Context& ctx, const nn::Probe& probe, std::string_view stage, const TokenPositions& places,
                       const Compressor& compressor) {
  if (!compressor || !probe.wants(stage)) return;
  const std::vector<int32_t> sequences = integers(ctx, places.sequences);
  const std::vector<int32_t> positions = integers(ctx, places.positions);
  const int64_t per_sequence = compressor.rows.rows() / compressor.open.rows();
  std::vector<int64_t> closed;
  for (size_t i = 0; i < positions.size(); ++i) {
    if ((positions[i] + 1) % compressor.ratio() == 0)
      closed.push_back(sequences[i] * per_sequence + positions[i] / compressor.ratio());
  }
  // A prompt shorter than a block still has this stage, with no rows.
  if (closed.empty()) probe(ctx, stage, Tensor::empty({0, compressor.rows.format.width}, DType::f32));
  store_rows(ctx, watch_rows(ctx, probe, stage, compressor.rows, closed), compressor.rows, closed);
}

void watch_scores(Context& ctx, const nn::Probe& probe, const IndexQuery& query) {
  if (!probe.wants("index_scores")) return;
  probe(ctx, "index_scores", ops::index_scores(ctx, query).slice_cols(0, most_visible(ctx, query.keys.spans)));
}

void watch_mask(Context& ctx, const nn::Probe& probe, const Tensor& choices, const Tensor& spans) {
  if (!probe.wants("index_mask")) return;
  const std::vector<int32_t> chosen = integers(ctx, choices);
  const Tensor mask = Tensor::zeros({choices.rows(), most_visible(ctx, spans)}, DType::f32);
  for (int64_t i = 0; i < std::ssize(chosen); ++i) {
    if (chosen[i] >= 0 && chosen[i] < mask.cols()) mask.row<float>(i / choices.cols())[chosen[i]] = 1;
  }
  probe(ctx, "index_mask", ctx.upload(mask));
}

}  // namespace halfbyte::models::deepseek_v4
