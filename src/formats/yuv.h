#pragma once

#include "core/tensor.h"

namespace halfbyte {

/// Which weights make luma: those of standard definition, or of high definition.
enum class YuvMatrix : uint8_t { bt601, bt709 };

/// A frame as video encoders take it: u8 [height * 3 / 2, width], which is the Y plane and then the U and V planes at
/// half the size, in the limited range. Each chroma sample is the mean of four pixels.
/// rgb: u8 [height, width, 3] on the host, with even sides
Tensor to_yuv420(const Tensor& rgb, YuvMatrix matrix);

}  // namespace halfbyte
