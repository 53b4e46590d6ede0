// A GEMM of few bf16 or E4M3 rows with INT8 or E4M3 weights, which it decodes in registers. Bound by reading them once.
//
// A block takes 32 outputs as the MMA's rows, and its warps share out the depth. A sum does not care about the order of
// its columns, so each thread takes 16 neighbouring ones of both operands, straight from global memory.
#include "kernels/gpu/alignment.h"
#include "kernels/gpu/epilogue.cuh"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/sm80/ptx.cuh"
#include "kernels/gpu/sm80/sm80.h"

namespace halfbyte::kernels::sm80 {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kOutputs = 32;
constexpr int kRunCols = 4 * kChunk;
constexpr int kRuns = 2;  // a warp reads whole cache lines
constexpr int kTurnCols = kWarps * kRuns * kRunCols;
constexpr int kMostTokenTiles = 4;

struct GemmArgs {
  Rows x, w;
  int cols;
  bool interleaved;
  EpilogueView epilogue;
};

/// Bytes 2 * `half` and the next as a pair of bf16, exactly. In the low byte of 2^23, a byte is its own value.
__device__ __forceinline__ uint32_t decode_int8_pair(uint32_t bytes, int half) {
  const auto value = [&](int index) {
    return __float_as_uint(__uint_as_float(__byte_perm(bytes ^ 0x80808080U, 0x4B000000, 0x7440 + index)) -
                           (0x1p23F + 128));
  };
  return __byte_perm(value(2 * half), value(2 * half + 1), 0x7632);
}

/// A thread's weights of one turn: for each run, its chunk of every eighth output.
struct Weights {
  uint4 chunks[kRuns][kOutputs / 8];

  __device__ __forceinline__ void load(const GemmArgs& args, int first_output, int col) {
#pragma unroll
    for (int i = 0; i < kRuns * kOutputs / 8; ++i) {
      const int run = i % kRuns, eight = i / kRuns;
      const int output = min(first_output + 8 * eight, static_cast<int>(args.epilogue.out_cols) - 1);
      chunks[run][eight] = col + run * kRunCols < args.cols
                               ? __ldcs(reinterpret_cast<const uint4*>(args.w.at<char>(output, col + run * kRunCols)))
                               : uint4{};
    }
  }
};

__device__ __forceinline__ uint32_t word_of(const uint4& words, int index) {
  return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

/// A token's chunk of x from `col` on, in bf16.
template <DType kInput>
__device__ __forceinline__ void load_input(const GemmArgs& args, int token, int col, uint4 (&eights)[2]) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if constexpr (kInput == DType::bf16) {
      eights[i] = *reinterpret_cast<const uint4*>(args.x.at<uint16_t>(token, col + 8 * i));
    } else {
      const auto four = [&](int first) {
        return *args.x.at<uint32_t>(token, (args.interleaved ? interleaved_col(first) : first) / 4);
      };
      const uint32_t low = four(col + 8 * i), high = four(col + 8 * i + 4);
      eights[i] = make_uint4(decode_e4m3_pair(low, 0), decode_e4m3_pair(low, 1), decode_e4m3_pair(high, 0),
                             decode_e4m3_pair(high, 1));
    }
  }
}

template <DType kCodes, int kTokenTiles>
__device__ __forceinline__ void add_run(const uint4 (&chunks)[kOutputs / 8], const uint4 (&x)[kTokenTiles][2],
                                        float (&sums)[kOutputs / 16][kTokenTiles][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kOutputs / 16; ++i) {
    const int word = i / (kOutputs / 16), sixteen = i % (kOutputs / 16);
    uint32_t a[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint32_t bytes = word_of(chunks[2 * sixteen + j % 2], word);
      a[j] = kCodes == DType::i8 ? decode_int8_pair(bytes, j / 2) : decode_e4m3_pair(bytes, j / 2);
    }
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      const uint4& eight = x[tile][word / 2];
      mma_bf16(sums[sixteen][tile], a, word_of(eight, word % 2 * 2), word_of(eight, word % 2 * 2 + 1));
    }
  }
}

