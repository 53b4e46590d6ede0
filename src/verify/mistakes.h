// The mistakes that runtimes are known to make, how to make each on purpose, and how to recognise some without weights.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "formats/quant_matrix.h"
#include "kernels/recipes.h"
#include "verify/error_stats.h"

namespace halfbyte::verify {

enum class Mistake : uint8_t {
  none,
  nibble_order,
  swizzle_kept,
  swizzle_undone,
  inverted_scale,
  largest_scale_shared,
  first_scale_shared,
  last_scale_shared,
  dropped_pre_quant_scale,
  dropped_rotation,
  halves_swapped,
  gelu,
  tanh_gelu,
  relu,
  squared_relu,
  sigmoid,
  no_activation,
  qkv_read_as_banded,
  qkv_read_as_interleaved,
  rope_on_neighbours,
  rope_reversed,
  rope_dropped,
  wide_input,
  fp4_input,
  int8_block_input,
  int8_hadamard_input,
  e4m3_input,
};

/// What a report says of a divergence. `kind` is a fixed word.
struct Cause {
  std::string kind = "unknown";
  std::string phrase = "unknown";
};

struct KnownMistake {
  Mistake mistake;
  std::string_view kind;
  std::string_view phrase;

  Cause cause() const { return {std::string(kind), std::string(phrase)}; }
};

std::span<const KnownMistake> known_mistakes();

/// True for a mistake in reading `parts` that would change them. They are the layers that read one input.
bool alters_weights(Mistake mistake, const std::vector<LinearWeights>& parts);
std::vector<LinearWeights> misread(Mistake mistake, std::vector<LinearWeights> parts, ThreadPool& threads);

bool is_activation_mistake(Mistake mistake);
/// silu(gate) * value of host f32 rows [gate | value], or what a mistake makes of it.
Tensor activate(Mistake mistake, const Tensor& rows, DType rounding = DType::f32);

Tensor swap_halves(const Tensor& rows);
/// The outputs [q | k | v] of a layer whose rows were taken in the wrong one of their two orders.
Tensor misorder_heads(Mistake mistake, const Tensor& rows, int64_t head_dim);

/// Rounds to bf16, or leaves a value as it is for any other type.
struct Round {
  DType dtype;
  float operator()(float value) const { return dtype == DType::bf16 ? RoundToBf16{}(value) : value; }
};

/// True if the error that a supposed mistake leaves is within the floor, and well under the error that it is to
/// explain.
bool explains(const ErrorStats& left, double error);

/// The cause that a stage's values show by themselves. The matrices are host f32 with the same rows.
/// `fc1` is the actual run's stage before an "activated", or absent.
Cause find_pattern(std::string_view stage, const Tensor& actual, const Tensor& expected, const Tensor& fc1,
                   const NoiseFloor& floor);

}  // namespace halfbyte::verify
