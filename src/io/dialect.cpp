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

std::string_view name_of(QkvOrder order) { return order == QkvOrder::banded ? "banded" : "interleaved"; }

Dialect parse_dialect(std::string_view text) { return parse_choice("dialect", text, kWritableDialects); }
Layout parse_layout(std::string_view text) { return parse_choice("layout", text, kLayouts); }
QkvOrder parse_qkv_order(std::string_view text) { return parse_choice("QKV order", text, kQkvOrders); }

}  // namespace halfbyte::io
