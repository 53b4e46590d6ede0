#pragma once

#include <cstdint>
#include <string_view>

namespace halfbyte {

/// Element types. FP4 codes are packed into `u8`; `formats/` gives them, and the 8-bit floats, their values.
enum class DType : uint8_t { f32, bf16, f16, f64, i8, u8, i16, i32, i64, e4m3, e5m2, e8m0 };

constexpr int64_t element_bytes(DType dtype) {
  switch (dtype) {
    case DType::f64:
    case DType::i64:
      return 8;
    case DType::f32:
    case DType::i32:
      return 4;
    case DType::bf16:
    case DType::f16:
    case DType::i16:
      return 2;
    default:
      return 1;
  }
}

std::string_view name_of(DType dtype);

/// Reads `count` elements of any type but the 8-bit floats as f32. `source` need not be aligned.
void load_floats(const void* source, DType dtype, int64_t count, float* values);

/// Writes `count` values as f32, bf16, f16 or f64, rounded to nearest with ties to even.
void store_floats(const float* values, int64_t count, DType dtype, void* target);

}  // namespace halfbyte
