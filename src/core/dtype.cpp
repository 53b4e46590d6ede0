#include "core/dtype.h"

#include <array>
#include <cstddef>
#include <cstring>
#include <vector>

#include "core/error.h"
#include "core/scalar.h"

namespace halfbyte {
namespace {

template <class Stored, class Decode>
void load_each(const void* source, int64_t count, float* values, Decode decode) {
  for (int64_t i = 0; i < count; ++i) {
    Stored stored;
    std::memcpy(&stored, static_cast<const std::byte*>(source) + i * sizeof stored, sizeof stored);
    values[i] = decode(stored);
  }
}

template <class Stored>
void load_each(const void* source, int64_t count, float* values) {
  load_each<Stored>(source, count, values, [](Stored stored) { return static_cast<float>(stored); });
}

template <class Encode>
void store_each(const float* values, int64_t count, void* target, Encode encode) {
  for (int64_t i = 0; i < count; ++i) {
    const auto stored = encode(values[i]);
    std::memcpy(static_cast<std::byte*>(target) + i * sizeof stored, &stored, sizeof stored);
  }
}

/// Small weights are often subnormal, so the branches of `decode_f16` cannot be predicted.
const std::vector<float>& f16_values() {
  static const std::vector<float> kValues = [] {
    std::vector<float> values(1 << 16);
    for (size_t bits = 0; bits < values.size(); ++bits) values[bits] = decode_f16(static_cast<uint16_t>(bits));
    return values;
  }();
  return kValues;
}

}  // namespace

std::string_view name_of(DType dtype) {
  constexpr std::array kNames{"f32", "bf16", "f16", "f64", "i8", "u8", "i16", "i32", "i64", "e4m3", "e5m2", "e8m0"};
  return kNames.at(static_cast<size_t>(dtype));
}

void load_floats(const void* source, DType dtype, int64_t count, float* values) {
  switch (dtype) {
    case DType::f32:
      return load_each<float>(source, count, values);
    case DType::bf16:
      return load_each<uint16_t>(source, count, values, [](uint16_t bits) { return decode_bf16(bits); });
    case DType::f16:
      return load_each<uint16_t>(source, count, values,
                                 [all = f16_values().data()](uint16_t bits) { return all[bits]; });
    case DType::f64:
      return load_each<double>(source, count, values);
    case DType::i8:
      return load_each<int8_t>(source, count, values);
    case DType::u8:
      return load_each<uint8_t>(source, count, values);
    case DType::i16:
      return load_each<int16_t>(source, count, values);
    case DType::i32:
      return load_each<int32_t>(source, count, values);
    case DType::i64:
      return load_each<int64_t>(source, count, values);
    default:
      fail("cannot read ", name_of(dtype), " as plain numbers");
  }
}

void store_floats(const float* values, int64_t count, DType dtype, void* target) {
  switch (dtype) {
    case DType::f32:
      return store_each(values, count, target, [](float value) { return value; });
    case DType::bf16:
      return store_each(values, count, target, [](float value) { return encode_bf16(value); });
    case DType::f16:
      return store_each(values, count, target, [](float value) { return encode_f16(value); });
    case DType::f64:
      return store_each(values, count, target, [](float value) { return static_cast<double>(value); });
    default:
      fail("cannot store floats as ", name_of(dtype));
  }
}

}  // namespace halfbyte
