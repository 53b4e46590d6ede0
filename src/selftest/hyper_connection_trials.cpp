#include <cmath>

#include "ops/hyper_connections.h"
#include "selftest/trial.h"

namespace halfbyte::selftest {
namespace {

Step collapse_and_spread(const Side& side, int64_t rows, int64_t width) {
  const StreamRule rule{4, 3, 0.05F, 0.01F};
  const int64_t inputs = rule.streams * width;
  const int64_t outputs = rule.streams + rule.mixing_size();
  const auto unit = static_cast<float>(1 / std::sqrt(inputs));
  const HyperConnection connection{rule, side.put(QuantMatrix::dense(random_normal({outputs, inputs}, DType::f32, 1))),
                                   side.floats({outputs}, 2),
                                   side.put(Tensor::from(std::vector{unit, unit / 2, 2 * unit}))};
  return [=, streams = side.activations({rows, inputs}, 3), y = side.activations({rows, width}, 4)](Context& ctx) {
    const ops::Collapsed collapsed = ops::collapse_streams(ctx, streams, connection);
    return Results{collapsed.x, ops::spread_over_streams(ctx, streams, y, collapsed.mixing)};
  };
}

}  // namespace

void add_hyper_connection_trials(Plan& plan) {
  for (const Shape& shape : {Shape{1, plan.is_large ? 7168 : 1024}, Shape{270, 72}}) {
    plan.add(against_unrounded(cat("hyper-connections, ", shape[0], " rows"), plan.bound(2e-6, 2.2e-3),
                               [=](const Side& side) { return collapse_and_spread(side, shape[0], shape[1]); }));
  }
}

}  // namespace halfbyte::selftest
