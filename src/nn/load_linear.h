#pragma once

#include <optional>
#include <string>
#include <vector>

#include "io/checkpoint.h"
#include "nn/linear.h"

namespace halfbyte::nn {

/// A layer of a checkpoint, with the number of outputs that the model expects of it.
struct StoredPart {
  std::string name;
  int64_t rows;
};

/// `parts`, which read the same `cols` inputs, as one matrix in the context's arena. Their bytes go to the device as
/// they lie in the file, and are joined and repacked there. Nothing if they need more than that, such as cutting off
/// padding, or if `Checkpoint::linear` might refuse them. FP4 tensors are not counted as used.
std::optional<LinearWeights> read_to_device(Context& ctx, const io::Checkpoint& checkpoint,
                                            const std::vector<StoredPart>& parts, int64_t cols);

/// One matrix by the quickest way to the context's device: in its arena, or else on the host.
QuantMatrix read_matrix(Context& ctx, const io::Checkpoint& checkpoint, const StoredPart& part, int64_t cols);

/// The layer, ready to run, by the quickest way for the context's device. On a GPU it is in the arena.
Linear load_linear(Context& ctx, const io::Checkpoint& checkpoint, const std::vector<StoredPart>& parts, int64_t cols);

}  // namespace halfbyte::nn
