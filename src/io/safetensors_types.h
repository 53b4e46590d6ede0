#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "core/dtype.h"

namespace halfbyte::io {

struct FileType {
  std::string_view name;
  int bits;
  std::optional<DType> dtype;
};

/// In the order that the safetensors library writes them: wide types first, so that every tensor is aligned.
inline constexpr std::array<FileType, 22> kFileTypes{{
    {"U64", 64, {}},
    {"I64", 64, DType::i64},
    {"F64", 64, DType::f64},
    {"C64", 64, {}},
    {"F32", 32, DType::f32},
    {"U32", 32, {}},
    {"I32", 32, DType::i32},
    {"BF16", 16, DType::bf16},
    {"F16", 16, DType::f16},
    {"U16", 16, {}},
    {"I16", 16, DType::i16},
    {"F8_E5M2FNUZ", 8, {}},
    {"F8_E4M3FNUZ", 8, {}},
    {"F8_E8M0", 8, DType::e8m0},
    {"F8_E4M3", 8, DType::e4m3},
    {"F8_E5M2", 8, DType::e5m2},
    {"I8", 8, DType::i8},
    {"U8", 8, DType::u8},
    {"F6_E3M2", 6, {}},
    {"F6_E2M3", 6, {}},
    {"F4", 4, DType::u8},
    {"BOOL", 8, DType::u8},
}};

/// Null for a name that the format does not have.
constexpr const FileType* find_file_type(std::string_view name) {
  for (const FileType& type : kFileTypes) {
    if (type.name == name) return &type;
  }
  return nullptr;
}

}  // namespace halfbyte::io
