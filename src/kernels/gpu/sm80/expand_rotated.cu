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
  int groups;
};

/// The sign bits of H[row][first] and H[row][second], placed as in a pair of bf16.
__device__ uint32_t hadamard_signs(int row, int first, int second) {
  const auto is_negative = [row](int col) { return uint32_t{(row / 4 + col / 4 == 3) != (row % 4 + col % 4 == 3)}; };
  return is_negative(first) << 15 | is_negative(second) << 31;
}

/// A warp's four rows. With g = lane / 4 and t = lane % 4, a thread decodes four codes each of blocks g and g + 8, and
/// ends with columns 4t to 4t + 3 of the same two blocks.
class WarpRotation {
 public:
  /// `rotated[half]` are a thread's columns of block g + 8 * half.
  using Rotated = float[2][4];

  __device__ WarpRotation(const MatrixView& w, int64_t first_row)
      : w_(w), first_row_(first_row), g_(threadIdx.x % kWarpSize / 4), t_(threadIdx.x % 4) {
    constexpr uint32_t kOnes = 0x3F803F80;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // H's columns follow the order in which codes decode, and its rows the order in which results are stored.
      const int code = t_ / 2 * 8 + t_ % 2 * 2 + i / 2;
      within_blocks_[i] = kOnes | hadamard_signs(g_ / 2 * 4 + i % 2 * 2 + g_ % 2, code, code + 4);
      across_signs_[i] = hadamard_signs(g_ + i % 2 * 8, 2 * t_ + i / 2 * 8, 2 * t_ + i / 2 * 8 + 1);
    }
  }

  /// Calls `use(row, rotated)` for each of the four rows.
  template <class Use>
  __device__ __forceinline__ void rotate(int group, Use use) const {
    const int first_col = group * kHadamardGroup;
    uint32_t words[2][kWarpRows], scales[4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int col = first_col + (g_ + 8 * half) * kNvfp4Block + t_ / 2 * kCodesPerWord;
      const auto* address =
          reinterpret_cast<const uint4*>(static_cast<const uint32_t*>(w_.codes) + w_.word_index(first_row_, col));
      const uint4 four = col < w_.cols ? *address : uint4{};
      words[half][0] = four.x, words[half][1] = four.y, words[half][2] = four.z, words[half][3] = four.w;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int col = first_col + (2 * t_ + i % 2 + i / 2 * 8) * kNvfp4Block;
      const int64_t index =
          w_.fp4_scale_index(first_row_, w_.format == Format::nvfp4 ? col / kNvfp4Block : col / kMxBlock);
      scales[i] =
          col < w_.cols ? *reinterpret_cast<const uint32_t*>(static_cast<const uint8_t*>(w_.block_scales) + index) : 0;
    }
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

 private:
  __device__ static uint32_t decode_pair(uint32_t word, int index) {
    return multiply_bf16_pairs(spread_e2m1_pair(word, index), bf16_pair_of_power(126));
  }

  /// Byte `row` of each word.
  __device__ uint32_t scale_pair(uint32_t first, uint32_t second, int row) const {
    const uint32_t bytes = __byte_perm(first, second, row | (4 + row) << 4);
    return w_.format == Format::nvfp4 ? decode_e4m3_pair(bytes, 0) : decode_e8m0_pair(bytes, 0);
  }

  const MatrixView& w_;
  int64_t first_row_;
  int g_, t_;
  uint32_t within_blocks_[4];
  uint32_t across_signs_[4];
};

__global__ void __launch_bounds__(kThreads, 3) rotate_weights(const __grid_constant__ RotateArgs args) {
  __shared__ float warp_amax[kBlockRows][kWarpsAlongRow];
  await_earlier_kernels();
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int first = warp % 2 * kWarpRows;
  const int64_t first_row = int64_t{blockIdx.x} * kBlockRows + first;
  const WarpRotation rotation(args.w, first_row);

  float amax[kWarpRows] = {};
  for (int group = warp / 2; group < args.groups; group += kWarpsAlongRow) {
    rotation.rotate(group, [&](int row, const WarpRotation::Rotated& rotated) {
#pragma unroll
      for (int i = 0; i < 8; ++i) amax[row] = device_grow_amax(amax[row], rotated[i / 4][i % 4]);
    });
  }
#pragma unroll
  for (int row = 0; row < kWarpRows; ++row) {
    amax[row] = reduce_lanes<Amax>(amax[row]);
    if (lane == 0) warp_amax[first + row][warp / 2] = amax[row];
  }
  __syncthreads();
  Int8Scale scales[] = {Int8Scale(0), Int8Scale(0), Int8Scale(0), Int8Scale(0)};
#pragma unroll
  for (int row = 0; row < kWarpRows; ++row) {
    scales[row] = Int8Scale(reduce_lanes<Amax>(warp_amax[first + row][lane % kWarpsAlongRow], kWarpsAlongRow) * kNorm);
    scales[row].inverse *= kNorm;
    if (warp < 2 && lane == 0 && first_row + row < args.w.rows)
      args.scales[first_row + row] = scales[row].scale * args.w.global_scales[first_row + row];
  }

  for (int group = warp / 2; group < args.groups; group += kWarpsAlongRow) {
    rotation.rotate(group, [&](int row, const WarpRotation::Rotated& rotated) {
      const Int8Scale& scale = scales[row];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float(&four)[4] = rotated[half];
        const uint32_t word =
            pack_low_bytes(scale.encode(four[0]), scale.encode(four[1]), scale.encode(four[2]), scale.encode(four[3]));
        if (first_row + row < args.w.rows)
          *args.codes.at<uint32_t>(first_row + row, (2 * group + half) * kWarpSize + lane) = word;
      }
    });
  }
}

}  // namespace

DenseOperand Sm80::expand(Context& ctx, const QuantMatrix& w, Recipe recipe, DType operand) const {
  if (recipe != Recipe::int8_hadamard) return Generic::expand(ctx, w, recipe, operand);
  const int64_t groups = ceil_div(w.cols, kHadamardGroup);
  DenseOperand expanded{ctx.empty({w.rows, groups * kHadamardGroup}, DType::i8), ctx.empty({w.rows}, DType::f32)};
  launch(ctx, rotate_weights, {.blocks_x = ceil_div(w.rows, kBlockRows), .threads = kThreads},
         RotateArgs{w.view(), expanded.values, expanded.scales.data<float>(), static_cast<int>(groups)});
  return expanded;
}

}  // namespace halfbyte::kernels
