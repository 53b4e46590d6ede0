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

DType parse_activation_dtype(std::string_view text) { return parse_choice("dtype", text, {DType::f32, DType::bf16}); }

Precision parse_precision(std::string_view text) {
  return parse_choice("precision", text, {Precision::w4a16, Precision::w4a8, Precision::w4a4});
}

Recipe parse_eight_bit_recipe(std::string_view text) {
  return parse_choice("recipe", text, {Recipe::int8_block, Recipe::int8_hadamard, Recipe::e4m3_token});
}

KernelSet parse_kernel_set(std::string_view text) {
  return parse_choice("kernel set", text,
                      {KernelSet::best, KernelSet::portable, KernelSet::generic, KernelSet::reference});
}

AttentionMode parse_attention_mode(std::string_view text) {
  if (text == "sage2") return AttentionMode::int8_fp8;
  return parse_choice("attention mode", text, {AttentionMode::exact, AttentionMode::int8, AttentionMode::int8_fp8});
}

}  // namespace halfbyte
