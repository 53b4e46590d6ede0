#include "formats/hadamard.h"
#include "kernels/reference/reference.h"
#include "kernels/reference/rows.h"

namespace halfbyte::kernels {
namespace reference {
namespace {

float input_value(const Prepared& x, int64_t row, int64_t col) {
  const auto fp4 = [&] { return decode_e2m1(x.values.row<uint8_t>(row)[col / 2] >> (4 * (col % 2))); };
  switch (x.recipe) {
    case Recipe::int8_block:
      return static_cast<float>(x.values.row<int8_t>(row)[col]) * x.block_scales.row<float>(row)[col / kInt8Block];
    case Recipe::int8_hadamard:
      return x.values.row<int8_t>(row)[col];
    case Recipe::e4m3_token:
      return decode_e4m3(x.values.row<uint8_t>(row)[col]);
    case Recipe::nvfp4:
      return fp4() * decode_e4m3(x.block_scales.row<uint8_t>(row)[col / kNvfp4Block]);
    default:
      return fp4() * decode_e8m0(x.block_scales.row<uint8_t>(row)[col / kMxBlock]);
  }
}

}  // namespace

ScaledRow input_row(const Prepared& x, int64_t row) {
  if (x.recipe == Recipe::wide) return {load_row(x.values, row)};
  const int64_t cols = padded_cols(x.recipe, x.cols);
  ScaledRow result{std::vector<float>(cols), x.row_scales ? x.row_scales.data<float>()[row] : 1};
  for (int64_t col = 0; col < cols; ++col) result.values[col] = input_value(x, row, col);
  return result;
}

ScaledRow weight_row(const QuantMatrix& w, int64_t row, Recipe recipe) {
  const MatrixView view = w.view();
  const int64_t cols = padded_cols(recipe, w.cols);
  ScaledRow result{std::vector<float>(cols), view.global_scales[row]};
  for (int64_t col = 0; col < w.cols; ++col) result.values[col] = view.unscaled(row, col);
  if (recipe == Recipe::int8_hadamard && !shares_rotation(w, recipe)) {
    halfbyte::rotate_groups(result.values.data(), cols, kHadamardGroup);
    const Int8Scale scale(amax_of(result.values.data(), cols));
    for (float& value : result.values) value = static_cast<int8_t>(scale.encode(value));
    result.scale *= scale.scale;
  }
  if (recipe == Recipe::e4m3_token && is_fp4(w.format)) {
    for (float& value : result.values) value = decode_e4m3(encode_e4m3(value / view.e4m3_units[row]));
    result.scale *= view.e4m3_units[row];
  }
  return result;
}

}  // namespace reference

LinearPlan Reference::plan_linear(Context& /*ctx*/, const Prepared& x, const QuantMatrix& /*w*/,
                                  const Epilogue& /*epilogue*/) const {
  // The CPU's kernels repack x, at worst in f32.
  return {.scratch_bytes = 4 * (x.rows + kHadamardGroup) * round_up(x.cols, kHadamardGroup)};
}

void Reference::linear(Context& ctx, const Gemm& gemm) const {
  using namespace reference;
  ctx.note_use("reference.linear");
  const Epilogue& epilogue = gemm.epilogue;
  const Tensor& out = gemm.out;
  std::vector<ScaledRow> inputs;
  inputs.reserve(out.rows());
  for (int64_t m = 0; m < out.rows(); ++m) inputs.push_back(input_row(gemm.x, m));
  const int64_t rank = epilogue.lora_input.cols();
  const std::vector<float> lora_input = rank > 0 ? epilogue.lora_input.floats() : std::vector<float>();

  ctx.threads().run(out.cols(), [&](int64_t n, int /*worker*/) {
    const ScaledRow weights = weight_row(gemm.w, n, gemm.x.recipe);
    const std::vector<float> lora_weight = rank > 0 ? load_row(epilogue.lora_weight, n) : std::vector<float>();
    for (int64_t m = 0; m < out.rows(); ++m) {
      const ScaledRow& x = inputs[m];
      double sum = dot(x.values.data(), weights.values.data(), std::ssize(x.values)) * x.scale * weights.scale;
      sum += dot(lora_input.data() + m * rank, lora_weight.data(), rank);
      const auto y = static_cast<float>(sum + (epilogue.bias ? epilogue.bias.data<float>()[n] : 0));
      store_floats(&y, 1, out.dtype(), out.row<std::byte>(m) + n * element_bytes(out.dtype()));
    }
  });
}

}  // namespace halfbyte::kernels
