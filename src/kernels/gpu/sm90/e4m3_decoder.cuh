// FP4 weights in shared memory to E4M3 in registers, as the narrow operand of an MMA.
//
// A block's eight magnitudes, already scaled and rounded, come from a table; `prmt` then picks four at a time. While
// the tensor cores run, a scheduler issues only one other instruction in four or five clocks, so each one here counts.
#pragma once

#include <cuda_fp16.h>

#include "kernels/gpu/sm90/packed_stage.cuh"
#include "kernels/gpu/sm90/wgmma.cuh"

namespace halfbyte::kernels::sm90 {

constexpr int kMagnitudeRows = 512;

/// Finds, for the scales of a thread's two rows, their byte offsets in the table of magnitudes.
template <Format kFormat>
class ScaleIndex;

/// A row of the table for the top 9 bits of scale / unit as an f16.
template <>
class ScaleIndex<Format::nvfp4> {
 public:
  static constexpr int kBlock = kNvfp4Block;

  __device__ static float relative_scale(int row) { return __half2float(__ushort_as_half(row << 7)); }

  __device__ void set_units(float2 units) {
    const auto inverse = [](float power_of_two) { return from_bits(0x7F000000 - to_bits(power_of_two)); };
    const __half2 inverses = __floats2half2_rn(inverse(units.x), inverse(units.y));
    inverse_units_ = *reinterpret_cast<const uint32_t*>(&inverses);
  }

  __device__ __forceinline__ uint2 offsets(const uint8_t* scales) const {
    uint32_t relative;
    asm("{\n.reg .b32 pair;\ncvt.rn.f16x2.e4m3x2 pair, %1;\nmul.f16x2 %0, pair, %2;\n}"
        : "=r"(relative)
        : "h"(read_at<uint16_t>(scales, 0)), "r"(inverse_units_));
    return make_uint2(relative >> 4 & 0xFF8, relative >> 20 & 0xFF8);
  }

 private:
  uint32_t inverse_units_ = 0;
};

/// A row of the table for every exponent of scale / unit.
template <>
class ScaleIndex<Format::mxfp4> {
 public:
  static constexpr int kBlock = kMxBlock;

  __device__ static float relative_scale(int row) { return from_bits(min(max(row - kBias + 127, 1), 200) << 23); }

  __device__ void set_units(float2 units) {
    const auto start = [](float unit) { return (kBias - (to_bits(unit) >> 23)) * kRowBytes; };
    starts_ = start(units.x) | start(units.y) << 16;
  }

  __device__ __forceinline__ uint2 offsets(const uint8_t* scales) const {
    const uint32_t both = __byte_perm(read_at<uint16_t>(scales, 0), 0, 0x4140) * kRowBytes + starts_;
    return make_uint2(both & 0xFFFF, both >> 16);
  }

 private:
  static constexpr int kBias = kMagnitudeRows / 2;
  static constexpr uint32_t kRowBytes = sizeof(uint2);

  uint32_t starts_ = 0;  ///< one in each half
};

/// x is interleaved, so with t = lane % 4 a thread takes columns 16t to 16t + 15 of each half.
template <Format kFormat>
class E4m3Decoder {
 public:
  using Index = ScaleIndex<kFormat>;
  static constexpr int kInputBytes = 1, kSteps = 2, kBlock = Index::kBlock;
  static_assert(kStageCols == 2 * kInterleavedGroup);

  /// e4m3(magnitude * scale / unit) for the eight magnitudes.
  struct Table {
    uint2 rows[kMagnitudeRows];

    __device__ void fill(int threads) {
      for (int row = threadIdx.x; row < kMagnitudeRows; row += threads) {
        const float scale = Index::relative_scale(row);
        rows[row] = make_uint2(pack_e4m3(0 * scale, 0.5F * scale, scale, 1.5F * scale),
                               pack_e4m3(2 * scale, 3 * scale, 4 * scale, 6 * scale));
      }
    }
  };
  /// All that `decode` needs from shared memory.
  struct Fetched {
    uint2 words[kSteps];
    uint2 magnitudes[2];  ///< of each row
  };
  struct Operands {
    uint32_t steps[kSteps][4];
  };

  __device__ explicit E4m3Decoder(const ThreadRows& rows)
      : codes_offset_(rows.codes_offset(threadIdx.x % 4 * 2)),
        scales_offset_(rows.scales_offset(kBlock, threadIdx.x % 4 * 16)) {}

  /// The unscaled weight over what `decode` gives.
  __device__ static float factor(float e4m3_unit) { return e4m3_unit; }
  __device__ void set_units(float2 e4m3_units) { index_.set_units(e4m3_units); }

  template <int kTiles>
  __device__ __forceinline__ Fetched fetch(const PackedStage<kTiles>& stage, const Table& table, int half) const {
    const uint2 offsets =
        index_.offsets(stage.scales + scales_offset_ + half * (kInterleavedGroup / kBlock) * kTileRows);
    return {{read_at<uint2>(stage.codes, ThreadRows::moved(codes_offset_, 0, half)),
             read_at<uint2>(stage.codes, ThreadRows::moved(codes_offset_, 1, half))},
            {read_at<uint2>(table.rows, offsets.x), read_at<uint2>(table.rows, offsets.y)}};
  }

  __device__ __forceinline__ static Operands decode(const Fetched& fetched) {
    Operands operands;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      decode_word(fetched.words[step].x, fetched.magnitudes[0], operands.steps[step][0], operands.steps[step][2]);
      decode_word(fetched.words[step].y, fetched.magnitudes[1], operands.steps[step][1], operands.steps[step][3]);
    }
    return operands;
  }

  template <int kRows>
  __device__ __forceinline__ static void mma(Sums<float, kRows>& sums, const uint32_t (&w)[4], uint64_t x, bool adds) {
    mma_e4m3(sums, w, x, adds);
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

  int codes_offset_, scales_offset_;
  Index index_;
};

}  // namespace halfbyte::kernels::sm90
