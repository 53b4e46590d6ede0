// Block-sparse attention on the dense routine, which takes a query block's listed blocks as runs of keys.
#include <cmath>
#include <numeric>

#include "kernels/cpu/cpu.h"
#include "kernels/reference/block_sparse.h"
#include "kernels/reference/rows.h"

namespace halfbyte::kernels::cpu {
namespace {

/// One head of q, k or v in f32. `slots` has 64 rows for each block, and then `means`.
struct Blocks {
  Blocks(Context& ctx, const Tensor& head, const BlockSparsity& sparsity)
      : lengths(sparsity.blocks(head.rows())),
        slots(ctx.empty({count() * (kSparseBlock + 1), head.cols()}, DType::f32)),
        means(slots.slice_rows(count() * kSparseBlock, slots.rows())) {
    const Routines& simd = routines(ctx);
    ctx.threads().run(count(), [&](int64_t j, int /*worker*/) {
      std::vector<double> sums(head.cols());
      for (const int64_t row : reference::block_rows(sparsity, j, head.rows())) {
        const Rows slot = rows_of(slots, j * kSparseBlock + lengths[j]++);
        simd.convert(rows_of(head, row), slot, head.cols(), /*silu=*/false, {0, 1});
        std::transform(sums.begin(), sums.end(), slot.row<float>(0), sums.begin(), std::plus());
      }
      for (int64_t d = 0; d < head.cols(); ++d)
        means.row<float>(j)[d] = static_cast<float>(sums[d] / static_cast<double>(lengths[j]));
    });
  }

  int64_t count() const { return std::ssize(lengths); }
  Range mean_slots() const { return {count() * kSparseBlock, slots.rows()}; }

  std::vector<int64_t> lengths;
  Tensor slots, means;
};

/// The listed blocks, with neighbours joined.
std::vector<KeyRun> runs_of(const Blocks& keys, const std::vector<uint8_t>& listed) {
  std::vector<KeyRun> runs;
  for (int64_t j = 0, first = 0; j < keys.count(); ++j, first += kSparseBlock) {
    if (listed[j] == 0) continue;
    if (runs.empty() || runs.back().keys.end != first) runs.push_back({{first, first}, nullptr});
    runs.back().keys.end += keys.lengths[j];
  }
  return runs;
}

}  // namespace

void Cpu::block_sparse_attention(Context& ctx, const Heads& heads, const AttentionOptions& options,
                                 const Tensor& out) const {
  HB_NOTE_CPU_KERNEL(ctx, "block_sparse_attention");
  if (!options.transform.is_identity()) transform_heads(ctx, heads, options.transform);
  const Routines& simd = routines(ctx);
  const BlockSparsity& sparsity = options.sparsity;
  const int64_t head_dim = heads.head_dim, group = heads.query_heads() / heads.key_heads();
  const auto head_of = [&](const Tensor& x, int64_t head) {
    return x.slice_cols(head * head_dim, (head + 1) * head_dim);
  };
  const Scratch scratch(ctx, attention_scratch_floats(kSparseBlock, head_dim));
  std::vector<int64_t> pairs(sparsity.blocks(out.rows()));
  for (int64_t head = 0; head < heads.query_heads(); ++head) {
    const Blocks q(ctx, head_of(heads.q, head), sparsity), k(ctx, head_of(heads.k, head / group), sparsity),
        v(ctx, head_of(heads.v, head / group), sparsity);
    ctx.threads().run(q.count(), [&](int64_t i, int worker) {
      const auto attend_in_place = [&](const Rows& queries, int64_t rows, const std::vector<KeyRun>& runs) {
        simd.attend({queries, queries, rows, 1, head_dim, rows_of(k.slots), rows_of(v.slots), nullptr, k.slots.rows(),
                     0, nullptr, runs.data(), std::ssize(runs)},
                    scratch.of(worker));
      };
      const std::vector<uint8_t> listed = reference::list_blocks(sparsity, head, i, q.means, k.means);
      pairs[i] += k.count() - std::ranges::count(listed, 0);
      std::vector<KeyRun> runs = runs_of(k, listed);
      std::vector<float> log_lengths;
      if (sparsity.method == SparseMethod::sol) {
        for (int64_t j = 0; j < k.count(); ++j)
          log_lengths.push_back(listed[j] != 0 ? -INFINITY : std::log(static_cast<float>(k.lengths[j])));
        runs.push_back({k.mean_slots(), log_lengths.data()});
      }
      if (!runs.empty()) attend_in_place(rows_of(q.slots, i * kSparseBlock), q.lengths[i], runs);
      if (sparsity.gate) attend_in_place(rows_of(q.means, i), 1, {{k.mean_slots(), nullptr}});
      const Tensor own_out = head_of(out, head), gate = sparsity.gate ? head_of(sparsity.gate, head) : Tensor();
      int64_t slot = i * kSparseBlock;
      for (const int64_t row : reference::block_rows(sparsity, i, out.rows())) {
        std::vector<float> result = runs.empty() ? std::vector<float>(head_dim) : reference::load_row(q.slots, slot++);
        const std::vector<float> gains = gate ? reference::load_row(gate, row) : std::vector<float>();
        for (size_t d = 0; d < gains.size(); ++d) result[d] += gains[d] * q.means.row<float>(i)[d];
        reference::store_row(result, own_out, row);
      }
    });
  }
  if (sparsity.pair_count) *sparsity.pair_count.data<int64_t>() += std::reduce(pairs.begin(), pairs.end());
}

}  // namespace halfbyte::kernels::cpu
