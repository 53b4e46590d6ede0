// A layer restated as a list of steps, from which the verifier computes any stage alone, rightly or with a known
// mistake. It shares no code with the model beyond the operations. All tensors are on the host, and matrices are f32.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "formats/linear_weights.h"
#include "kernels/block_sparse.h"
#include "kernels/delta_net.h"

namespace halfbyte::models {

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

  static Step gemm(std::string name, std::string input, std::vector<LinearWeights> parts) {
    return {.name = std::move(name), .kind = Kind::linear, .inputs = {std::move(input)}, .parts = std::move(parts)};
  }
};

/// The name under which steps read the layer's input.
inline const std::string kLayerInput = "input";

struct Graph {
  std::vector<Step> steps{};
  std::map<std::string, Tensor> given{};  ///< what steps read and no step makes
  std::vector<int64_t> call_ends{};       ///< as in `LayerInput`; NVFP4 takes its global scale from one call's rows
  int64_t head_dim = 0;
  int64_t query_heads = 0;
  int64_t gate_heads = 0;  ///< between q and k
  int64_t key_heads = 0;
  Tensor rotation{};
  bool is_causal = false;
  int64_t window = 0;
  std::vector<int32_t> adaln_rows{};
  DeltaNetWeights delta{};
  BlockSparsity sparsity{};

  int64_t rows() const { return call_ends.back(); }
};

}  // namespace halfbyte::models
