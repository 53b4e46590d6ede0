// The plain struct through which kernels on any device read and write `RowPages`.
#pragma once

#include "formats/codecs.h"
#include "kernels/row_pages.h"

namespace halfbyte::kernels {

/// The E8M0 byte of 2^ceil(log2(amax / 448)), with DeepSeek's floor under amax.
HB_HD uint8_t fp8_row_scale(const float* values, int count) {
  float amax = 1e-4F;
  for (int i = 0; i < count; ++i) amax = fmaxf(amax, fabsf(values[i]));
  return static_cast<uint8_t>((to_bits(amax / kE4m3Max) + 0x7FFFFFU) >> 23);
}

struct PagesView {
  uint8_t* data = nullptr;
  int64_t page_stride_bytes = 0;
  int rows = 0;
  int page_rows = 1;
  int width = 0;
  int fp8_width = 0;  ///< the leading values that are E4M3
  int value_bytes = 0;
  int scale_bytes = 0;
  RowEncoding encoding = RowEncoding::f32;

  PagesView() = default;
  PagesView(const RowPages& source)
      : data(source.pages.data<uint8_t>()),
        page_stride_bytes(source.pages.row_stride()),
        rows(static_cast<int>(source.rows())),
        page_rows(static_cast<int>(source.page_rows)),
        width(source.format.width),
        value_bytes(source.format.value_bytes()),
        scale_bytes(source.format.scale_bytes()),
        encoding(source.format.encoding) {
    if (encoding == RowEncoding::fp8_blocks) fp8_width = width - source.format.rope_dim;
    if (encoding == RowEncoding::fp8_whole) fp8_width = width;
  }

  HB_HD uint8_t* values(int row) const {
    if (page_rows == 1) return data + row * page_stride_bytes;
    return data + row / page_rows * page_stride_bytes + int64_t{row % page_rows} * value_bytes;
  }
  HB_HD uint8_t* scales(int row) const {
    return data + row / page_rows * page_stride_bytes + int64_t{page_rows} * value_bytes +
           int64_t{row % page_rows} * scale_bytes;
  }

  HB_HD float load(int row, int col) const {
    const uint8_t* bytes = values(row);
    if (encoding == RowEncoding::f32) return reinterpret_cast<const float*>(bytes)[col];
    if (col >= fp8_width) return decode_bf16(reinterpret_cast<const uint16_t*>(bytes + fp8_width)[col - fp8_width]);
    const float scale = encoding == RowEncoding::fp8_whole ? *reinterpret_cast<const float*>(scales(row))
                                                           : decode_e8m0(scales(row)[col / kFp8RowBlock]);
    return decode_e4m3(bytes[col]) * scale;
  }

  /// Stores `whole_row[col]`, and its scale if it is the first value under one.
  HB_HD void store(int row, int col, const float* whole_row) const {
    uint8_t* bytes = values(row);
    if (encoding == RowEncoding::f32) {
      reinterpret_cast<float*>(bytes)[col] = whole_row[col];
    } else if (col >= fp8_width) {
      reinterpret_cast<uint16_t*>(bytes + fp8_width)[col - fp8_width] = encode_bf16(whole_row[col]);
    } else {
      const bool is_whole = encoding == RowEncoding::fp8_whole;
      const int block = is_whole ? width : kFp8RowBlock;
      const int first = col / block * block;
      const uint8_t scale = fp8_row_scale(whole_row + first, first + block < fp8_width ? block : fp8_width - first);
      bytes[col] = encode_e4m3(whole_row[col] / decode_e8m0(scale));
      if (col == first && is_whole) *reinterpret_cast<float*>(scales(row)) = decode_e8m0(scale);
      if (col == first && !is_whole) scales(row)[col / block] = scale;
    }
  }

  /// Byte `index` of a row, counting its values and then its scales.
  HB_HD uint8_t& byte(int row, int index) const {
    return index < value_bytes ? values(row)[index] : scales(row)[index - value_bytes];
  }
};

}  // namespace halfbyte::kernels
