#include "formats/rotate_pairs.h"
#include "kernels/rotations.h"
#include "ops/prepare.h"
#include "selftest/trial.h"

namespace halfbyte::selftest {
namespace {

using Kind = RowSource::Kind;

struct Producer {
  const char* name;
  Kind kind;
  double bf16_bound;
};

constexpr Producer kProducers[] = {{"modulated norm", Kind::norm, 3e-4},
                                   {"swiglu", Kind::swiglu, 3e-4},
                                   {"add and norm", Kind::add_norm, 3e-4},
                                   {"gate", Kind::gate, 5e-3},
                                   {"gated norm", Kind::gated_norm, 5e-3}};

RowSource source_of(const Side& side, Kind kind, int64_t rows, int64_t cols) {
  constexpr float kEps = 1e-5F;
  if (kind == Kind::swiglu) return RowSource::swiglu(side.activations({rows, 2 * cols}, 3));
  const Tensor x = side.activations({rows, cols});
  if (kind == Kind::plain) return RowSource::plain(x);
  const Tensor other = side.activations({rows, cols}, 4);
  if (kind == Kind::gate) return RowSource::gate(x, other);
  if (kind == Kind::gated_norm) return RowSource::gated_norm(x, other, side.floats({128}, 1, 1), kEps);
  const Tensor gain = side.floats({cols}, 1, 1);
  if (kind == Kind::add_norm) return RowSource::add_norm(x, other, gain, kEps, side.activations({rows, cols}, 5));
  return RowSource::norm(
      x, gain, kEps,
      {side.activations({3, cols}, 6), side.activations({3, cols}, 7), side.put(random_indices(rows, 3))});
}

Step preparing(const RowSource& source, const InputForm& form) {
  return [=](Context& ctx) {
    const Prepared x = ops::prepare(ctx, source, form);
    Results results{x.values, x.block_scales, x.row_scales};
    std::erase_if(results, [](const Tensor& result) { return !result; });
    return results;
  };
}

/// Three rotations of eight rounds.
InputForm rotating(const Side& side, Recipe recipe, int64_t cols) {
  const auto draw = [&](int partition) { return draw_rotation(Random(partition + cols), kMostRotationRounds, cols); };
  InputForm form{
      .recipe = recipe,
      .rotations = kernels::pack_rotations({draw(0), draw(1), draw(2)}, {32, 64, 96}, side.ctx.device().is_gpu())};
  for (Tensor* table : kernels::tensors_of(form.rotations)) *table = side.put(*table);
  return form;
}

void add_quantizer(Plan& plan, Recipe recipe) {
  for (const Shape& shape : {Shape{4, 17408}, Shape{plan.is_large ? 300 : 20, 576}}) {
    plan.add({cat("quantise ", name_of(recipe), " ", shape[0], "x", shape[1]), 0,
              [=](const Side& side) { return preparing(source_of(side, Kind::plain, shape[0], shape[1]), {recipe}); }});
  }
  // A fused producer must give the codes that the reference makes of this side's own rows.
  for (const Producer& producer : {kProducers[0], kProducers[1]}) {
    const auto source = [=](const Side& side) { return source_of(side, producer.kind, 3, 1376); };
    plan.add({cat(producer.name, " into ", name_of(recipe)), 0,
              [=](const Side& side) { return preparing(source(side), {recipe}); },
              [=](const Side& side) {
                const Tensor rows = side.ctx.download(ops::materialize(side.ctx, source(side)));
                return preparing(RowSource::plain(rows), {recipe})(side.reference);
              }});
  }
}

void add_rotations(Plan& plan, Recipe recipe) {
  const double bound = recipe == Recipe::wide ? plan.bound(4e-7, 2e-3) : 3e-3;
  for (const Shape& shape : {Shape{1, 5120}, plan.is_large ? Shape{300, 640} : Shape{70, 384}}) {
    plan.add({cat("rotate pairs into ", name_of(recipe), " ", shape[0], "x", shape[1]), bound, [=](const Side& side) {
                return preparing(source_of(side, Kind::plain, shape[0], shape[1]), rotating(side, recipe, shape[1]));
              }});
  }
}

}  // namespace

void add_prepare_trials(Plan& plan) {
  for (const Producer& producer : kProducers) {
    plan.add({producer.name, plan.bound(2e-6, producer.bf16_bound),
              [=](const Side& side) { return preparing(source_of(side, producer.kind, 6, 5376), {}); }});
  }
  for (const Recipe recipe : plan.recipes) {
    if (recipe != Recipe::wide) add_quantizer(plan, recipe);
    if (recipe == Recipe::wide || recipe == Recipe::e4m3_token) add_rotations(plan, recipe);
  }
}

}  // namespace halfbyte::selftest