template <DType kCodes, DType kInput, int kTokenTiles>
__global__ void __launch_bounds__(kThreads, kTokenTiles > 2 ? 1 : 2)
    eight_bit_rows(const __grid_constant__ GemmArgs args) {
  constexpr int kTokens = 8 * kTokenTiles;
  __shared__ float parts[kWarps][kTokens][kOutputs + 4];
  const EpilogueView& epilogue = args.epilogue;
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int slabs = ceil_div(epilogue.out_rows, kTokens);
  const int first_token = blockIdx.x % slabs * kTokens, first_output = blockIdx.x / slabs * kOutputs;
  const int own_col = warp * kRuns * kRunCols + lane % 4 * kChunk;
  await_earlier_kernels();

  Weights next;
  next.load(args, first_output + lane / 4, own_col);
  float sums[kOutputs / 16][kTokenTiles][4] = {};
  for (int col = own_col; col - lane % 4 * kChunk < args.cols; col += kTurnCols) {
    const Weights weights = next;
    next.load(args, first_output + lane / 4, col + kTurnCols);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      uint4 x[kTokenTiles][2] = {};
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        const int token = first_token + tile * 8 + lane / 4;
        if (token < epilogue.out_rows && col + run * kRunCols < args.cols)
          load_input<kInput>(args, token, col + run * kRunCols, x[tile]);
      }
      add_run<kCodes>(weights.chunks[run], x, sums);
    }
  }

#pragma unroll
  for (int i = 0; i < kOutputs / 16 * kTokenTiles * 4; ++i) {
    const int sixteen = i / (4 * kTokenTiles), tile = i / 4 % kTokenTiles;
    parts[warp][8 * tile + lane % 4 * 2 + i % 2][16 * sixteen + i / 2 % 2 * 8 + lane / 4] = sums[sixteen][tile][i % 4];
  }
  __syncthreads();
  const int n = first_output + lane;
  for (int token = warp; token < kTokens && first_token + token < epilogue.out_rows && n < epilogue.out_cols;
       token += kWarps) {
    float sum = 0;
#pragma unroll
    for (int part = 0; part < kWarps; ++part) sum += parts[part][token][lane];
    const int m = first_token + token;
    epilogue.store(m, n, epilogue.output(m, n, sum, epilogue.lora(m, n)));
  }
}

template <DType kCodes, DType kInput>
auto kernel_for(int token_tiles) {
  return token_tiles == 1   ? eight_bit_rows<kCodes, kInput, 1>
         : token_tiles == 2 ? eight_bit_rows<kCodes, kInput, 2>
                            : eight_bit_rows<kCodes, kInput, kMostTokenTiles>;
}

}  // namespace

void eight_bit_gemm(Context& ctx, const Gemm& gemm) {
  const auto& [x, w, epilogue, out] = gemm;
  ctx.note_use("sm80.eight_bit_gemm");
  const bool is_e4m3 = x.recipe == Recipe::e4m3_token;
  const DenseOperand rows = generic::widen(ctx, x, 0, x.rows, is_e4m3 ? DType::e4m3 : DType::bf16);
  const Tensor values = aligned(ctx, rows.values);
  const int token_tiles = x.rows <= 16 ? static_cast<int>(ceil_div(x.rows, 8)) : kMostTokenTiles;
  const auto kernel = is_e4m3                    ? kernel_for<DType::e4m3, DType::e4m3>(token_tiles)
                      : w.format == Format::int8 ? kernel_for<DType::i8, DType::bf16>(token_tiles)
                                                 : kernel_for<DType::e4m3, DType::bf16>(token_tiles);
  launch(ctx, kernel, {.blocks_x = ceil_div(x.rows, 8 * token_tiles) * ceil_div(w.rows, kOutputs), .threads = kThreads},
         GemmArgs{
             values, w.codes, static_cast<int>(w.cols), x.interleaved, {rows.scales, w.global_scales, epilogue, out}});
}

}  // namespace halfbyte::kernels::sm80
