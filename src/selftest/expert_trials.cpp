#include "ops/elementwise.h"
#include "ops/experts.h"
#include "ops/prepare.h"
#include "selftest/trial.h"

namespace halfbyte::selftest {
namespace {

constexpr int64_t kChoices = 3;

Step route(const Side& side) {
  return [logits = side.floats({5, 384}, 1, 1), router = Router{6, 2.5F, side.floats({384}, 2)}](Context& ctx) {
    const Routing routing = ops::route(ctx, logits, router);
    return Results{routing.experts, routing.weights};
  };
}

Step route_by_softmax(const Side& side) {
  return [logits = side.floats({5, 257}, 1, 1)](Context& ctx) {
    const auto choose = [&](bool renormalizes) {
      return ops::route(ctx, logits.slice_cols(0, 256),
                        {.count = 8, .scoring = Scoring::softmax, .renormalizes = renormalizes});
    };
    const Routing routing = choose(true);
    return Results{routing.experts, routing.weights, choose(false).weights};
  };
}

ExpertMatrices random_experts(const Side& side, Format format, int64_t experts, int64_t parts, int64_t rows,
                              int64_t cols) {
  ExpertMatrices w{.parts = parts, .rows = rows, .cols = cols, .format = format};
  for (int64_t index = 0; index < experts * parts; ++index)
    w.matrices.push_back(side.put(decode_matrix(format, rows, cols, index)));
  w.biases = side.floats({experts, parts * rows}, 4);
  ops::publish(side.ctx, w);
  return w;
}

/// In fewer launches where there are kernels for that, or else in steps.
Step mix(const Side& side, Format format, bool is_fused) {
  constexpr int64_t kExperts = 5;
  const ExpertMatrices gate_up = random_experts(side, format, kExperts, 2, 64, 160);
  const ExpertMatrices down = random_experts(side, format, kExperts, 1, 160, 64);
  const Tensor x = side.activations({2, 160});
  return [=, logits = side.floats({2, kExperts}, 1)](Context& ctx) {
    const Router router{.count = kChoices, .scoring = Scoring::softmax};
    const Tensor out = ctx.empty(x.shape(), x.dtype());
    if (is_fused && ops::try_mix_experts(ctx, {x, logits, router, gate_up, down, nullptr, nullptr, {}, x, out}))
      return Results{out};
    const Routing routing = ops::route(ctx, logits, router);
    const ExpertGroups groups = ops::group_by_expert(ctx, routing, kExperts);
    const auto apply = [&](const ExpertMatrices& w, const Tensor& rows) {
      Tensor y = ctx.empty({groups.pairs.size(), w.parts * w.rows}, x.dtype());
      ops::expert_gemm(ctx, {ops::prepare(ctx, RowSource::plain(rows)), groups, w, y});
      return y;
    };
    ctx.fill_zero(out);
    const Tensor routed = apply(down, ops::clamped_swiglu(ctx, apply(gate_up, x), {}));
    return Results{ctx.download(ops::add_residual(ctx, {x}, ops::combine_experts(ctx, routed, routing, out)))};
  };
}

Step multiply(const Side& side, Format format, Recipe recipe, int64_t rows) {
  constexpr int64_t kExperts = 3;
  const ExpertMatrices w = random_experts(side, format, kExperts, 2, 136, 160);
  const Routing routing{side.put(random_indices(rows * kChoices, kExperts, 3).reshape({rows, kChoices})), {}};
  const Tensor input = side.activations({rows, w.cols});
  return [=](Context& ctx) {
    const Prepared x = ops::prepare(ctx, RowSource::plain(input), {recipe});
    const Tensor out = ctx.empty({rows * kChoices, w.parts * w.rows}, x.dtype);
    ops::expert_gemm(ctx, {x, ops::group_by_expert(ctx, routing, kExperts), w, out});
    return Results{out};
  };
}

Step activate(const Side& side) {
  return [x = side.floats({3, 2200})](Context& ctx) {
    return Results{ops::clamped_swiglu(ctx, x, {0.5F}), ops::clamped_swiglu(ctx, x, {0.5F, 1.702F, 1, true})};
  };
}

Step combine(const Side& side) {
  const Routing routing{{}, side.floats({2, kChoices}, 2)};
  const Tensor gate = side.floats({2, 1}, 3);
  return [=, outputs = side.activations({2 * kChoices, 1100}), shared = side.activations({2, 1100}, 1)](Context& ctx) {
    return Results{ops::combine_experts(ctx, outputs, routing, shared),
                   ops::combine_experts(ctx, outputs, routing, shared, gate)};
  };
}

}  // namespace

void add_expert_trials(Plan& plan) {
  const double bound = plan.bound(2e-6, 2.2e-3);
  plan.add({"route to experts", 1e-6, route});
  plan.add({"route to experts by softmax", 1e-6, route_by_softmax});
  for (const Format format : {Format::nvfp4, Format::mxfp4}) {
    const Recipe other_fp4 = format == Format::nvfp4 ? Recipe::mxfp4 : Recipe::nvfp4;
    for (const Recipe recipe : plan.recipes) {
      if (recipe == Recipe::int8_hadamard || recipe == other_fp4) continue;
      for (const int64_t rows : {1, plan.is_large ? 70 : 9}) {
        plan.add(against_unrounded(cat("experts ", name_of(format), " ", name_of(recipe), ", ", rows, " rows"), bound,
                                   [=](const Side& side) { return multiply(side, format, recipe, rows); }));
      }
    }
  }
  for (const Format format : kDecodeFormats) {
    if (!is_fp4(format)) {
      plan.add(against_unrounded(cat("experts ", name_of(format)), bound,
                                 [=](const Side& side) { return multiply(side, format, Recipe::wide, 9); }));
    }
    plan.add({cat("a whole mixture of experts, ", name_of(format)), 0,
              [=](const Side& side) { return mix(side, format, true); },
              [=](const Side& side) { return mix(side, format, false)(side.ctx); }});
  }
  plan.add({"clamped swiglu", 5e-7, activate});
  plan.add(against_unrounded("combine experts", bound, combine));
}

}  // namespace halfbyte::selftest
