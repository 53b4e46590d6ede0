#pragma once

#include <string>
#include <vector>

#include "models/h3/trained_lora.h"
#include "nn/adamw.h"

namespace halfbyte::jobs {

namespace h3 = models::h3;

/// LoRA pairs on one frozen block, which learn to bring its output close to its input. Tensors are host f32.
struct BlockProblem {
  struct Pair {
    std::string target;  ///< "to_q", "to_k" or "to_v"
    Tensor a;            ///< [rank, hidden]
    Tensor b;            ///< [heads * head_dim, rank]
  };

  int64_t block = 0;
  Tensor hidden{};          ///< [rows, hidden]
  Tensor time_embedding{};  ///< [timesteps, time_width]
  Tensor adaln_rows{};      ///< [rows]
  Tensor positions{};       ///< [rows, 3]
  std::vector<Pair> pairs{};
  double scale = 1;
  nn::AdamWSettings optimizer{};
};

/// Throws, naming what is missing, unless the checkpoint holds all of block `index`.
void require_block(const h3::Reader& model, int64_t index);

class BlockTrainer {
 public:
  BlockTrainer(h3::Model& model, const BlockProblem& problem);

  /// On the host, in f32.
  struct Result {
    Tensor out;
    double loss;  ///< mean((out - hidden)^2), with the target held constant
    Tensor d_hidden;
  };

  /// One forward and backward pass at the LoRA's present values, which leaves its gradients with it.
  Result differentiate();
  /// One step of the optimiser on those gradients. Returns their norm.
  double update();
  const h3::TrainedLora& lora() const { return lora_; }

 private:
  h3::Model& model_;
  int64_t block_;
  Tensor hidden_;
  h3::TrainedLora lora_;
  h3::BlockInputs inputs_;
  nn::AdamW optimizer_;
};

}  // namespace halfbyte::jobs
