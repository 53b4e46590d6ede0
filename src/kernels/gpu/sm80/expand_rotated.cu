// FP4 weights to rotated int8, with the rotation on tensor cores. Every call of a layer pays for it, so at a few
// thousand rows it decides whether 4-bit weights keep up with resident 8-bit ones.
//
// A group of 256 is a 16 x 16 matrix X whose rows are scale blocks, and its rotation is H (s X) H for the Hadamard
// matrix H of 16 and the block scales s. X H is exact in bf16 and so is H s, so two rounds of MMAs round nothing.
// A block takes 8 rows, and goes through them twice: once for their largest values and once for their codes.
#include "kernels/gpu/launch.h"
#include "kernels/gpu/reduce.cuh"
#include "kernels/gpu/sm80/ptx.cuh"
#include "kernels/gpu/sm80/sm80.h"
#include "kernels/gpu/weights.cuh"

namespace halfbyte::kernels {
namespace {

constexpr int kWarpRows = 4;  // one 16-byte load of a tile
constexpr int kBlockRows = 2 * kWarpRows;
constexpr int kWarpsAlongRow = 4;
constexpr int kThreads = kBlockRows / kWarpRows * kWarpsAlongRow * kWarpSize;
constexpr float kNorm = 1.0F / 16;

struct RotateArgs {
  MatrixView w;
  Rows codes;
  float* scales;
};

/// The sign bits of H[row][first] and H[row][second], placed as in a pair of bf16.
__device__ uint32_t hadamard_signs(int row, int first, int second) {
  // H[i][j] depends on i ^ j alone: it is negative where exactly one of that number's two base-4 digits is 3.
  constexpr uint32_t kIsNegative = 0x7888;
  return (kIsNegative >> (row ^ first) & 1) << 15 | kIsNegative >> (row ^ second) << 31;
}

/// `rotated[half]` are a thread's columns of block g + 8 * half.
using Rotated = float[2][4];

/// A warp's four rows. With g = lane / 4 and t = lane % 4, a thread decodes four codes each of blocks g and g + 8, and
/// ends with columns 4t to 4t + 3 of the same two blocks.
template <Format kFormat>
class WarpRotation {
 public:
  __device__ WarpRotation(const MatrixView& w, int64_t first_row)
      : g_(threadIdx.x % kWarpSize / 4),
        t_(threadIdx.x % 4),
        cols_(static_cast<int>(w.cols)),
        words_(static_cast<const uint32_t*>(w.codes) +
               w.word_index(first_row, g_ * kNvfp4Block + t_ / 2 * kCodesPerWord)),
        scales_(static_cast<const uint8_t*>(w.block_scales) +
                w.fp4_scale_index(first_row, 2 * t_ * kNvfp4Block / kBlock)) {
    constexpr uint32_t kOnes = 0x3F803F80;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // H's columns follow the order in which codes decode, and its rows the order in which results are stored.
      const int code = t_ / 2 * 8 + t_ % 2 * 2 + i / 2;
      within_blocks_[i] = kOnes | hadamard_signs(g_ / 2 * 4 + i % 2 * 2 + g_ % 2, code, code + 4);
      across_signs_[i] = hadamard_signs(g_ + i % 2 * 8, 2 * t_ + i / 2 * 8, 2 * t_ + i / 2 * 8 + 1);
    }
  }

  /// Calls `use(group, row, rotated)` for each of the four rows, in this warp's share of the groups.
  template <class Use>
  __device__ __forceinline__ void for_each_group(int first_group, Use use) const {
    Stored next = load(first_group);
#pragma unroll 1
    for (int group = first_group; group * kHadamardGroup < cols_; group += kWarpsAlongRow) {
      const Stored stored = next;
      next = load(group + kWarpsAlongRow);
      rotate(stored, [&](int row, const Rotated& rotated) { use(group, row, rotated); });
    }
  }

 private:
  static constexpr int kBlock = kFormat == Format::nvfp4 ? kNvfp4Block : kMxBlock;

  /// The thread's codes, and the scales of blocks 2t, 2t + 1, 2t + 8 and 2t + 9, for all four rows.
  struct Stored {
    uint32_t words[2][kWarpRows];
    uint32_t scales[4];
  };

  __device__ __forceinline__ Stored load(int group) const {
    const int blocks_left = cols_ / kNvfp4Block - group * (kHadamardGroup / kNvfp4Block);
    const uint32_t* words = words_ + group * (kHadamardGroup / kCodesPerWord * kTileRows);
    const uint8_t* scales = scales_ + group * (kHadamardGroup / kBlock * kTileRows);
    Stored stored;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto* address =
          reinterpret_cast<const uint4*>(words + half * (kHadamardGroup / 2 / kCodesPerWord * kTileRows));
      const uint4 four = g_ + 8 * half < blocks_left ? *address : uint4{};
      stored.words[half][0] = four.x, stored.words[half][1] = four.y, stored.words[half][2] = four.z,
      stored.words[half][3] = four.w;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int block = i % 2 + i / 2 * 8;
      stored.scales[i] = 2 * t_ + block < blocks_left
                             ? *reinterpret_cast<const uint32_t*>(scales + block * kNvfp4Block / kBlock * kTileRows)
                             : 0;
    }
    return stored;
  }

