// A convolution in f16 as an implicit GEMM on `mma.sync`. Bound by the tensor cores. A table says which row each tap of
// each output reads, and the copies to shared memory follow it, so the input is never unfolded.
#include "kernels/gpu/pieces.h"
#include "kernels/gpu/sm80/gemm_tile.cuh"
#include "kernels/gpu/sm80/sm80.h"
#include "kernels/vae_formulas.h"

namespace halfbyte::kernels {
namespace {

using namespace sm80::gemm_tile;

struct SourceTable {
  int32_t* rows;  ///< [taps, padded_outputs], negative for a row of zeros
  int padded_outputs;
};

struct ListArgs {
  SourceTable table;
  vae::Taps taps;
  int count, first, end;
};

__global__ void __launch_bounds__(kThreads) list_sources(const __grid_constant__ ListArgs args) {
  await_earlier_kernels();
  const int index = blockIdx.x * kThreads + threadIdx.x, output = min(args.first + index, args.end - 1);
  for (int tap = 0; tap < args.count; ++tap)
    args.table.rows[tap * args.table.padded_outputs + index] = static_cast<int32_t>(args.taps.source(output, tap));
}

struct ConvolutionArgs {
  GemmArgs gemm;
  SourceTable table;
  int row_bytes;  ///< of x
};

template <class Shape>
class GatheredRows {
 public:
  __device__ GatheredRows(const ConvolutionArgs& args, const Tile<Shape>& tile)
      : args_(args), entry_(tile.row + copied_row()), byte_(copied_byte() < args.gemm.depth_bytes ? copied_byte() : 0) {
    find_tap();
  }

  __device__ __forceinline__ void start(uint4* target, bool is_inside) const {
#pragma unroll
    for (int i = 0; i < Shape::kXCopies; ++i) {
      copy_async(target + i * kCopyRows * kPieces, args_.gemm.x.template at<char>(max(sources_[i], 0), byte_),
                 is_inside && sources_[i] >= 0);
    }
  }
  __device__ __forceinline__ void advance() {
    byte_ += kStageBytes;
    if (byte_ >= args_.row_bytes) find_tap();
  }

 private:
  __device__ __forceinline__ void find_tap() {
#pragma unroll 1
    for (; byte_ >= args_.row_bytes; byte_ -= args_.row_bytes) entry_ += args_.table.padded_outputs;
#pragma unroll
    for (int i = 0; i < Shape::kXCopies; ++i) sources_[i] = args_.table.rows[entry_ + i * kCopyRows];
  }

  const ConvolutionArgs& args_;
  int entry_, byte_;
  int32_t sources_[Shape::kXCopies];
};

template <class Shape>
__global__ void __launch_bounds__(kThreads, 1) convolve_tiles(const __grid_constant__ ConvolutionArgs args) {
  await_earlier_kernels();
  const GemmArgs& gemm = args.gemm;
  const Tile<Shape> tile(gemm);
  float y[kSixteens][kEights][4] = {};
  accumulate<DType::f16>(y, Copier(gemm, tile, GatheredRows(args, tile), gemm.w, gemm.depth_bytes), gemm.depth_bytes);
  const Finisher<Shape, DType::f16> finisher(gemm, tile);
  finisher.scale(y, y);
  finisher.store(y);
}

template <class Shape>
void convolve_rows(Context& ctx, const Convolution& work, int64_t first, int64_t end) {
  static_assert(kThreads % Shape::kRows == 0, "the table covers whole tiles");
  const Tensor sources = ctx.empty({work.window.taps(), round_up(end - first, kThreads)}, DType::i32);
  const SourceTable table{sources.data<int32_t>(), static_cast<int>(sources.cols())};
  launch(ctx, list_sources, {.blocks_x = sources.cols() / kThreads, .threads = kThreads},
         ListArgs{table, vae::Taps(work.window), static_cast<int>(sources.rows()), static_cast<int>(first),
                  static_cast<int>(end)});
  const auto gemm = GemmArgs::of<Shape>({work.x, {}}, {work.w.codes, work.w.global_scales},
                                        for_rows(work.epilogue, first, end), work.out.slice_rows(first, end));
  launch(ctx, convolve_tiles<Shape>, gemm.template grid<Shape>(),
         ConvolutionArgs{gemm, table, static_cast<int>(2 * work.x.cols())});
}

}  // namespace

void Sm80::convolve_f16(Context& ctx, const Convolution& work) const {
  ctx.note_use("sm80.convolution_f16");
  const auto convolve = work.w.rows > 128 ? convolve_rows<TileShape<256>> : convolve_rows<TileShape<128>>;
  const int64_t rows = work.out.rows(), rows_at_once = rows_within(kRowScratchBytes, 4 * work.window.taps());
  for (int64_t first = 0; first < rows; first += rows_at_once)
    convolve(ctx, work, first, std::min(rows, first + rows_at_once));
}

}  // namespace halfbyte::kernels
