// Computes one step of a `models::Graph`, rightly or with a known mistake. Tensors are host f32 matrices.
#pragma once

#include <vector>

#include "core/context.h"
#include "models/graph.h"
#include "verify/mistakes.h"
#include "verify/noise.h"

namespace halfbyte::verify {

using models::Graph, models::Step;

/// Whose bf16 roundings to repeat.
enum class Rounding : uint8_t { none, comfy, diffusers };
inline constexpr auto kRoundings = {Rounding::comfy, Rounding::diffusers};  ///< those that a user may name

std::string_view name_of(Rounding rounding);

struct Arithmetic {
  Numbers numbers{};
  Rounding rounding = Rounding::none;
  bool rounds_global_scale = false;  ///< NVFP4 activations', to bf16, as comfy-kitchen does
  bool may_move_ties = false;        ///< the run may quantise by a reciprocal, where we divide

  bool operator==(const Arithmetic&) const = default;
};

/// Wide for a layer whose input is not quantised, and for w4a8 by an unknown recipe.
Recipe recipe_of(const LinearWeights& part, const Numbers& numbers, Mistake mistake);
bool can_quantize(const LinearWeights& part, const Numbers& numbers);
bool can_happen(Mistake mistake, const Graph& graph, const Step& step, const Numbers& numbers);

/// The step in f32, but for the quantising and the roundings that `arithmetic` names. `nudge` multiplies the global
/// scale of NVFP4 activations, to move the values that lie on a tie.
Tensor compute(Context& ctx, const Graph& graph, const Step& step, std::vector<Tensor> inputs,
               const Arithmetic& arithmetic, Mistake mistake = Mistake::none, float nudge = 1);

}  // namespace halfbyte::verify
