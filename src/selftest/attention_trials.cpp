#include <array>

#include "core/scalar.h"
#include "kernels/reference/block_sparse.h"
#include "kernels/reference/reference.h"
#include "ops/attention.h"
#include "selftest/trial.h"

namespace halfbyte::selftest {
namespace {

Step rope_table(const Side& side) {
  const Tensor frequencies = side.put(Tensor::from(std::vector<float>{1, 0.0371F, 1e-6F}));
  return [=, positions = side.counting(1, 3, 65535)](Context& ctx) {
    return Results{ops::rope_table(ctx, positions, frequencies, 1.25F)};
  };
}

Step transform_and_append(const Side& side, bool one_run) {
  constexpr int64_t kRows = 16;
  constexpr int64_t kHeadDim = 256;
  const Heads heads = split_heads(side.activations({kRows, 16 * kHeadDim}), 12, 2);
  const HeadTransform transform = random_transform(kRows, kHeadDim, 32, true, side.ctx.device());
  const TokenPositions places =
      one_run ? side.run_of(0, kRows) : TokenPositions{side.counting(0, kRows), side.counting(1, kRows, 0)};
  const Shape shape{2, 2 * kRows, kHeadDim};
  const KvCache cache{side.activations(shape, 1), side.activations(shape, 2),
                      one_run ? side.counting(3, 1) : side.counting(2 * kRows - 2, kRows, -2)};
  return [=](Context& ctx) {
    ops::transform_and_append(ctx, heads, transform, places, cache);
    return Results{heads.q, cache.keys, cache.values};
  };
}

/// The last query stands at the end of the cache.
Step cached(const Side& side, int64_t head_dim, int64_t capacity, int64_t rows, bool one_run, bool has_sinks = false) {
  const Shape shape{1, capacity + 5, head_dim};
  const KvCache cache{side.activations(shape, 1), side.activations(shape, 2), side.counting(5, 1)};
  const Tensor q = side.activations({rows, 4 * head_dim});
  const TokenPositions places =
      one_run ? side.run_of(capacity - rows, rows)
              : TokenPositions{side.counting(0, rows, 0), side.counting(capacity - 1, rows, -capacity / rows)};
  const Tensor sinks = side.floats({4}, 3);
  return [=](Context& ctx) {
    if (has_sinks) return Results{ops::cached_attention(ctx, q, places, cache, 5, sinks)};
    return Results{ops::cached_attention(ctx, q, places, cache), ops::cached_attention(ctx, q, places, cache, 37)};
  };
}

Step unmasked(const Side& side, int64_t rows, int64_t head_dim) {
  const Heads heads = split_heads(side.activations({rows, 4 * head_dim}), 2, 1);
  const HeadTransform transform = random_transform(rows, head_dim, head_dim * 3 / 8, true, side.ctx.device());
  return [=](Context& ctx) { return Results{ops::attention(ctx, heads, {transform})}; };
}

Step batched(const Side& side, int64_t rows) {
  const Heads heads = split_heads(side.activations({3 * rows, 384}), 2, 2);
  return [=](Context& ctx) { return Results{ops::attention(ctx, heads, {.sequence_rows = rows})}; };
}

/// Against the reference of the mode itself, which rounds the operands in the same way.
Trial quantized(AttentionMode mode, int64_t queries, int64_t keys) {
  const auto heads_on = [=](const Side& side) {
    Heads heads = split_heads(side.activations({keys, 1280}), 6, 2);
    heads.q = heads.q.slice_rows(0, queries);
    return heads;
  };
  return {cat("attention ", name_of(mode)), 4e-3,
          [=](const Side& side) -> Step {
            return [=, heads = heads_on(side)](Context& ctx) {
              return Results{ops::attention(ctx, heads, {.mode = mode})};
            };
          },
          [=](const Side& side) {
            Context& reference = side.reference;
            return Results{
                kernels::reference::quantized_attention(heads_on({reference, reference}), mode, reference.threads())};
          }};
}

/// Sol in order, VSA in blocks of 50 rows that run backwards, and a mask with an empty list.
Results block_sparse(const Side& side, int64_t rows,
                     const std::function<Tensor(const Heads&, const AttentionOptions&)>& attend) {
  const int64_t blocks = ceil_div(rows, kSparseBlock), short_blocks = ceil_div(rows, 50);
  std::vector<int32_t> row_map(short_blocks * kSparseBlock, -1);
  for (int64_t i = 0; i < rows; ++i) row_map[i / 50 * kSparseBlock + i % 50] = static_cast<int32_t>(rows - 1 - i);
  const Tensor mask = Tensor::empty({2, blocks, blocks}, DType::u8);
  for (int64_t i = 0; i < mask.size(); ++i) mask.data<uint8_t>()[i] = i >= blocks && i % 3 != 0 ? 1 : 0;
  const std::array<BlockSparsity, 3> sparsities{
      {{.method = SparseMethod::sol, .prefix_blocks = 1, .tau = 0.5F},
       {.method = SparseMethod::vsa,
        .prefix_blocks = 1,
        .top_k = 2,
        .gate = side.activations({rows, 256}, 1),
        .row_map = side.put(Tensor::from(row_map, {short_blocks, kSparseBlock}))},
       {.method = SparseMethod::blocks, .block_mask = side.put(mask)}}};
  Results results;
  for (const BlockSparsity& sparsity : sparsities) {
    results.push_back(
        attend(split_heads(side.activations({rows, 512}), 2, 1),
               {.transform = random_transform(rows, 128, 48, true, side.ctx.device()), .sparsity = sparsity}));
  }
  return results;
}

Trial block_sparse(const Plan& plan, AttentionMode mode) {
  const int64_t rows = plan.is_large ? 530 : 270;
  return {cat("block-sparse attention ", name_of(mode)), plan.bound(1e-5, 4e-3),
          [=](const Side& side) -> Step {
            return [=](Context& ctx) {
              return block_sparse(side, rows, [&](const Heads& heads, AttentionOptions options) {
                options.mode = mode;
                return ops::attention(ctx, heads, options);
              });
            };
          },
          [=](const Side& side) {
            Context& reference = side.reference;
            return block_sparse({reference, reference}, rows, [&](const Heads& heads, const AttentionOptions& options) {
              const Tensor out = Tensor::empty(heads.q.shape(), DType::f32);
              ops::transform_heads(reference, heads, options.transform);
              kernels::reference::block_sparse_attention(reference, heads, options.sparsity, mode, out);
              return out;
            });
          }};
}

}  // namespace

void add_attention_trials(Plan& plan) {
  const double bound = plan.bound(1e-5, 4e-3);
  const int64_t rows = plan.is_large ? 401 : 67;
  const int64_t capacity = plan.is_large ? 2701 : 150;
  plan.add({"rope table", 1e-6, rope_table});
  for (const bool one_run : {true, false}) {
    plan.add({cat("head norm, rope and cache, ", one_run ? "prefill" : "decode"), plan.bound(1e-6, 3e-4),
              [=](const Side& side) { return transform_and_append(side, one_run); }});
  }
  for (const int64_t head_dim : {64, 128, 256}) {
    plan.add({cat("cached attention, prefill, heads of ", head_dim), bound,
              [=](const Side& side) { return cached(side, head_dim, rows, rows / 3, true); }});
    plan.add({cat("cached attention, decode, heads of ", head_dim), bound,
              [=](const Side& side) { return cached(side, head_dim, capacity, 6, false); }});
  }
  for (const int64_t queries : {3, 70}) {
    plan.add({cat("cached attention with sinks, ", queries, " rows"), bound,
              [=](const Side& side) { return cached(side, 64, 128, queries, true, true); }});
  }
  for (const int64_t head_dim : {64, 128}) {
    plan.add({cat("attention exact, heads of ", head_dim), bound,
              [=](const Side& side) { return unmasked(side, rows, head_dim); }});
  }
  plan.add(against_unrounded("batched attention", plan.bound(1e-5, 0x1p-8),
                             [=](const Side& side) { return batched(side, rows - 12); }));
  plan.add(block_sparse(plan, AttentionMode::exact));
}

void add_quantized_attention_trial(Plan& plan, AttentionMode mode) {
  if (!kernels::backend(plan.ctx).offers(plan.ctx, mode, plan.ctx.dtype(), 128)) return;
  plan.add(plan.is_large ? quantized(mode, 400, 700) : quantized(mode, 140, 300));
  plan.add(block_sparse(plan, mode));
}

}  // namespace halfbyte::selftest
