// FP4 weights in shared memory to E4M3 in registers, as the narrow operand of an MMA.
//
// A block's eight magnitudes, already scaled and rounded, come from a table; `prmt` then picks four at a time.
#pragma once

#include <cuda_fp16.h>

#include "formats/matrix_view.h"
#include "kernels/gpu/sm90/pipeline.cuh"

namespace halfbyte::kernels::sm90 {

/// One stage's columns of `kTiles` tiles, as TMA lays them down. MXFP4's scales fill the first half of their array.
template <int kTiles>
struct PackedStage {
  Box<kBoxBytes / kCodesPerWord> codes[kTiles];
  uint8_t scales[kTiles * kTileRows * kBoxBytes / kNvfp4Block];
};

/// e4m3(magnitude * scale / unit) for the eight magnitudes. NVFP4 finds a row by the top 9 bits of scale / unit as an
/// f16, and MXFP4 by its exponent plus `kExponentBias`.
struct MagnitudeTable {
  static constexpr int kRows = 512;
  static constexpr int kExponentBias = 15;

  uint2 rows[kRows];

  __device__ void fill(bool is_nvfp4, int threads) {
    for (int row = threadIdx.x; row < kRows; row += threads) {
      const float scale =
          is_nvfp4 ? __half2float(__ushort_as_half(row << 7)) : from_bits((row % 32 + 127 - kExponentBias) << 23);
      rows[row] = make_uint2(pack_e4m3(0 * scale, 0.5F * scale, scale, 1.5F * scale),
                             pack_e4m3(2 * scale, 3 * scale, 4 * scale, 6 * scale));
    }
  }
};

/// The operands of two MMAs: `kInterleavedGroup` columns of a warp's 16 rows.
struct E4m3Operands {
  uint32_t steps[2][4];
};

/// With g = lane / 4 and t = lane % 4, a thread decodes rows 2g and 2g + 1 of its warp's 16, which the MMA takes for
/// g and g + 8, at columns 16t to 16t + 15 of each 64.
class E4m3Decoder {
 public:
  __device__ E4m3Decoder(bool is_nvfp4, int warp) : is_nvfp4_(is_nvfp4) {
    const int t = threadIdx.x % 4, tile = warp / 2, row = warp % 2 * 16 + threadIdx.x % kWarpSize / 4 * 2;
    codes_offset_ = (tile * kBoxBytes / kCodesPerWord + 2 * t) * kBoxBytes + (row / 4 ^ 2 * t) * 16 + row % 4 * 4;
    scales_offset_ = (is_nvfp4 ? tile * 8 + t : tile * 4 + t / 2) * kTileRows + row;
  }

  /// Takes the `e4m3_units` of the thread's two rows.
  __device__ void set_units(float2 units) {
    const auto addend = [](float unit) { return MagnitudeTable::kExponentBias - (to_bits(unit) >> 23); };
    const __half2 inverses =
        __floats2half2_rn(from_bits(0x7F000000 - to_bits(units.x)), from_bits(0x7F000000 - to_bits(units.y)));
    units_ = is_nvfp4_ ? *reinterpret_cast<const uint32_t*>(&inverses)
                       : __byte_perm(addend(units.x), addend(units.y), 0x5410);
  }

  template <int kTiles>
  __device__ __forceinline__ E4m3Operands decode(const PackedStage<kTiles>& stage, const MagnitudeTable& table,
                                                 int half) const {
    const uint32_t rows = table_rows(
        *reinterpret_cast<const uint16_t*>(stage.scales + scales_offset_ + half * (is_nvfp4_ ? 4 : 2) * kTileRows));
    const auto magnitudes = [&](uint32_t offset) {
      return *reinterpret_cast<const uint2*>(reinterpret_cast<const char*>(table.rows) + (offset & 0xFF8));
    };
    const uint2 first = magnitudes(rows >> 4), second = magnitudes(rows >> 20);
    E4m3Operands operands;
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      // The next word lies one row of the box further on, where the swizzle differs in its lowest bit.
      const int offset = (codes_offset_ ^ step * (kBoxBytes + 16)) + half * 8 * kBoxBytes;
      const uint2 words = *reinterpret_cast<const uint2*>(reinterpret_cast<const char*>(stage.codes) + offset);
      decode_word(words.x, first, operands.steps[step][0], operands.steps[step][2]);
      decode_word(words.y, second, operands.steps[step][1], operands.steps[step][3]);
    }
    return operands;
  }

 private:
  /// `__byte_perm` without its masking of the selector.
  __device__ __forceinline__ static uint32_t pick(uint2 bytes, uint32_t selector) {
    asm("prmt.b32 %0, %1, %2, %0;" : "+r"(selector) : "r"(bytes.x), "r"(bytes.y));
    return selector;
  }

  __device__ __forceinline__ static void decode_word(uint32_t word, uint2 magnitudes, uint32_t& low, uint32_t& high) {
    constexpr uint32_t kSigns = 0x80808080;
    const uint32_t sizes = word & 0x77777777;
    low = pick(magnitudes, sizes) ^ (__byte_perm(word << 4, word, 0x5140) & kSigns);
    high = pick(magnitudes, sizes >> 16) ^ (__byte_perm(word << 4, word, 0x7362) & kSigns);
  }

  /// For two scale bytes, their rows of the table in the top 9 bits of each half.
  __device__ __forceinline__ uint32_t table_rows(uint16_t scales) const {
    if (!is_nvfp4_) return __viaddmin_s16x2_relu(__byte_perm(scales, 0, 0x4140), units_, 0x001F001F) << 7;
    uint32_t relative;
    asm("{\n.reg .b32 pair;\ncvt.rn.f16x2.e4m3x2 pair, %1;\nmul.f16x2 %0, pair, %2;\n}"
        : "=r"(relative)
        : "h"(scales), "r"(units_));
    return relative;
  }

  bool is_nvfp4_;
  int codes_offset_, scales_offset_;
  uint32_t units_ = 0;
};

}  // namespace halfbyte::kernels::sm90
