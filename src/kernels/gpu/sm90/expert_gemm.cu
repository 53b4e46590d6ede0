// The grouped GEMM of FP4 experts that have many pairs each, in bf16. The tensor cores and shared memory bound it.
//
// Persistent blocks take one piece by 256 outputs at a time. A warpgroup gathers the piece's rows and copies the packed
// weights. Four others each decode 64 outputs as the MMA's register operand, so that one's decoding runs under the
// others' MMAs, which are only as wide as the piece needs. A first pass reorders x's columns, which halves the
// decoding.
#include "kernels/gpu/alignment.h"
#include "kernels/gpu/generic/experts.cuh"
#include "kernels/gpu/generic/quantizers.cuh"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/sm80/fp4_decoder.cuh"
#include "kernels/gpu/sm80/strips.h"
#include "kernels/gpu/sm90/packed_outputs.cuh"
#include "kernels/gpu/sm90/packed_stage.cuh"
#include "kernels/gpu/sm90/sm90.h"

namespace halfbyte::kernels {
namespace sm90 {
namespace {

constexpr int kGroups = 4;
constexpr int kOutputs = 64 * kGroups;
constexpr int kTiles = kOutputs / kTileRows;
constexpr int kRows = ExpertPiece::kMostPairs;
constexpr int kThreads = (kGroups + 1) * kWarpgroupSize;
constexpr int kRowCopies = kRows * 8 / kWarpgroupSize;
constexpr int kHalfCols = kStageCols / 2;
constexpr int kStages = 3;
// A task is written once a stage of it has been claimed, which puts every reader at most `kStages` tasks behind.
constexpr int kTasks = kStages + 1;

struct alignas(16) Task {
  float scales[kOutputs];
  int pairs[kRows];
  int count;  ///< 0 ends the block
  int expert, out_col, outputs;
};

struct SharedStorage {
  struct alignas(1024) Stage {
    Box<kRows> x[2];
    PackedStage<kTiles> w;
  };
  Stage stages[kStages];
  Task tasks[kTasks];
  Ring<kStages, 1> ring;
};
static_assert(sizeof(SharedStorage) <= kMostSharedBytes && kRows == kWarpgroupSize);

struct GemmArgs {
  ExpertGemmView gemm;
  int pieces, outputs, cols;
  int spans;       ///< of `kOutputs`, in one matrix
  int tile_bytes;  ///< of codes
};

/// A thread's share of the copies for one task. Rows of x past the last pair keep whatever they held, which reaches
/// only their own sums.
template <Format kFormat>
class Loader {
 public:
  __device__ Loader(const GemmArgs& args, const ExpertPiece& piece, const MatrixView& w, int first_output)
      : args_(args), count_(piece.count) {
    const int tile_values = 2 * args.tile_bytes;
    const int64_t before = int64_t{first_output / kTileRows} * tile_values;
    tiles_ = (args.outputs - first_output + kTileRows - 1) / kTileRows;
    codes_ = static_cast<const char*>(w.codes) + before / 2 + own() * 16;
    scales_ = static_cast<const char*>(w.block_scales) + (before + own() / kScaleCopies * tile_values) / kBlock +
              own() % kScaleCopies * 16;
#pragma unroll
    for (int i = 0; i < kRowCopies; ++i) {
      const int pair = args.gemm.pairs[piece.first + min(x_row(i, own() / 8), piece.count - 1)];
      x_pieces_[i] = pair / args.gemm.pairs_per_row * static_cast<uint32_t>(args.gemm.x.stride_bytes / 16) + own() % 8;
    }
  }

