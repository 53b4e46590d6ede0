// PDD's banks of output heads, from either encoding that adapters have for them.
#pragma once

#include "models/h3/reader.h"

namespace halfbyte::io {
struct LoraModule;
}  // namespace halfbyte::io

namespace halfbyte::models::h3 {

/// Whole heads on the host, which take the place of an output layer's weight and bias. Absent when `weights` is.
struct HeadBank {
  Tensor weights{};  ///< f32 [heads, rows, cols]
  Tensor biases{};   ///< f32 [heads, rows]

  explicit operator bool() const { return static_cast<bool>(weights); }
  int64_t heads() const { return weights ? weights.rows() : 0; }
};

/// alibaba-pai's form, which holds the heads as they are.
HeadBank read_whole_heads(const std::string& path, const io::LoraModule& entry, const Module& module);

/// ComfyUI's form: factors of an update to the model's own head, padded with zeros. The first head is whole, and the
/// others are differences from it.
HeadBank read_head_differences(const std::string& path, const io::LoraModule& weight, const io::LoraModule& bias,
                               const Module& module, const Reader& model);

}  // namespace halfbyte::models::h3
