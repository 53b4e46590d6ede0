#include "verify/mistakes.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numbers>

#include "core/error.h"
#include "io/byte_order.h"
#include "kernels/recipes.h"

namespace halfbyte::verify {
namespace {

using enum Mistake;

constexpr auto kKnown = std::to_array<KnownMistake>({
    {nibble_order, "nibble_order", "nibble order: the two codes of each byte are swapped"},
    {swizzle_kept, "scale_swizzle", "scale swizzle: swizzled block scales are read as row-major"},
    {swizzle_undone, "scale_swizzle", "scale swizzle: row-major block scales are read as swizzled"},
    {inverted_scale, "inverted_global_scale", "inverted global scale: it divides where it should multiply"},
    {largest_scale_shared, "shared_global_scale", "shared global scale: fused layers all take the largest"},
    {first_scale_shared, "shared_global_scale", "shared global scale: fused layers all take the first one's"},
    {last_scale_shared, "shared_global_scale", "shared global scale: fused layers all take the last one's"},
    {dropped_pre_quant_scale, "dropped_pre_quant_scale", "dropped pre_quant_scale"},
    {dropped_rotation, "dropped_rotation", "dropped rotation: rotated weights meet an input that is not"},
    {halves_swapped, "gate_value_swapped", "gate and value swapped"},
    {gelu, "activation_function", "another activation function: GELU in place of SiLU"},
    {tanh_gelu, "activation_function", "another activation function: tanh GELU in place of SiLU"},
    {relu, "activation_function", "another activation function: ReLU in place of SiLU"},
    {squared_relu, "activation_function", "another activation function: squared ReLU in place of SiLU"},
    {sigmoid, "activation_function", "another activation function: a sigmoid in place of SiLU"},
    {no_activation, "activation_function", "another activation function: none in place of SiLU"},
    {qkv_read_as_banded, "qkv_order", "QKV order: rows interleaved by head are read as three bands"},
    {qkv_read_as_interleaved, "qkv_order", "QKV order: three bands of rows are read as interleaved by head"},
    {rope_on_neighbours, "rope_style", "RoPE style: neighbouring channels are paired, not the two halves"},
    {rope_reversed, "rope_style", "RoPE style: the rotation runs backwards"},
    {rope_dropped, "rope_style", "RoPE style: no rotation is applied"},
    {wide_input, "activations_not_quantised", "activations not quantised; --precision w4a16 expects that"},
    {fp4_input, "activations_quantised", "activations quantised to FP4; --precision w4a4 expects that"},
    {int8_block_input, "activations_quantised", "activations quantised to int8; --recipe int8-block expects that"},
    {int8_hadamard_input, "activations_quantised",
     "activations quantised to int8; --recipe int8-hadamard expects that"},
    {e4m3_input, "activations_quantised", "activations quantised to FP8; --recipe e4m3-token expects that"},
});

std::vector<float> all_global_scales(const std::vector<LinearWeights>& parts) {
  std::vector<float> all;
  for (const LinearWeights& part : parts) {
    if (part.matrix.format != Format::nvfp4) continue;
    for (const float scale : part.matrix.global_scales.floats()) all.push_back(scale);
  }
  return all;
}

Tensor misread_scales(Mistake mistake, const Tensor& scales) {
  Tensor wrong = Tensor::empty(scales.shape(), scales.dtype());
  if (mistake == swizzle_kept) {
    const Tensor stored = io::swizzle(scales);
    for (int64_t row = 0; row < scales.rows(); ++row)
      std::memcpy(wrong.row<uint8_t>(row), stored.row<uint8_t>(row), static_cast<size_t>(scales.cols()));
    return wrong;
  }
  const Tensor padded = Tensor::zeros(io::swizzled_shape(scales.rows(), scales.cols()), DType::u8);
  for (int64_t row = 0; row < scales.rows(); ++row)
    std::memcpy(padded.row<uint8_t>(row), scales.row<uint8_t>(row), static_cast<size_t>(scales.cols()));
  for (int64_t row = 0; row < scales.rows(); ++row)
    io::unswizzle_row(padded.data<uint8_t>(), row, scales.cols(), wrong.row<uint8_t>(row));
  return wrong;
}

QuantMatrix misread_fp4(Mistake mistake, const QuantMatrix& matrix, const std::vector<float>& all_scales,
                        ThreadPool& threads) {
  Fp4Rows rows = matrix.unpack(threads);
  if (mistake == nibble_order) {
    io::swap_nibbles(rows.codes.data<uint8_t>(), rows.codes.size());
  } else if (mistake == swizzle_kept || mistake == swizzle_undone) {
    rows.block_scales = misread_scales(mistake, rows.block_scales);
  } else if (matrix.format == Format::nvfp4) {
    const float shared = mistake == first_scale_shared  ? all_scales.front()
                         : mistake == last_scale_shared ? all_scales.back()
                                                        : std::ranges::max(all_scales);
    std::vector<float> scales = rows.global_scales.floats();
    for (float& scale : scales) scale = mistake != inverted_scale ? shared : scale == 0 ? 0 : 1 / scale;
    rows.global_scales = Tensor::from(scales);
  }
  return QuantMatrix::pack(rows, threads);
}

float activation(Mistake mistake, float x) {
  constexpr float kTanhScale = std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  switch (mistake) {
    case gelu:
      return x * (1 + std::erf(x / std::numbers::sqrt2_v<float>)) / 2;
    case tanh_gelu:
      return x * (1 + std::tanh(kTanhScale * (x + 0.044715F * x * x * x))) / 2;
    case relu:
      return std::max(x, 0.0F);
    case squared_relu:
      return std::max(x, 0.0F) * x;
    case sigmoid:
      return 1 / (1 + std::exp(-x));
    case no_activation:
      return x;
    default:
      return silu(x);
  }
}

/// Multiplies `fitted` by the factor that brings it nearest to `actual`, and returns that.
double fit_factor(const Tensor& actual, const Tensor& fitted) {
  double products = 0;
  double squares = 0;
  for (int64_t row = 0; row < actual.rows(); ++row) {
    for (int64_t col = 0; col < actual.cols(); ++col) {
      const double value = fitted.row<float>(row)[col];
      if (!std::isfinite(value)) continue;
      products += value * actual.row<float>(row)[col];
      squares += value * value;
    }
  }
  const double factor = squares > 0 ? products / squares : 1;
  for (int64_t row = 0; row < actual.rows(); ++row) {
    for (int64_t col = 0; col < actual.cols(); ++col) fitted.row<float>(row)[col] *= static_cast<float>(factor);
  }
  return factor;
}

/// What `mistake` would make of the stage; absent if the values at hand cannot show that.
Tensor suppose(Mistake mistake, std::string_view role, const Tensor& expected, const Tensor& fc1, int64_t head_dim) {
  if (role == "fc1" && mistake == halves_swapped && expected.cols() % 2 == 0) return swap_halves(expected);
  if (fc1 && is_activation_mistake(mistake)) return activate(mistake, fc1);
  const bool is_order = mistake == qkv_read_as_banded || mistake == qkv_read_as_interleaved;
  if (role == "qkv" && is_order && expected.cols() % (3 * head_dim) == 0)
    return misorder_heads(mistake, expected, head_dim);
  return {};
}

}  // namespace

std::span<const KnownMistake> known_mistakes() { return kKnown; }

bool alters_weights(Mistake mistake, const std::vector<LinearWeights>& parts) {
  if (mistake >= largest_scale_shared && mistake <= last_scale_shared) {
    const std::vector<float> scales = all_global_scales(parts);
    return !scales.empty() && std::ranges::min(scales) != std::ranges::max(scales);
  }
  return std::ranges::any_of(parts, [&](const LinearWeights& part) {
    if (mistake == dropped_pre_quant_scale) return static_cast<bool>(part.pre_quant_scale);
    if (mistake == dropped_rotation) return part.matrix.rotation_group != 0 || static_cast<bool>(part.rotation);
    if (mistake == inverted_scale) return part.matrix.format == Format::nvfp4;
    return mistake >= nibble_order && mistake <= swizzle_undone && is_fp4(part.matrix.format);
  });
}

std::vector<LinearWeights> misread(Mistake mistake, std::vector<LinearWeights> parts, ThreadPool& threads) {
  if (!alters_weights(mistake, parts)) return parts;
  const std::vector<float> scales = all_global_scales(parts);
  for (LinearWeights& part : parts) {
    if (mistake == dropped_pre_quant_scale) {
      part.pre_quant_scale = {};
    } else if (mistake == dropped_rotation) {
      part.matrix.rotation_group = 0;
      part.rotation = {};
    } else if (is_fp4(part.matrix.format)) {
      part.matrix = misread_fp4(mistake, part.matrix, scales, threads);
    }
  }
  return parts;
}

bool is_activation_mistake(Mistake mistake) { return mistake >= halves_swapped && mistake <= no_activation; }

Tensor activate(Mistake mistake, const Tensor& rows, DType rounding) {
  const Round round{rounding};
  const int64_t half = rows.cols() / 2;
  Tensor out = Tensor::empty({rows.rows(), half}, DType::f32);
  for (int64_t row = 0; row < rows.rows(); ++row) {
    const float* gate = rows.row<float>(row);
    const float* value = gate + half;
    if (mistake == halves_swapped) std::swap(gate, value);
    for (int64_t k = 0; k < half; ++k) out.row<float>(row)[k] = round(round(activation(mistake, gate[k])) * value[k]);
  }
  return out;
}

Tensor swap_halves(const Tensor& rows) {
  const int64_t half = rows.cols() / 2;
  Tensor out = Tensor::empty(rows.shape(), rows.dtype());
  copy(rows.slice_cols(0, half), out.slice_cols(half, 2 * half));
  copy(rows.slice_cols(half, 2 * half), out.slice_cols(0, half));
  return out;
}

Tensor misorder_heads(Mistake mistake, const Tensor& rows, int64_t head_dim) {
  const int64_t heads = rows.cols() / (3 * head_dim);
  Tensor out = Tensor::empty(rows.shape(), rows.dtype());
  for (int64_t banded = 0; banded < 3 * heads; ++banded) {
    int64_t from = banded;
    int64_t to = banded % heads * 3 + banded / heads;
    if (mistake == qkv_read_as_interleaved) std::swap(from, to);
    copy(rows.slice_cols(from * head_dim, (from + 1) * head_dim), out.slice_cols(to * head_dim, (to + 1) * head_dim));
  }
  return out;
}

// Quantised activations that were not captured leave much of their error even to the right guess.
bool explains(const ErrorStats& left, double error) {
  return error > 0 && !left.diverges() && left.relative() <= 0.75 * error;
}

Cause find_pattern(std::string_view stage, const Tensor& actual, const Tensor& expected, const Tensor& fc1,
                   const NoiseFloor& floor) {
  const ErrorStats before = ErrorStats::of(actual, expected, floor);
  if (before.statistics().unmatched_non_finite > 0) return {"non_finite", "non-finite values"};
  const std::string_view role = models::role_of(stage);
  Cause best;
  double least = before.relative();
  for (const KnownMistake& known : known_mistakes()) {
    for (int64_t head_dim = 128; head_dim >= (role == "qkv" ? 16 : 128); head_dim /= 2) {
      const Tensor supposed = suppose(known.mistake, role, expected, fc1, head_dim);
      if (!supposed) continue;
      const ErrorStats left = ErrorStats::of(actual, supposed, floor);
      if (!explains(left, before.relative()) || left.relative() >= least) continue;
      least = left.relative();
      best = known.cause();
    }
  }
  if (least < before.relative()) return best;

  const Tensor fitted = expected.clone();
  const auto fits = [&] { return explains(ErrorStats::of(actual, fitted, floor), before.relative()); };
  const double factor = fit_factor(actual, fitted);
  if (fits()) return {"constant_factor", cat("a constant factor of ", factor)};
  if (role != "fc1" || expected.cols() % 2 != 0) return {};
  copy(expected, fitted);
  const int64_t half = expected.cols() / 2;
  const double gate = fit_factor(actual.slice_cols(0, half), fitted.slice_cols(0, half));
  const double value = fit_factor(actual.slice_cols(half, 2 * half), fitted.slice_cols(half, 2 * half));
  if (!fits() || std::min(std::abs(gate - 1), std::abs(value - 1)) > before.noise_floor()) return {};
  return {"shared_global_scale", cat("shared global scale: the gate is off by ", gate, " and the value by ", value)};
}

}  // namespace halfbyte::verify
