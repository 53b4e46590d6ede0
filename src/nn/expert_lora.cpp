#include "nn/expert_lora.h"

#include <algorithm>

#include "ops/elementwise.h"

namespace halfbyte::nn {
namespace {

int64_t summed_rank(const std::vector<LowRank>& updates) {
  int64_t rank = 0;
  for (const LowRank& update : updates) rank += update.down.rows();
  return rank;
}

ExpertLinear factor_layer(Context& ctx, const std::vector<Lora>& loras, QuantMatrix (*factor)(const Lora&)) {
  const QuantMatrix first = factor(loras.at(0));
  // A layer that does not stream reads only while it is built.
  const auto read = [&loras, factor](Context& /*ctx*/, int64_t expert, int64_t /*part*/) {
    return factor(loras[expert]);
  };
  return {ctx,
          {.experts = std::ssize(loras),
           .rows = first.rows,
           .cols = first.cols,
           .full_precision = true,
           .matrix_bytes = first.bytes(),
           .read = read},
          nullptr};
}

}  // namespace

std::vector<Lora> ExpertLora::join(std::vector<std::vector<LowRank>> updates, int64_t outputs, int64_t inputs,
                                   DType dtype) {
  const int64_t rank = summed_rank(std::ranges::max(updates, {}, summed_rank));
  std::vector<Lora> loras;
  loras.reserve(updates.size());
  for (std::vector<LowRank>& own : updates) {
    if (const int64_t lacking = rank - summed_rank(own); lacking > 0)
      own.push_back({Tensor::zeros({lacking, inputs}, dtype), Tensor::zeros({outputs, lacking}, dtype)});
    loras.push_back(join_loras(own, outputs, dtype));
  }
  return loras;
}

ExpertLora::ExpertLora(Context& ctx, const std::vector<Lora>& loras)
    : down_(factor_layer(ctx, loras, [](const Lora& lora) { return lora.down; })),
      up_(factor_layer(ctx, loras, [](const Lora& lora) { return QuantMatrix::dense(lora.up); })) {}

void ExpertLora::add_to(Context& ctx, const Tensor& y, const Tensor& x, const Dispatch& dispatch) const {
  ops::add_residual(ctx, {y}, up_(ctx, down_(ctx, x, dispatch), dispatch), y);
}

}  // namespace halfbyte::nn
