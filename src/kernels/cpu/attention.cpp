#include "kernels/cpu/cpu.h"
#include "kernels/kv_cache.h"

namespace halfbyte::kernels::cpu {
namespace {

// Queries that share one pass over the keys. With heads of 128 their scratch takes 400 KB of the second-level cache.
constexpr int64_t kMostQueries = 192;

struct Job {
  const Tensor& q;
  const Tensor& out;
  int64_t key_heads;
  int64_t head_dim;
  bool rows_share_keys;
  const float* sinks = nullptr;
};

// `set_keys(args, first_row, key_head)` completes a task's arguments.
template <class SetKeys>
void attend(Context& ctx, const Job& job, const SetKeys& set_keys) {
  HB_NOTE_CPU_KERNEL(ctx, "attention");
  const Routines& simd = routines(ctx);
  const int64_t threads = ctx.threads().size();
  const int64_t rows = job.q.rows();
  const int64_t group = job.q.cols() / job.head_dim / job.key_heads;
  const int64_t fewest_parts = std::max(ceil_div(rows * group, kMostQueries), ceil_div(2 * threads, job.key_heads));
  const int64_t row_parts = job.rows_share_keys ? std::min(rows, fewest_parts) : rows;
  // A group's heads read the same keys, so they are parted only when threads would otherwise idle.
  const int64_t head_parts = std::clamp<int64_t>(threads / (row_parts * job.key_heads), 1, group);
  const int64_t queries = ceil_div(rows, row_parts) * ceil_div(group, head_parts);
  const Scratch scratch(ctx, attention_scratch_floats(queries, job.head_dim));
  ctx.threads().run(job.key_heads * row_parts * head_parts, [&](int64_t task, int worker) {
    const int64_t key_head = task / head_parts / row_parts;
    // Later rows see more keys, so they start first.
    const Range own_rows = part_of(rows, row_parts, row_parts - 1 - task / head_parts % row_parts);
    const Range heads = part_of(group, head_parts, task % head_parts);
    const int64_t first_col = (key_head * group + heads.begin) * job.head_dim;
    AttentionArgs args{};
    args.q = rows_of(job.q, own_rows.begin, first_col);
    args.out = rows_of(job.out, own_rows.begin, first_col);
    args.rows = own_rows.size();
    args.heads = heads.size();
    args.head_dim = job.head_dim;
    if (job.sinks != nullptr) args.sinks = job.sinks + key_head * group + heads.begin;
    set_keys(args, own_rows.begin, key_head);
    simd.attend(args, scratch.of(worker));
  });
}

}  // namespace

void Cpu::cached_attention(Context& ctx, const Tensor& q, const TokenPositions& places, const KvCache& cache,
                           int64_t window, const Tensor& sinks, const Tensor& out) const {
  const int64_t head_dim = cache.keys.dim(2);
  const Job job{q, out, cache.keys.dim(0), head_dim, places.one_run, sinks.data<float>()};
  attend(ctx, job, [&](AttentionArgs& args, int64_t first_row, int64_t key_head) {
    args.keys = rows_of(cache.keys, key_head, first_slot(cache, places, first_row) * head_dim);
    args.values = rows_of(cache.values, key_head, first_slot(cache, places, first_row) * head_dim);
    args.keys.stride_bytes = args.values.stride_bytes = head_dim * element_bytes(q.dtype());
    args.positions = places.positions.data<int32_t>() + first_row;
    args.window = window;
  });
}

void Cpu::attention(Context& ctx, const Heads& heads, const AttentionOptions& options, const Tensor& out) const {
  if (!options.transform.is_identity()) transform_heads(ctx, heads, options.transform);
  const Job job{heads.q, out, heads.key_heads(), heads.head_dim, true};
  attend(ctx, job, [&](AttentionArgs& args, int64_t /*first_row*/, int64_t key_head) {
    args.keys = rows_of(heads.k, 0, key_head * heads.head_dim);
    args.values = rows_of(heads.v, 0, key_head * heads.head_dim);
    args.key_count = heads.k.rows();
  });
  if (options.log_sums) log_sum_exp(ctx, heads, options.log_sums);
}

}  // namespace halfbyte::kernels::cpu
