// Updates to a frozen linear layer. They run beside it, because rounding a merged weight would erase a small one.
#pragma once

#include <vector>

#include "nn/kronecker.h"
#include "nn/linear.h"

namespace halfbyte::io {
struct LoraModule;
}  // namespace halfbyte::io

namespace halfbyte::nn {

/// The weight's rows `first_row` and after gain scale * up down, or for a LoKr scale * kron(outer, up down). The
/// factors are host matrices of any float type.
struct LowRank {
  Tensor down;  ///< [rank, inputs]; a LoKr may lack it
  Tensor up;    ///< [rows, rank]
  float scale = 1;
  int64_t first_row = 0;
  Tensor outer{};
  std::vector<RowRun> order{};  ///< of a LoKr's rows, which its factors cannot express; empty if unchanged

  int64_t inputs() const;
  int64_t outputs() const;
  /// Puts the rows in the order of `runs`, which covers them all or is empty. Call it once.
  void reorder(const std::vector<RowRun>& runs);
};

/// The update of a module that has factors.
LowRank update_of(const io::LoraModule& module, double strength = 1);

/// A whole difference of weights [rows, inputs] in the same form, with an identity as the smaller factor.
LowRank as_low_rank(const Tensor& difference);

/// Adds an update that was not reordered to `weight`, a host f32 matrix. For layers that are small and run dense.
void merge(const LowRank& update, const Tensor& weight);

/// The rank of `join_loras(updates)`: the sum of the LoRAs' ranks, padded for the tensor cores.
int64_t joint_rank(const std::vector<LowRank>& updates);

/// One host LoRA for the sum of `updates`, for activations of `dtype`. Scales stay in f32. Empty if they are.
Lora join_loras(const std::vector<LowRank>& updates, int64_t outputs, DType dtype, ThreadPool* threads = nullptr);

/// A bound on the memory of that LoRA, if each tensor may waste `alignment` bytes.
int64_t lora_bytes(const std::vector<LowRank>& updates, int64_t outputs, DType dtype, int64_t alignment);
/// A bound on the arena's memory that it takes while it runs.
int64_t lora_scratch_bytes(const std::vector<LowRank>& updates, int64_t tokens, DType dtype);

/// The tensors of `lora`, for moving it.
std::vector<Tensor*> tensors_of(Lora& lora);

}  // namespace halfbyte::nn
