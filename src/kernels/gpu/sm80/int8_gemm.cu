// A dense int8 GEMM on `mma.sync`. Bound by the tensor cores. A LoRA is a few more bf16 stages, added to the scaled
// sums in the same registers.
#include "kernels/gpu/sm80/gemm_tile.cuh"
#include "kernels/gpu/sm80/sm80.h"

namespace halfbyte::kernels::sm80 {
namespace {

using namespace gemm_tile;
using Wide = TileShape<256>;

/// Rows outside the matrix repeat the last one.
class PlainRows {
 public:
  __device__ PlainRows(const GemmArgs& args, const Tile<Wide>& tile, const Rows& x)
      : next_(x.at<char>(tile.row, copied_byte())) {
    const int last_row = static_cast<int>(args.epilogue.out_rows) - 1 - tile.row;
#pragma unroll
    for (int i = 0; i < Wide::kXCopies; ++i) offsets_[i] = min(copied_row() + i * kCopyRows, last_row) * x.stride_bytes;
  }

  __device__ __forceinline__ void start(uint4* target, bool is_inside) const {
#pragma unroll
    for (int i = 0; i < Wide::kXCopies; ++i)
      copy_async(target + i * kCopyRows * kPieces, next_ + offsets_[i], is_inside);
  }
  __device__ __forceinline__ void advance() { next_ += kStageBytes; }

 private:
  const char* next_;
  uint32_t offsets_[Wide::kXCopies];
};

__global__ void __launch_bounds__(kThreads, 1) int8_tiles(const __grid_constant__ GemmArgs args) {
  await_earlier_kernels();
  const Tile<Wide> tile(args);
  const auto multiply = [&](auto& sums, const Rows& x, const Rows& w, int depth_bytes) {
    accumulate<DType::bf16>(sums, Copier(args, tile, PlainRows(args, tile, x), w, depth_bytes), depth_bytes);
  };
  int32_t sums[kSixteens][kEights][4] = {};
  multiply(sums, args.x, args.w, args.depth_bytes);
  const Finisher<Wide, DType::bf16> finisher(args, tile);
  float y[kSixteens][kEights][4];
  finisher.scale(sums, y);
  if (args.epilogue.rank > 0) {
    __syncthreads();
    multiply(y, args.epilogue.lora_input, args.epilogue.lora_weight, 2 * args.epilogue.rank);
  }
  finisher.store(y);
}

}  // namespace

void int8_gemm(Context& ctx, const DenseOperand& x, const DenseOperand& w, const Epilogue& epilogue,
               const Tensor& out) {
  ctx.note_use("sm80.gemm_int8");
  const auto args = GemmArgs::of<Wide>(x, w, epilogue, out);
  launch(ctx, int8_tiles, args.grid<Wide>(), args);
}

}  // namespace halfbyte::kernels::sm80