  // The loader's one warp on each scheduler limits the kernel unless this is short, and it has few registers: `opaque`
  // keeps the compiler from holding each copy's address and condition in one of its own.
  __device__ __forceinline__ void start_copies(SharedStorage::Stage& stage, int col) const {
    const unsigned own = opaque(threadIdx.x % kWarpgroupSize), word = own / 8, in_box = own ^ word % 8;
    const int cols_left = args_.cols - col, tiles = static_cast<int>(word) * kCodesPerWord < cols_left ? tiles_ : 0;
    const char* codes = codes_ + col * (kTileRows / 2);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile, codes += args_.tile_bytes)
      copy_async(stage.w.codes[tile].pieces[0] + in_box, codes, tile < tiles);
    if (own < kTiles * kScaleCopies) {
      copy_async(stage.w.scales + own * 16, scales_ + col * (kTileRows / kBlock),
                 static_cast<int>(own / kScaleCopies) < tiles_ &&
                     static_cast<int>(own % kScaleCopies / 2) * kBlock < cols_left);
    }
    const uint4* x = args_.gemm.x.at<uint4>(0, col / 8);
    const int rows_left = count_ - word;
#pragma unroll
    for (int i = 0; i < kRowCopies; ++i) {
      const uint4* row = x + opaque(x_pieces_[i]);
      if (x_row(i, 0) >= rows_left) continue;
      copy_async(stage.x[0].pieces[x_row(i, 0)] + in_box, row, true);
      copy_async(stage.x[1].pieces[x_row(i, 0)] + in_box, row + kHalfCols / 8, kHalfCols < cols_left);
    }
  }

 private:
  static constexpr int kBlock = Decoder<kFormat>::kBlock;
  static constexpr int kScaleCopies = kTileRows * kStageCols / kBlock / 16;  // for one tile

  __device__ static int own() { return threadIdx.x % kWarpgroupSize; }
  __device__ static int x_row(int copy, int word) { return copy * (kWarpgroupSize / 8) + word; }
  __device__ static unsigned opaque(unsigned value) {
    asm volatile("" : "+r"(value));
    return value;
  }

  const GemmArgs& args_;
  int count_, tiles_;
  uint32_t x_pieces_[kRowCopies];
  const char* codes_;
  const char* scales_;
};

template <Format kFormat>
__device__ __forceinline__ void load_tasks(const GemmArgs& args, SharedStorage& shared) {
  const ExpertGemmView& gemm = args.gemm;
  const int own = threadIdx.x % kWarpgroupSize, piece_tasks = gemm.parts * args.spans;
  Cursor<kStages> cursor;
  Cursor<kTasks> written;
#pragma unroll 1
  for (int index = blockIdx.x; index < args.pieces * piece_tasks; index += gridDim.x) {
    const ExpertPiece piece = gemm.pieces[index / piece_tasks];
    if (piece.count == 0) break;
    const int part = index % piece_tasks / args.spans, first_output = index % args.spans * kOutputs;
    const MatrixView& w = gemm.views[piece.expert * gemm.parts + part];
    if (w.codes == nullptr) continue;
    const Loader<kFormat> loader(args, piece, w, first_output);
    const int pair = gemm.pairs[piece.first + min(own, piece.count - 1)];
    const int n[] = {min(first_output + 2 * own, args.outputs - 1), min(first_output + 2 * own + 1, args.outputs - 1)};
    const float2 scales{w.global_scales[n[0]], w.global_scales[n[1]]};
#pragma unroll 1
    for (int col = 0; col < args.cols; col += kStageCols, cursor.advance()) {
      shared.ring.drained[cursor.stage].wait(cursor.parity ^ 1);
      loader.start_copies(shared.stages[cursor.stage], col);
      if (col == 0) {
        Task& task = shared.tasks[written.stage];
        reinterpret_cast<float2*>(task.scales)[own] = scales;
        task.pairs[own] = pair;
        if (own == 0)
          task.count = piece.count, task.expert = piece.expert, task.out_col = part * args.outputs + first_output,
          task.outputs = args.outputs - first_output;
        written.advance();
      }
      shared.ring.filled[cursor.stage].expect_copies();
      shared.ring.filled[cursor.stage].arrive();
    }
  }
  shared.ring.drained[cursor.stage].wait(cursor.parity ^ 1);
  if (own == 0) shared.tasks[written.stage].count = 0;
  shared.ring.filled[cursor.stage].arrive();
  commit_copies();
  await_copies<0>();
}

/// With t = lane % 4, a thread takes words 2t and 2t + 1 of each half of a stage, for its two rows.
template <Format kFormat>
class Multiplier {
 public:
  __device__ explicit Multiplier(int warp)
      : codes_offset_(ThreadRows(warp).codes_offset(threadIdx.x % 4 * 2)),
        scales_offset_(ThreadRows(warp).scales_offset(kBlock, threadIdx.x % 4 * 2 * kCodesPerWord)) {}

