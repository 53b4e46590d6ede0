// Indexed attention and the indexer on the CPU: each gathers one query's rows, and hands them to a dense routine.
#include "kernels/reference/indexed_attention.h"

#include "kernels/cpu/cpu.h"
#include "kernels/reference/rows.h"

namespace halfbyte::kernels::cpu {
namespace {

using reference::gather_keys;
using reference::load_row;
using reference::turn_row;

Tensor matrix_of(std::vector<float>& values, int64_t cols) {
  return Tensor::wrap(values.data(), {std::ssize(values) / cols, cols}, DType::f32, Device::cpu(), nullptr);
}

}  // namespace

void Cpu::score_keys(Context& ctx, const IndexQuery& query, int64_t too_few, const Tensor& scores) const {
  const ListView list(query.keys);
  const int64_t width = list.pages.width;
  std::vector<float> keys;
  for (int64_t row = 0; row < query.q.rows(); ++row) {
    if (list.entries(list.span(row)) <= too_few) continue;
    std::vector<float> q = load_row(query.q, row);
    turn_row(q, width, {.rotation = query.rotation}, row);
    keys.clear();
    gather_keys(list, row, keys);
    const Tensor heads = matrix_of(q, width);
    const QuantMatrix matrix = QuantMatrix::dense(matrix_of(keys, width));
    const Tensor products = ctx.empty({heads.rows(), matrix.rows}, DType::f32);
    linear(ctx, {{Recipe::wide, DType::f32, heads.rows(), width, heads}, matrix, {}, products});

    const std::vector<float> weights = load_row(query.weights, row);
    auto* sums = scores.row<float>(row);
    std::fill_n(sums, matrix.rows, 0.0F);
    for (int64_t head = 0; head < heads.rows(); ++head) {
      const float weight = weights[head] * index_scale(query);
      const float* dots = products.row<float>(head);
      for (int64_t j = 0; j < matrix.rows; ++j) sums[j] += weight * std::max(dots[j], 0.0F);
    }
  }
}

void Cpu::indexed_attention(Context& ctx, const IndexedAttention& attention, const Tensor& out) const {
  HB_NOTE_CPU_KERNEL(ctx, "sparse_attention");
  const Routines& simd = routines(ctx);
  const int64_t width = attention.width();
  // All heads read the same rows, so they are parted only when threads would otherwise idle.
  const int64_t parts = std::clamp<int64_t>(ctx.threads().size() / out.rows(), 1, attention.heads());
  const Scratch scratch(ctx, attention_scratch_floats(ceil_div(attention.heads(), parts), width));
  std::vector<std::vector<float>> gathered(ctx.threads().size());
  ctx.threads().run(out.rows() * parts, [&](int64_t task, int worker) {
    const int64_t row = task / parts;
    const Range heads = part_of(attention.heads(), parts, task % parts);
    const auto own = [&](const Tensor& all) { return all.slice_cols(heads.begin * width, heads.end * width); };
    std::vector<float>& keys = gathered[worker];
    keys.clear();
    for (const RowList& list : attention.lists) gather_keys(list, row, keys);
    std::vector<float> values = load_row(own(attention.q), row);
    turn_row(values, width, attention.turn, row);

    AttentionArgs args{};
    args.q = args.out = rows_of(matrix_of(values, std::ssize(values)));
    args.rows = 1;
    args.heads = heads.size();
    args.head_dim = width;
    args.keys = args.values = rows_of(matrix_of(keys, width));
    args.key_count = std::ssize(keys) / width;
    args.sinks = attention.sinks.data<float>() + heads.begin;
    simd.attend(args, scratch.of(worker));
    turn_row(values, width, {.rotation = attention.out_rotation, .inverse = true}, row);
    reference::store_row(values, own(out), row);
  });
}

}  // namespace halfbyte::kernels::cpu
