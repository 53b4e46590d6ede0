// A block as a list of steps, so that any stage can be computed alone from given inputs, rightly or wrongly.
// It shares no code with the model that `check` holds against it, beyond the operations.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/context.h"
#include "kernels/delta_net.h"
#include "verify/mistakes.h"
#include "verify/noise.h"

namespace halfbyte::jobs::compare {

/// Tensors are host f32 matrices, here and below.
struct Step {
  enum class Kind : uint8_t {
    norm,       ///< of x; with AdaLN as a second input, modulated by its vectors `index` (shift) and `index` + 1
    linear,     ///< of x
    band,       ///< band `index` of [q | k | v]; for q and k, the norm of each head if there is a gain, then RoPE
    attention,  ///< of q, k and v, and VSA's gate if there is a fourth input
    residual,   ///< base + y; with AdaLN as a third input, y is gated by its vector `index`
    swiglu,
    delta,  ///< the delta net of [q | k | v | z], with its gates from the second input
    gate,   ///< x * sigmoid(z), or with a gain the norm of x's heads * silu(z); z starts at column `index` of input 2
  };

  std::string name;
  Kind kind;
  std::vector<std::string> inputs;
  int64_t index = 0;
  Tensor gain{};
  float eps = 0;
  std::vector<LinearWeights> parts{};
};

/// The name under which steps read the block's input.
inline const std::string kBlockInput = "input";

struct Graph {
  std::vector<Step> steps{};
  std::map<std::string, Tensor> given{};  ///< what steps read and no step makes
  int64_t head_dim = 0;
  int64_t query_heads = 0;
  int64_t key_heads = 0;
  Tensor rotation{};
  bool is_causal = false;
  int64_t window = 0;
  std::vector<int32_t> adaln_rows{};
  /// The row at which each model call but the first begins. NVFP4 takes its global scale from one call's rows.
  std::vector<int64_t> calls{};
  int64_t gate_heads = 0;  ///< between q and k
  DeltaNetWeights delta{};
  BlockSparsity sparsity{};  ///< on the host, so only for the CPU's contexts

  int64_t rows() const { return given.at(kBlockInput).rows(); }
  int64_t cols(const Step& step) const;
  /// Null if no step makes it.
  const Step* find(std::string_view name) const;
};

/// Whose bf16 roundings to repeat.
enum class Rounding : uint8_t { none, comfy, diffusers };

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
bool can_quantize(const LinearWeights& part);
bool can_happen(Mistake mistake, const Graph& graph, const Step& step, const Numbers& numbers);

/// The step in f32, but for the quantising and the roundings that `arithmetic` names. `nudge` multiplies the global
/// scale of NVFP4 activations, to move the values that lie on a tie.
Tensor compute(Context& ctx, const Graph& graph, const Step& step, const std::vector<Tensor>& inputs,
               const Arithmetic& arithmetic, Mistake mistake = Mistake::none, float nudge = 1);

}  // namespace halfbyte::jobs::compare