  /// `x` describes the half's box. It waits for its MMAs.
  template <int kPairs>
  __device__ __forceinline__ void add_half(Sums<float, kPairs>& sums, const PackedStage<kTiles>& stage, int half,
                                           uint64_t x) const {
    const Pair scales = Decoder<kFormat>::scales(
        read_at<uint16_t>(stage.scales, scales_offset_ + half * kHalfCols / kBlock * kTileRows), 0);
    const auto decode = [](uint32_t spread, Pair scale) { return Decoder<kFormat>::weights(spread, scale); };
    uint32_t weights[kStepsPerBox][4];
#pragma unroll
    for (int word = 0; word < 2; ++word) {
      decode_words(read_at<uint2>(stage.codes, ThreadRows::moved(codes_offset_, word, half)), scales, decode,
                   weights[2 * word], weights[2 * word + 1]);
    }
#pragma unroll
    for (int i = 0; i < 4 * kStepsPerBox; ++i) asm volatile("" : "+r"(weights[i / 4][i % 4])::"memory");
    sums.pin();
    begin_mmas();
#pragma unroll
    for (int step = 0; step < kStepsPerBox; ++step) mma_bf16(sums, weights[step], advance(x, 32 * step), true);
    commit_mmas();
    await_mmas<0>();
    sums.pin();
  }

 private:
  static constexpr int kBlock = Decoder<kFormat>::kBlock;