  template <class Use>
  __device__ __forceinline__ void rotate(const Stored& stored, Use use) const {
    const auto& [words, scales] = stored;
#pragma unroll
    for (int row = 0; row < kWarpRows; ++row) {
      float within[2][4] = {}, across[2][4] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t word = words[half][row] >> t_ % 2 * 8;
        mma_bf16(within[half], within_blocks_, decode_pair(word, 0), decode_pair(word, 1));
      }
      const uint32_t low = scale_pair(scales[0], scales[1], row), high = scale_pair(scales[2], scales[3], row);
      const uint32_t scaled[] = {low ^ across_signs_[0], low ^ across_signs_[1], high ^ across_signs_[2],
                                 high ^ across_signs_[3]};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        mma_bf16(across[i], scaled, pack_bf16(within[0][2 * i], within[0][2 * i + 1]),
                 pack_bf16(within[1][2 * i], within[1][2 * i + 1]));
      }
      const Rotated rotated = {{across[0][0], across[0][1], across[1][0], across[1][1]},
                               {across[0][2], across[0][3], across[1][2], across[1][3]}};
      use(row, rotated);
    }
  }

  __device__ static uint32_t decode_pair(uint32_t word, int index) {
    return multiply_bf16_pairs(spread_e2m1_pair(word, index), bf16_pair_of_power(126));
  }

  /// Byte `row` of each word.
  __device__ static uint32_t scale_pair(uint32_t first, uint32_t second, int row) {
    const uint32_t bytes = __byte_perm(first, second, row | (4 + row) << 4);
    return kFormat == Format::nvfp4 ? decode_e4m3_pair(bytes, 0) : decode_e8m0_pair(bytes, 0);
  }

  int g_, t_, cols_;
  const uint32_t* words_;
  const uint8_t* scales_;
  uint32_t within_blocks_[4];
  uint32_t across_signs_[4];
};

template <Format kFormat>
__global__ void __launch_bounds__(kThreads, 3) rotate_weights(const __grid_constant__ RotateArgs args) {
  __shared__ float warp_amax[kBlockRows][kWarpsAlongRow];
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int first = warp % 2 * kWarpRows;
  const int64_t first_row = int64_t{blockIdx.x} * kBlockRows + first;
  const WarpRotation<kFormat> rotation(args.w, first_row);

  float amax[kWarpRows] = {};
  rotation.for_each_group(warp / 2, [&](int /*group*/, int row, const Rotated& rotated) {
#pragma unroll
    for (int i = 0; i < 8; ++i) amax[row] = device_grow_amax(amax[row], rotated[i / 4][i % 4]);
  });
#pragma unroll
  for (int row = 0; row < kWarpRows; ++row) {
    amax[row] = reduce_lanes<Amax>(amax[row]);
    if (lane == 0) warp_amax[first + row][warp / 2] = amax[row];
  }
  __syncthreads();
  await_earlier_kernels();
  Int8Scale scales[] = {Int8Scale(0), Int8Scale(0), Int8Scale(0), Int8Scale(0)};
#pragma unroll
  for (int row = 0; row < kWarpRows; ++row) {
    scales[row] = Int8Scale(reduce_lanes<Amax>(warp_amax[first + row][lane % kWarpsAlongRow], kWarpsAlongRow) * kNorm);
    scales[row].inverse *= kNorm;
    if (warp < 2 && lane == 0 && first_row + row < args.w.rows)
      args.scales[first_row + row] = scales[row].scale * args.w.global_scales[first_row + row];
  }

  // The codes have whole blocks of rows, so no store needs a guard.
  uint32_t* targets[kWarpRows];
#pragma unroll
  for (int row = 0; row < kWarpRows; ++row) targets[row] = args.codes.at<uint32_t>(first_row + row, lane);
  rotation.for_each_group(warp / 2, [&](int group, int row, const Rotated& rotated) {
    const Int8Scale& scale = scales[row];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float(&four)[4] = rotated[half];
      targets[row][(2 * group + half) * kWarpSize] =
          pack_low_bytes(scale.encode(four[0]), scale.encode(four[1]), scale.encode(four[2]), scale.encode(four[3]));
    }
  });
}

}  // namespace

DenseOperand Sm80::expand(Context& ctx, const QuantMatrix& w, Recipe recipe, DType operand) const {
  if (recipe != Recipe::int8_hadamard || !is_fp4(w.format)) return Generic::expand(ctx, w, recipe, operand);
  const Tensor codes = ctx.empty({round_up(w.rows, kBlockRows), padded_cols(recipe, w.cols)}, DType::i8);
  DenseOperand expanded{codes.slice_rows(0, w.rows), ctx.empty({w.rows}, DType::f32)};
  launch(ctx, w.format == Format::nvfp4 ? rotate_weights<Format::nvfp4> : rotate_weights<Format::mxfp4>,
         {.blocks_x = codes.rows() / kBlockRows, .threads = kThreads},
         RotateArgs{w.view(), codes, expanded.scales.data<float>()});
  return expanded;
}

}  // namespace halfbyte::kernels
