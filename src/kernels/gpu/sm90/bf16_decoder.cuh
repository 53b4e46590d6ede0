// FP4 weights in shared memory to bf16 in registers, exactly, as the narrow operand of an MMA.
#pragma once

#include "kernels/gpu/sm80/fp4_decoder.cuh"
#include "kernels/gpu/sm90/packed_stage.cuh"
#include "kernels/gpu/sm90/wgmma.cuh"

namespace halfbyte::kernels::sm90 {

/// x keeps its own order, so with t = lane % 4 a thread takes byte t of every word of its two rows.
template <Format kFormat>
class Bf16Decoder {
 public:
  using Scaling = Decoder<kFormat>;
  static constexpr int kInputBytes = 2, kSteps = 4, kBlock = Scaling::kBlock, kBlocks = kStageCols / 2 / kBlock;

  struct Table {
    __device__ void fill(int /*threads*/) {}
  };
  struct Fetched {
    uint2 words[2 * kSteps];
    uint32_t scales[kBlocks];
  };
  struct Operands {
    uint32_t steps[kSteps][4];
  };

  __device__ explicit Bf16Decoder(const ThreadRows& rows)
      : codes_offset_(rows.codes_offset(0)),
        scales_offset_(rows.scales_offset(kBlock, 0)),
        byte_(0x4440 + threadIdx.x % 4) {}

  __device__ static float factor(float /*e4m3_unit*/) { return Scaling::kFactor; }
  __device__ void set_units(float2 /*e4m3_units*/) {}

  template <int kTiles>
  __device__ __forceinline__ Fetched fetch(const PackedStage<kTiles>& stage, const Table& /*table*/, int half) const {
    Fetched fetched;
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i)
      fetched.words[i] = read_at<uint2>(stage.codes, ThreadRows::moved(codes_offset_, i, half));
#pragma unroll
    for (int i = 0; i < kBlocks; ++i)
      fetched.scales[i] = read_at<uint16_t>(stage.scales, scales_offset_ + (half * kBlocks + i) * kTileRows);
    return fetched;
  }

  __device__ __forceinline__ Operands decode(const Fetched& fetched) const {
    Operands operands;
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const Pair scales = Scaling::scales(fetched.scales[i * kCodesPerWord / kBlock], 0);
      operands.steps[i / 2][i % 2 * 2] = as_bits(Scaling::weights(spread(fetched.words[i].x), __low2bfloat162(scales)));
      operands.steps[i / 2][i % 2 * 2 + 1] =
          as_bits(Scaling::weights(spread(fetched.words[i].y), __high2bfloat162(scales)));
    }
    return operands;
  }

  template <int kRows>
  __device__ __forceinline__ static void mma(Sums<float, kRows>& sums, const uint32_t (&w)[4], uint64_t x, bool adds) {
    mma_bf16(sums, w, x, adds);
  }

 private:
  /// As `spread_e2m1_pair`, for the two codes of the thread's byte: one product places the sizes, another the signs.
  __device__ __forceinline__ uint32_t spread(uint32_t word) const {
    const uint32_t byte = __byte_perm(word, 0, byte_);
    return (byte * 0x00040040U & 0x01C001C0U) | (byte * 0x01001000U & 0x80008000U);
  }

  int codes_offset_, scales_offset_;
  uint32_t byte_;
};

}  // namespace halfbyte::kernels::sm90