  int codes_offset_, scales_offset_;
};

template <Format kFormat, int kPairs>
__device__ __forceinline__ void run_task(const GemmArgs& args, SharedStorage& shared, const Task& task,
                                         Cursor<kStages>& cursor, int warp) {
  const Multiplier<kFormat> multiplier(warp);
  Sums<float, kPairs> sums{};
#pragma unroll 1
  for (int col = 0; col < args.cols; col += kStageCols, cursor.advance()) {
    shared.ring.await(cursor);
    publish_to_tma();
    const SharedStorage::Stage& stage = shared.stages[cursor.stage];
#pragma unroll
    for (int half = 0; half < 2; ++half) multiplier.add_half(sums, stage.w, half, describe(&stage.x[half]));
    shared.ring.drained[cursor.stage].arrive();  // every thread, as each has read codes
  }
  const int output = quad_output(warp);
  if (output >= task.outputs) return;
  const float2 scales = *reinterpret_cast<const float2*>(task.scales + output);
  const float2 biases{args.gemm.bias(task.expert, task.out_col + output),
                      args.gemm.bias(task.expert, task.out_col + output + 1)};
  const float factor = Decoder<kFormat>::kFactor;
  const int count = task.count, out_col = task.out_col + output;
#pragma unroll
  for (int i = 0; i < kPairs / 4; ++i) {
    const int row = i / 2 * kOctetRows + quad_row() + i % 2, first = i / 2 * 4 + i % 2;
    if (row >= count) continue;
    *reinterpret_cast<uint32_t*>(args.gemm.out.at<uint16_t>(task.pairs[row], out_col)) =
        pack_bf16(fmaf(sums[first], factor * scales.x, biases.x), fmaf(sums[first + 2], factor * scales.y, biases.y));
  }
}

template <Format kFormat>
__global__ void __maxnreg__(96) multiply_expert_tiles(const __grid_constant__ GemmArgs args) {
  auto& shared = shared_storage<SharedStorage>();
  if (threadIdx.x == 0) shared.ring.init(kGroups * kWarpgroupSize, kWarpgroupSize);
  publish_barriers();
  await_earlier_kernels();
  const int warp = shuffle_from(static_cast<int>(threadIdx.x) / kWarpSize, 0);
  if (warpgroup_index() == kGroups) {
    give_up_registers<32>();
    load_tasks<kFormat>(args, shared);
  } else {
    claim_registers<112>();
    Cursor<kStages> cursor;
#pragma unroll 1
    for (Cursor<kTasks> read;; read.advance()) {
      shared.ring.await(cursor);
      const Task& task = shared.tasks[read.stage];
      const int count = shuffle_from(task.count, 0);
      if (count == 0) break;
      if (count <= 32) {
        run_task<kFormat, 32>(args, shared, task, cursor, warp);
      } else if (count <= 64) {
        run_task<kFormat, 64>(args, shared, task, cursor, warp);
      } else if (count <= 96) {
        run_task<kFormat, 96>(args, shared, task, cursor, warp);
      } else {
        run_task<kFormat, kRows>(args, shared, task, cursor, warp);
      }
      __syncwarp();
    }
  }
}

struct ReorderArgs {
  Rows x, out;
  int rows, cols, padded_cols;
};

// Into the order in which `Multiplier` meets each 64 columns. A thread takes 16, and four transpose their words.
__global__ void reorder_rows(const ReorderArgs args) {
  await_earlier_kernels();
  const int item = blockIdx.x * blockDim.x + threadIdx.x, chunks = args.padded_cols / kChunk;
  const int row = min(item / chunks, args.rows - 1), chunk = item % chunks;
#pragma unroll
  for (int word = 0; word < 2; ++word) {
    uint4 x = in_decoded_order(chunk * kChunk < args.cols ? *args.x.at<uint4>(row, 2 * chunk + word) : uint4{});
    E4m3Sink::exchange(x.x, x.y, 1), E4m3Sink::exchange(x.z, x.w, 1);
    E4m3Sink::exchange(x.x, x.z, 2), E4m3Sink::exchange(x.y, x.w, 2);
    if (item / chunks < args.rows) *args.out.at<uint4>(row, chunk / 4 * 8 + word * 4 + chunk % 4) = x;
  }
}

}  // namespace
}  // namespace sm90

void Sm90::expert_gemm(Context& ctx, const ExpertGemm& gemm) const {
  using namespace sm90;
  const auto& [x, groups, w, out] = gemm;
  if (!is_fp4(w.format) || x.recipe != Recipe::wide || x.dtype != DType::bf16 || w.rows % 8 != 0 || !is_aligned(out) ||
      sm80::has_few_pairs(out.rows(), w.experts()))
    return Sm80::expert_gemm(ctx, gemm);
  ctx.note_use("sm90.expert_gemm");
  const Tensor given = aligned(ctx, x.values), rows = ctx.empty({x.rows, round_up(x.cols, kHalfCols)}, x.dtype);
  const Grid chunks{.blocks_x = ceil_div(rows.size() / kChunk, Grid{}.threads)};
  launch(ctx, reorder_rows, chunks,
         ReorderArgs{given, rows, static_cast<int>(x.rows), static_cast<int>(x.cols), static_cast<int>(rows.cols())});
  const GemmArgs args{{gemm, {rows, {}}},
                      static_cast<int>(groups.pieces.rows()),
                      static_cast<int>(w.rows),
                      static_cast<int>(w.cols),
                      static_cast<int>(ceil_div(w.rows, kOutputs)),
                      static_cast<int>(kTileRows * round_up(w.cols, kTileCols) / 2)};
  launch(ctx, w.format == Format::nvfp4 ? multiply_expert_tiles<Format::nvfp4> : multiply_expert_tiles<Format::mxfp4>,
         {.blocks_x = std::min<int64_t>(ctx.gpu().multiprocessors, args.pieces * w.parts * args.spans),
          .threads = kThreads,
          .shared_bytes = sizeof(SharedStorage)},
         args);
}

}  // namespace halfbyte::kernels
