#include "ops/elementwise.h"
#include "selftest/trial.h"

namespace halfbyte::selftest {
namespace {

Step embed(const Side& side, Format format) {
  const Tensor ids = side.put(random_indices(4, 70));
  const QuantMatrix table = side.put(random_matrix(format, 70, 192));
  return [=](Context& ctx) { return Results{ops::embed(ctx, ids, table)}; };
}

Step cast(const Side& side) {
  return [x = side.floats({9, 37})](Context& ctx) { return Results{ops::cast(ctx, x, DType::bf16)}; };
}

Step activate(const Side& side) {
  return [x = side.floats({3, 301})](Context& ctx) {
    return Results{ops::silu(ctx, x), ops::gelu(ctx, x, Gelu::erf), ops::gelu(ctx, x, Gelu::tanh)};
  };
}

Step rotate_groups(const Side& side) {
  return [x = side.floats({3, 2048})](Context& ctx) { return Results{ops::rotate_groups(ctx, x, 256)}; };
}

Step add_residual(const Side& side) {
  const Residual residual{side.activations({11, 96}), side.activations({4, 96}), side.put(random_indices(11, 4))};
  return [=, y = side.activations({11, 96}, 1)](Context& ctx) { return Results{ops::add_residual(ctx, residual, y)}; };
}

Step layer_norm(const Side& side) {
  return [x = side.floats({5, 1152}, 0, 3), gain = side.floats({1152}, 1),
          bias = side.floats({1152}, 2)](Context& ctx) { return Results{ops::layer_norm(ctx, x, gain, bias, 0.25F)}; };
}

Step l1_distances(const Side& side) {
  return [x = side.activations({5, 1100}), y = side.activations({5, 1100}, 1)](Context& ctx) {
    return Results{ops::l1_distances(ctx, x, y)};
  };
}

}  // namespace

void add_elementwise_trials(Plan& plan) {
  for (const Format format : {Format::nvfp4, Format::mxfp4, Format::dense})
    plan.add({cat("embed ", name_of(format)), 2e-7, [=](const Side& side) { return embed(side, format); }});
  plan.add({"cast", 0, cast});
  plan.add({"silu and gelu", 1e-6, activate});
  plan.add({"rotate groups", 1e-6, rotate_groups});
  plan.add({"gated residual", 0, add_residual});
  plan.add({"layer norm", 1e-5, layer_norm});
  plan.add({"L1 distances", 1e-6, l1_distances});
}

}  // namespace halfbyte::selftest
