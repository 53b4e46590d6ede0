#include "kernels/reference/indexed_attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/reference/rows.h"

namespace halfbyte::kernels {
namespace reference {
namespace {

// Replaces the query by its result. keys: [count, width].
void attend_head(float* head, int64_t width, const std::vector<float>& keys, double sink) {
  std::vector<double> scores(keys.size() / width);
  double largest = sink;
  for (size_t j = 0; j < scores.size(); ++j) {
    scores[j] = dot(head, &keys[j * width], width) / std::sqrt(width);
    largest = std::max(largest, scores[j]);
  }
  std::vector<double> sums(width);
  double total = scores.empty() ? 1 : std::exp(sink - largest);
  for (size_t j = 0; j < scores.size(); ++j) {
    const double weight = std::exp(scores[j] - largest);
    total += weight;
    for (int64_t d = 0; d < width; ++d) sums[d] += weight * keys[j * width + d];
  }
  for (int64_t d = 0; d < width; ++d) head[d] = static_cast<float>(sums[d] / total);
}

}  // namespace

void apply_givens(float* head, int64_t width, const float* rotation, int64_t pairs, bool inverse) {
  for (int64_t i = 0; i < pairs; ++i) {
    float* pair = head + width - 2 * (pairs - i);
    const float even = pair[0];
    const float sine = inverse ? -rotation[2 * i + 1] : rotation[2 * i + 1];
    pair[0] = turn_value(even, pair[1], false, rotation[2 * i], sine);
    pair[1] = turn_value(pair[1], even, true, rotation[2 * i], sine);
  }
}

void turn_row(std::vector<float>& values, int64_t width, const HeadTurn& turn, int64_t row) {
  for (float* head = values.data(); head != values.data() + values.size(); head += width) {
    const float scale = turn.normalizes ? inverse_rms(head, width, turn.eps) : 1;
    for (int64_t d = 0; d < width; ++d) head[d] *= scale;
    if (turn.rotation) apply_givens(head, width, turn.rotation.row<float>(row), turn.rotation.cols() / 2, turn.inverse);
  }
}

void gather_keys(const ListView& list, int64_t query, std::vector<float>& values) {
  const Span span = list.span(query);
  const PagesView& pages = list.pages;
  for (int entry = 0; entry < list.entries(span); ++entry) {
    const int row = list.row(span, list.index(query, entry));
    if (row < 0) continue;
    values.resize(values.size() + pages.width);
    float* target = &values[values.size() - pages.width];
    if (pages.fp8_width > 0) {
      for (int col = 0; col < pages.width; ++col) target[col] = pages.load(row, col);
    } else {
      load_floats(pages.values(row), pages.encoding == RowEncoding::f32 ? DType::f32 : DType::bf16, pages.width,
                  target);
    }
  }
}

}  // namespace reference

using namespace reference;

void Reference::turn_heads(Context& ctx, const Tensor& x, int64_t width, const HeadTurn& turn,
                           const Tensor& out) const {
  ctx.threads().run(x.rows(), [&](int64_t row, int /*worker*/) {
    std::vector<float> values = load_row(x, row);
    turn_row(values, width, turn, row);
    store_row(values, out, row);
  });
}

void Reference::score_keys(Context& ctx, const IndexQuery& query, int64_t too_few, const Tensor& scores) const {
  const ListView list(query.keys);
  const int64_t width = list.pages.width;
  ctx.threads().run(query.q.rows(), [&](int64_t row, int /*worker*/) {
    if (list.entries(list.span(row)) <= too_few) return;
    std::vector<float> q = load_row(query.q, row);
    turn_row(q, width, {.rotation = query.rotation}, row);
    const std::vector<float> weights = load_row(query.weights, row);
    std::vector<float> keys;
    gather_keys(list, row, keys);
    for (size_t j = 0; j < keys.size() / width; ++j) {
      double score = 0;
      for (size_t head = 0; head < weights.size(); ++head)
        score += weights[head] * std::max(dot(&q[head * width], &keys[j * width], width), 0.0);
      scores.row<float>(row)[j] = static_cast<float>(score * index_scale(query));
    }
  });
}

void Reference::topk_keys(Context& ctx, const Tensor& scores, const Tensor& spans, const Tensor& choices) const {
  const int64_t room = choices.cols();
  ctx.threads().run(choices.rows(), [&](int64_t row, int /*worker*/) {
    std::vector<int32_t> entries(std::clamp<int64_t>(spans.data<int32_t>()[2 * row + 1], 0, scores.cols()));
    std::iota(entries.begin(), entries.end(), 0);
    if (std::ssize(entries) > room) {
      const auto key = [values = scores.row<float>(row)](int32_t entry) {
        return std::pair(~rank_of(values[entry]), entry);
      };
      std::ranges::nth_element(entries, entries.begin() + room, {}, key);
      std::sort(entries.begin(), entries.begin() + room);
    }
    entries.resize(room, -1);
    std::ranges::copy(entries, choices.row<int32_t>(row));
  });
}

void Reference::indexed_attention(Context& ctx, const IndexedAttention& attention, const Tensor& out) const {
  ctx.note_use("reference.sparse_attention");
  const int64_t width = attention.width();
  ctx.threads().run(out.rows(), [&](int64_t row, int /*worker*/) {
    std::vector<float> keys;
    for (const RowList& list : attention.lists) gather_keys(list, row, keys);
    std::vector<float> heads = load_row(attention.q, row);
    turn_row(heads, width, attention.turn, row);
    for (int64_t head = 0; head < attention.heads(); ++head)
      attend_head(&heads[head * width], width, keys, attention.sinks.data<float>()[head]);
    turn_row(heads, width, {.rotation = attention.out_rotation, .inverse = true}, row);
    store_row(heads, out, row);
  });
}

}  // namespace halfbyte::kernels
