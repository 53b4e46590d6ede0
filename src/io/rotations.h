// ParoQuant's `pairs`, `theta` and `channel_scales`, which its MXFP4, MXFP6 and INT4 checkpoints store alike.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/pair_rotation.h"
#include "io/tensor_files.h"

namespace halfbyte::io {

class CheckpointWriter;

/// The names of a layer's pairs, angles and channel scales.
std::vector<std::string> rotation_tensors(std::string_view layer);
/// The layer that `tensor` would rotate, if it has one of those names.
std::optional<std::string> layer_rotated_by(std::string_view tensor);

/// The rounds of the rotation of a layer with `cols` inputs, or 0 if it has none. Refuses wrong types and shapes.
int64_t measure_rotation(const TensorFiles& files, std::string_view layer, int64_t cols);
/// Absent if the layer has none. Also refuses values that are not finite, and pairs that are no permutation.
PairRotation read_rotation(const TensorFiles& files, std::string_view layer, int64_t cols);

/// What is wrong with host `pairs`, as words to follow their name; empty if nothing is.
std::string fault_of_pairs(const Tensor& pairs);

/// Declares the tensors that `write_rotation` fills.
void plan_rotation(std::string_view layer, int64_t rounds, int64_t cols, std::vector<TensorEntry>& tensors);
void write_rotation(const CheckpointWriter& writer, std::string_view layer, const PairRotation& rotation);

}  // namespace halfbyte::io
