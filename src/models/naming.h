// What names tell by the conventions of Hugging Face checkpoints, whatever the family. `convert` and the PyTorch bridge
// rely on them for models that cannot run natively.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "nn/tensor_table.h"

namespace halfbyte::models {

/// Routers, modulation, vision towers and draft heads are `dense`. Nothing for a matrix outside the numbered blocks
/// that has no special role.
std::optional<nn::TensorRole> role_by_name(std::string_view layer);
/// The same text for layers that runtimes join into one matrix under one global scale, such as q, k and v.
std::string group_by_name(std::string_view layer);
/// The first number in the name.
std::optional<int64_t> block_of(std::string_view name);

/// What stands before "embed_tokens" and "layers.N." in the text model's names. Part of a model is enough.
std::string text_root(const io::Checkpoint& checkpoint);
/// "lm_head", which a multimodal model may keep under its text model.
std::string head_name(const io::Checkpoint& checkpoint);
/// True for a tensor that a run on text may leave unread.
bool is_unused_by_text(std::string_view name);

/// MLX saves a delta net's filters as [channels, taps, 1], and then the model's norms with their offset of 1 already
/// added. As in MLX, the filters' shape tells.
bool has_mlx_norms(const io::Checkpoint& checkpoint);
/// The shape under which the checkpoint holds the elements that transformers gives `shape`.
Shape stored_shape(const io::Checkpoint& checkpoint, std::string_view name, Shape shape);

}  // namespace halfbyte::models
