#pragma once

#include <cstdint>
#include <initializer_list>
#include <string_view>

namespace halfbyte::io {

/// Whose conventions a checkpoint follows. `plain` has no quantised layer.
enum class Dialect : uint8_t { plain, modelopt, compressed_tensors, comfy, quark, gpt_oss, deepseek, paroquant, mlx };

/// The byte order of NVFP4 layers stored as `weight`, `weight_scale` and `weight_scale_2`, which names and shapes
/// often cannot tell.
enum class Layout : uint8_t {
  automatic,          ///< from the file's markers and configs; refused if they do not settle it
  modelopt,           ///< even column in the low nibble, row-major scales
  comfy,              ///< even column in the high nibble, swizzled scales
  modelopt_swizzled,  ///< low nibble, swizzled scales
  modelopt_swapped,   ///< high nibble, row-major scales
};

/// How the rows of a fused QKV weight run: [q; k; v], or q, k and v of each head in turn.
enum class QkvOrder : uint8_t { banded, interleaved };

inline constexpr auto kWritableDialects = {Dialect::modelopt, Dialect::compressed_tensors, Dialect::comfy,
                                           Dialect::quark};
inline constexpr auto kLayouts = {Layout::automatic, Layout::modelopt, Layout::comfy, Layout::modelopt_swizzled,
                                  Layout::modelopt_swapped};
inline constexpr auto kQkvOrders = {QkvOrder::banded, QkvOrder::interleaved};

std::string_view name_of(Dialect dialect);
std::string_view name_of(Layout layout);
std::string_view name_of(QkvOrder order);

/// Each takes the names of its list above.
Dialect parse_dialect(std::string_view text);
Layout parse_layout(std::string_view text);
QkvOrder parse_qkv_order(std::string_view text);

/// Whether a folder must hold every shard that its index names. With `some`, a block or layer that has a tensor in an
/// absent shard is left out whole.
enum class Shards : bool { all, some };

}  // namespace halfbyte::io
