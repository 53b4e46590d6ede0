#include <algorithm>
#include <cmath>

#include "kernels/kv_cache.h"
#include "kernels/reference/block_sparse.h"
#include "kernels/reference/reference.h"
#include "kernels/reference/rows.h"

namespace halfbyte::kernels {
namespace {

using namespace reference;

// softmax(q k^T / sqrt(head_dim)) v for one query. keys and values: [count, head_dim].
// `sink` is one more logit, whose value is zero.
void attend(const std::vector<float>& q, const std::vector<float>& keys, const std::vector<float>& values,
            const Tensor& out, double sink = -INFINITY) {
  const int64_t head_dim = std::ssize(q);
  std::vector<double> scores(keys.size() / head_dim);
  for (size_t j = 0; j < scores.size(); ++j)
    scores[j] = dot(q.data(), &keys[j * head_dim], head_dim) / std::sqrt(head_dim);
  const double largest = std::max(std::ranges::max(scores), sink);
  std::vector<double> sums(head_dim);
  double total = std::exp(sink - largest);
  for (size_t j = 0; j < scores.size(); ++j) {
    const double weight = std::exp(scores[j] - largest);
    total += weight;
    for (int64_t d = 0; d < head_dim; ++d) sums[d] += weight * values[j * head_dim + d];
  }
  std::vector<float> result(head_dim);
  for (int64_t d = 0; d < head_dim; ++d) result[d] = static_cast<float>(sums[d] / total);
  store_row(result, out, 0);
}

Tensor head_of(const Tensor& x, int64_t head, int64_t head_dim) {
  return x.slice_cols(head * head_dim, (head + 1) * head_dim);
}

}  // namespace

void Reference::cached_attention(Context& ctx, const Tensor& q, const TokenPositions& places, const KvCache& cache,
                                 int64_t window, const Tensor& sinks, const Tensor& out) const {
  ctx.note_use("reference.attention");
  const int64_t key_heads = cache.keys.dim(0);
  const int64_t head_dim = cache.keys.dim(2);
  const int64_t heads = q.cols() / head_dim;
  const Shape slots{cache.keys.size() / head_dim, head_dim};
  ctx.threads().run(q.rows() * heads, [&](int64_t task, int /*worker*/) {
    const int64_t row = task / heads;
    const int64_t head = task % heads;
    const int64_t first = head / (heads / key_heads) * cache.keys.dim(1) + first_slot(cache, places, row);
    const int64_t end = places.positions.data<int32_t>()[row] + 1;
    const int64_t begin = window == 0 ? 0 : std::max<int64_t>(0, end - window);
    const auto visible = [&](const Tensor& all) {
      return all.reshape(slots).slice_rows(first + begin, first + end).floats();
    };
    attend(load_row(head_of(q, head, head_dim), row), visible(cache.keys), visible(cache.values),
           head_of(out, head, head_dim).slice_rows(row, row + 1), sinks ? sinks.data<float>()[head] : -INFINITY);
  });
}

void Reference::attention(Context& ctx, const Heads& heads, const AttentionOptions& options, const Tensor& out) const {
  ctx.note_use("reference.attention");
  if (!options.transform.is_identity()) transform_heads(ctx, heads, options.transform);
  for (int64_t head = 0; head < heads.query_heads(); ++head) {
    const int64_t key_head = head / (heads.query_heads() / heads.key_heads());
    const std::vector<float> keys = head_of(heads.k, key_head, heads.head_dim).floats();
    const std::vector<float> values = head_of(heads.v, key_head, heads.head_dim).floats();
    ctx.threads().run(out.rows(), [&](int64_t row, int /*worker*/) {
      attend(load_row(head_of(heads.q, head, heads.head_dim), row), keys, values,
             head_of(out, head, heads.head_dim).slice_rows(row, row + 1));
    });
  }
  if (options.log_sums) log_sum_exp(ctx, heads, options.log_sums);
}

void Reference::block_sparse_attention(Context& ctx, const Heads& heads, const AttentionOptions& options,
                                       const Tensor& out) const {
  if (!options.transform.is_identity()) transform_heads(ctx, heads, options.transform);
  reference::block_sparse_attention(ctx, heads, options.sparsity, options.mode, out);
}

}  // namespace halfbyte::kernels
