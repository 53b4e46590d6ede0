#include <cmath>

#include "ops/solver.h"
#include "selftest/trial.h"

namespace halfbyte::selftest {
namespace {

Step passes(const Side& side) {
  const Tensor x = side.activations({70, 264}, 1);
  const Gather picked{.x = side.floats({40, 40}, 2),
                      .rows = side.put(random_indices(33, 40)),
                      .cols = side.put(random_indices(1030, 40)),
                      .row_scales = side.floats({33}, 3),
                      .base = side.activations({33, 1030}, 4),
                      .is_symmetric = true};
  return [=](Context& ctx) {
    return Results{ops::multiply(ctx, x.slice_cols(0, 128), x.slice_cols(136, 264)), ops::gather(ctx, picked),
                   ops::row_norms(ctx, x)};
  };
}

/// Sums of their products are exact, so that no backend's order of operations can tip a rounding.
Tensor sixteenths(const Shape& shape, uint64_t seed) {
  std::vector<float> values = random_normal(shape, DType::f32, seed).floats();
  for (float& value : values) value = std::round(16 * value) / 16;
  return Tensor::from(values, shape);
}

Step rounding(const Side& side, Format format) {
  constexpr int64_t kRows = 11;
  constexpr int64_t kCols = 96;
  const int64_t blocks = kCols / (format == Format::nvfp4 ? kNvfp4Block : kMxBlock);
  const Tensor factor = sixteenths({kCols, kCols}, 1);
  for (int64_t j = 0; j < kCols; ++j) factor.row<float>(j)[j] = 16;
  const Panel panel{format,
                    side.put(sixteenths({kRows, kCols}, 2)),
                    side.put(sixteenths({kRows, kCols}, 3)),
                    side.put(factor),
                    side.floats({kRows, kCols}),
                    side.counting(0, kRows),
                    side.counting(0, kCols),
                    side.put(Tensor::zeros({kRows, kCols / 2}, DType::u8)),
                    side.put(Tensor::zeros({kRows, blocks}, DType::u8))};
  return [=](Context& ctx) {
    ops::round_panel(ctx, panel);
    return Results{panel.errors, panel.codes, panel.block_scales};
  };
}

}  // namespace

void add_solver_trials(Plan& plan) {
  plan.add({"calibration gemm, gather and norms", 1e-5, passes});
  for (const Format format : {Format::nvfp4, Format::mxfp4})
    plan.add({cat("calibration rounding ", name_of(format)), 1e-5,
              [=](const Side& side) { return rounding(side, format); }});
}

}  // namespace halfbyte::selftest
