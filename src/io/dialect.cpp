#include "io/dialect.h"

#include <array>

#include "core/choice.h"

namespace halfbyte::io {

std::string_view name_of(Dialect dialect) {
  constexpr std::array kNames{"plain",   "modelopt", "compressed-tensors", "comfy", "quark",
                              "gpt-oss", "deepseek", "paroquant",          "mlx"};
  return kNames.at(static_cast<size_t>(dialect));
}

std::string_view name_of(Layout layout) {
  constexpr std::array kNames{"auto", "modelopt", "comfy", "modelopt-swizzled", "modelopt-swapped"};
  return kNames.at(static_cast<size_t>(layout));
}

Dialect parse_dialect(std::string_view text) {
  return parse_choice("dialect", text,
                      {Dialect::modelopt, Dialect::compressed_tensors, Dialect::comfy, Dialect::quark});
}

Layout parse_layout(std::string_view text) {
  return parse_choice(
      "layout", text,
      {Layout::automatic, Layout::modelopt, Layout::comfy, Layout::modelopt_swizzled, Layout::modelopt_swapped});
}

}  // namespace halfbyte::io
