#include "core/options.h"

#include <array>

#include "core/choice.h"

namespace halfbyte {

std::string_view name_of(Precision precision) {
  return std::array{"w4a16", "w4a8", "w4a4"}.at(static_cast<size_t>(precision));
}

std::string_view name_of(Recipe recipe) {
  return std::array{"wide", "int8-block", "int8-hadamard", "e4m3-token", "nvfp4", "mxfp4"}.at(
      static_cast<size_t>(recipe));
}

std::string_view name_of(KernelSet kernels) {
  return std::array{"best", "portable", "generic", "reference"}.at(static_cast<size_t>(kernels));
}

std::string_view name_of(AttentionMode mode) {
  return std::array{"exact", "int8", "int8-fp8"}.at(static_cast<size_t>(mode));
}

DType parse_activation_dtype(std::string_view text) { return parse_choice("dtype", text, kActivationDTypes); }
Precision parse_precision(std::string_view text) { return parse_choice("precision", text, kPrecisions); }
Recipe parse_eight_bit_recipe(std::string_view text) { return parse_choice("recipe", text, kEightBitRecipes); }
KernelSet parse_kernel_set(std::string_view text) { return parse_choice("kernel set", text, kKernelSets); }

AttentionMode parse_attention_mode(std::string_view text) {
  return text == kInt8Fp8Alias ? AttentionMode::int8_fp8 : parse_choice("attention mode", text, kAttentionModes);
}

}  // namespace halfbyte
