#include "ops/backward.h"
#include "selftest/trial.h"

namespace halfbyte::selftest {
namespace {

constexpr int64_t kHeadDim = 128;

Step linear(const Side& side, Format format) {
  return [dy = side.activations({70, 264}), w = side.put(random_matrix(format, 264, 96))](Context& ctx) {
    return Results{ops::linear_backward(ctx, dy, w)};
  };
}

Step outer_products(const Side& side) {
  return [a = side.activations({130, 16}, 1), b = side.activations({130, 1031}, 2),
          sums = side.floats({16, 1031}, 3)](Context& ctx) {
    ops::add_outer_products(ctx, a, b, sums);
    return Results{sums};
  };
}

Step row_passes(const Side& side) {
  constexpr int64_t kCols = 5376;
  const Tensor x = side.activations({5, kCols}, 1);
  const Tensor dy = side.activations({5, kCols}, 2);
  const Tensor table = side.activations({3, kCols}, 3);
  const Tensor table_rows = side.put(random_indices(5, 3));
  const RowSource norm = RowSource::norm(x, side.floats({kCols}, 4, 1), 1e-5F, {table, table, table_rows});
  return [=, both = side.activations({5, 2 * kCols}, 5)](Context& ctx) {
    // The norm comes last, since its result takes dy's place.
    return Results{ops::gate_backward(ctx, {x, table, table_rows}, dy), ops::swiglu_backward(ctx, both, dy),
                   ops::norm_backward(ctx, norm, dy, x)};
  };
}

Heads heads_of(const Side& side, int64_t rows, uint64_t seed = 0) {
  return split_heads(side.activations({rows, 6 * kHeadDim}, seed), 2, 2);
}

Step transform_heads(const Side& side) {
  const HeadTransform transform = random_transform(6, kHeadDim, 48, true, side.ctx.device());
  return [=, heads = heads_of(side, 6, 1), gradients = heads_of(side, 6, 2)](Context& ctx) {
    ops::transform_heads_backward(ctx, heads, transform, gradients);
    return Results{gradients.q, gradients.k};
  };
}

Step log_sums(const Side& side, int64_t rows) {
  return [heads = heads_of(side, rows)](Context& ctx) {
    return Results{ops::attention_with_log_sums(ctx, heads).log_sums};
  };
}

/// Both sides start from the reference's forward pass.
Step attention(const Side& side, int64_t rows) {
  const AttentionOutput kept =
      ops::attention_with_log_sums(side.reference, heads_of({side.reference, side.reference}, rows));
  const AttentionOutput attended{side.put(kept.out), side.put(kept.log_sums)};
  const Tensor dy = side.activations({rows, 2 * kHeadDim}, 9);
  return [=, heads = heads_of(side, rows), gradients = heads_of(side, rows)](Context& ctx) {
    ops::attention_backward(ctx, heads, attended, dy, gradients);
    return Results{gradients.q, gradients.k, gradients.v};
  };
}

}  // namespace

void add_backward_trials(Plan& plan) {
  const double bound = plan.bound(1e-5, 4e-3);
  const int64_t rows = plan.is_large ? 290 : 33;
  for (const Format format : {Format::nvfp4, Format::mxfp4, Format::dense})
    plan.add({cat("backward linear ", name_of(format)), bound, [=](const Side& side) { return linear(side, format); }});
  plan.add({"backward outer products", 1e-5, outer_products});
  plan.add({"backward gate, swiglu and norm", bound, row_passes});
  plan.add({"backward head norm and rope", bound, transform_heads});
  plan.add({"attention's log sums", 1e-5, [=](const Side& side) { return log_sums(side, rows); }});
  plan.add({"backward attention", plan.bound(2e-5, 8e-3), [=](const Side& side) { return attention(side, rows); }});
}

}  // namespace halfbyte::selftest
