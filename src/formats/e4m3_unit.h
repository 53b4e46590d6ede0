#pragma once

#include "formats/matrix_view.h"

namespace halfbyte {

/// A row's entry in `QuantMatrix::e4m3_units`, from its largest block scale without the sign.
/// A code is at most 6 and an E4M3 scale's significand at most 1.875: 6 * 64 and 6 * 1.875 * 32 stay under 448.
HB_HD float e4m3_unit(Format format, uint8_t largest_scale) {
  if (format == Format::mxfp4) {
    const int exponent = (largest_scale < 254 ? largest_scale : 254) - 127 - 6;
    return ldexpf(1.0F, exponent > -126 ? exponent : -126);
  }
  if (largest_scale == 0 || is_nan_e4m3(largest_scale)) return 1;
  return ldexpf(1.0F, ilogbf(decode_e4m3(largest_scale)) - 5);
}

}  // namespace halfbyte
