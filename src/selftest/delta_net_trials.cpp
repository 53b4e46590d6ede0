#include "core/random.h"
#include "ops/delta_net.h"
#include "selftest/trial.h"

namespace halfbyte::selftest {
namespace {

constexpr DeltaNetSizes kSizes{1, 3, 128, 128, 4};
constexpr int64_t kHidden = 40;

/// One sequence from its start, in `calls` runs of `rows` rows. Tentative ones are all kept.
Step delta_net(const Side& side, int64_t calls, int64_t rows, bool is_tentative = false) {
  const Tensor gates = Random(1).normal_tensor({2 * kSizes.value_heads, kHidden}, 0.3F).to(side.ctx.dtype());
  // From a head that remembers everything to one that forgets at once.
  const Tensor decay_rates = Tensor::from(std::vector{0.002F, 0.1F, 30.0F});
  const DeltaNetWeights weights{kSizes, side.floats({kSizes.taps, kSizes.channels()}, 2),
                                side.put(QuantMatrix::dense(gates)), side.put(decay_rates),
                                side.floats({kSizes.value_heads}, 3)};
  const auto matrices = [&](int64_t count) {
    return side.floats({count, kSizes.value_heads, kSizes.key_dim, kSizes.value_dim});
  };
  const auto history = [&](int64_t count) { return side.activations({count, kSizes.taps, kSizes.channels()}); };
  const DeltaNetState state{matrices(1), history(1), is_tentative ? matrices(rows) : Tensor(),
                            is_tentative ? history(rows) : Tensor()};
  const Tensor qkv = side.activations({calls * rows, kSizes.channels()});
  const Tensor x = side.activations({calls * rows, kHidden});
  std::vector<TokenPositions> places(calls);
  for (int64_t call = 0; call < calls; ++call) places[call] = side.run_of(call * rows, rows);
  return [=](Context& ctx) {
    const Tensor all = ctx.empty({calls * rows, kSizes.value_channels()}, x.dtype());
    for (int64_t call = 0; call < calls; ++call) {
      const auto part = [&](const Tensor& whole) { return whole.slice_rows(call * rows, (call + 1) * rows); };
      ctx.copy(ops::delta_net(ctx, part(qkv), part(x), weights, places[call], state), part(all));
      if (!is_tentative) continue;
      ctx.copy(state.matrix_trail.slice_rows(rows - 1, rows), state.matrices);
      ctx.copy(state.history_trail.slice_rows(rows - 1, rows), state.history);
    }
    return Results{all};
  };
}

}  // namespace

void add_delta_net_trials(Plan& plan) {
  const double bound = plan.bound(1e-5, 6e-3);
  const int64_t rows = plan.is_large ? 130 : 35;
  plan.add({"delta net, prefill", bound, [=](const Side& side) { return delta_net(side, 2, rows); }});
  plan.add({"delta net, decode", bound, [](const Side& side) { return delta_net(side, 8, 1); }});
  for (const int64_t drafts : {3, 6}) {
    plan.add({cat("delta net, ", drafts, " drafts"), bound,
              [=](const Side& side) { return delta_net(side, 2, 1 + drafts, true); }});
  }
}

}  // namespace halfbyte::selftest
