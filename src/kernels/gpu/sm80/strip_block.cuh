// A block's strips on their way past its rows of x. Reading the weights is the bound, or for a small layer the
// latency of one kernel after another, so a block takes at most half a multiprocessor and the next kernel's blocks
// fill their rings beside it.
//
// A team of warps shares out a strip's units, and each warp streams its own through a ring with no block-wide barrier.
#pragma once

#include <algorithm>
#include <bit>

#include "kernels/gpu/sm80/overlap.h"
#include "kernels/gpu/sm80/strip_codecs.cuh"

namespace halfbyte::kernels::sm80 {

constexpr int kStripWarps = 8;
constexpr int kStripThreads = kStripWarps * kWarpSize;
/// A thread finishes one output.
constexpr int kMostStrips = kStripThreads / kStripRows;
/// Blocks that a multiprocessor's registers hold.
constexpr int kResidentStripBlocks = 3;

/// The start of a block's shared memory. The rows of x follow, and then each warp's sums.
template <class Codec>
struct StripStorage {
  typename Codec::Unit rings[kStripWarps][Codec::kStages];
  Strip strips[kMostStrips];
};

struct StripPlan {
  int cols, units;
  int team_warps, team_log;
  int x_stride;     ///< in pieces of eight columns. It puts neighbouring rows into different banks.
  int staged_rows;  ///< of x
  int rows;         ///< of x, that meet each strip
  int strips;       ///< of a block
  int fixed_bytes;
  int row_threads_log = 0;  ///< of the threads that stage one row

  /// For one strip.
  template <class Codec>
  StripPlan(Codec /*codec*/, int64_t cols, int64_t staged_rows, int64_t rows)
      : cols(static_cast<int>(cols)),
        units(static_cast<int>(ceil_div(cols, Codec::kUnitCols))),
        team_warps(std::min<int>(kStripWarps, std::bit_ceil<unsigned>(units))),
        team_log(std::countr_zero<unsigned>(team_warps)),
        x_stride(units * Codec::kUnitCols / 8 + 4),
        staged_rows(static_cast<int>(staged_rows)),
        rows(static_cast<int>(rows)),
        strips(1),
        fixed_bytes(sizeof(StripStorage<Codec>)) {
    set_row_threads();
  }

  void set_row_threads() { row_threads_log = std::countr_zero(kStripThreads / std::bit_ceil<unsigned>(staged_rows)); }

  int shared_bytes() const {
    return fixed_bytes + staged_rows * x_stride * 16 + strips * team_warps * rows * kStripRows * sizeof(float);
  }
  /// Leaves 1 KB for a kernel's own arrays.
  bool fits() const { return strips <= kMostStrips && shared_bytes() <= 98 * 1024; }

  /// Deals out `total` strips, `step` at a time. Takes fewer rows if they do not all fit.
  void share_out(const Context& ctx, int64_t total, int step) {
    for (strips = step; !fits() && rows > 1;) staged_rows = rows = (rows + 1) / 2;
    set_row_threads();
    // On an H100 two blocks for each multiprocessor beat one, three and four.
    const int64_t blocks = 2 * ctx.gpu().multiprocessors;
    constexpr int kMostUnits = 256;
    while (strips * blocks < total && (strips + step) * units <= kMostUnits) {
      strips += step;
      if (fits()) continue;
      strips -= step;
      break;
    }
  }

  Grid grid(int64_t blocks_x, int64_t blocks_y = 1, int64_t blocks_z = 1) const {
    return {blocks_x, blocks_y, blocks_z, kStripThreads, shared_bytes()};
  }
};

/// The whole block calls `place`, `start` and `multiply` in this order, and stages x before the last.
template <class Codec>
class StripBlock {
 public:
  /// The block has the first `strips` of the plan's.
  __device__ StripBlock(const StripPlan& plan, int strips)
      : plan_(plan), strips_(strips), shared_(shared_storage<StripStorage<Codec>>()) {}

  /// Strip `index` begins at `row` of w, which has `rows` rows.
  __device__ void place(int index, const MatrixView& w, int row, int rows, int x_row) const {
    if (threadIdx.x == index * kStripRows) shared_.strips[index] = Codec::strip_at(w, plan_.cols, row, rows, x_row);
  }

  __device__ __forceinline__ void start() {
    __syncthreads();
    open(first_strip());
#pragma unroll 1
    for (Unit* unit = ring(); unit != ring() + Codec::kStages; ++unit) start_next_copy(*unit);
  }

  /// A thread stages every `piece_step`th piece of eight columns of one row. Those past x's own must be zeros.
  __device__ int staged_row() const { return threadIdx.x >> plan_.row_threads_log; }
  __device__ int piece_step() const { return 1 << plan_.row_threads_log; }
  __device__ int first_piece() const { return threadIdx.x & (piece_step() - 1); }
  __device__ int pieces() const { return plan_.units * (Codec::kUnitCols / 8); }
  __device__ __forceinline__ void stage(int piece, uint4 x) const {
    Codec::stage(staged() + staged_row() * plan_.x_stride, piece, x);
  }

  /// For the threads whose row exists, in aligned bf16.
  __device__ __forceinline__ void stage_row(const uint4* row) const {
    constexpr int kInFlight = 6;
#pragma unroll 1
    for (int first = first_piece(); first < pieces(); first += kInFlight * piece_step()) {
      uint4 x[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        x[i] = 8 * (first + i * piece_step()) < plan_.cols ? row[first + i * piece_step()] : uint4{};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * piece_step() >= pieces()) break;
        stage(first + i * piece_step(), x[i]);
      }
    }
  }

  __device__ __forceinline__ void multiply(int rows) {
    const unsigned g = lane() / 4, t = lane() % 4;
    const uint4* own_x =
        staged() + min(static_cast<int>(g), rows - 1) * plan_.x_stride + rank() * (Codec::kUnitCols / 8) + t;
    Unit* unit = ring();
    __syncthreads();
#pragma unroll 1
    for (int strip = first_strip(); strip < strips_; strip += teams()) {
      const uint4* x = own_x + shared_.strips[strip].x_row * plan_.x_stride;
      StripSums sums = {};
#pragma unroll 1
      for (int left = own_units(); left > 0; --left, x += plan_.team_warps * (Codec::kUnitCols / 8)) {
        await_copies<Codec::kStages - 1>();
        __syncwarp();
        const auto fetched = Codec::fetch(*unit, g, t);
        __syncwarp();
        start_next_copy(*unit);
        unit = unit == ring() + Codec::kStages - 1 ? ring() : unit + 1;
        Codec::multiply(fetched, x, sums);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (2 * t + i >= rows) break;
        *reinterpret_cast<float2*>(warp_sums(strip, rank(), 2 * t + i) + 2 * g) = {sums.total(i, Codec::kFactor),
                                                                                   sums.total(2 + i, Codec::kFactor)};
      }
    }
    await_copies<0>();
    __syncthreads();
  }

  /// Row `row` of x times the block's weight row `output`, whose global scale is `scale`.
  __device__ __forceinline__ float product(int output, int row, float scale) const {
    float sum = 0;
#pragma unroll
    for (int rank = 0; rank < kStripWarps; ++rank) {
      if (rank < min(plan_.team_warps, plan_.units))
        sum += warp_sums(output / kStripRows, rank, row)[output % kStripRows];
    }
    return __fmul_rn(sum, scale);
  }

 private:
  using Unit = typename Codec::Unit;

  __device__ static unsigned lane() { return threadIdx.x % kWarpSize; }
  __device__ int rank() const { return warp_ & (plan_.team_warps - 1); }
  __device__ int teams() const { return kStripWarps >> plan_.team_log; }
  __device__ int first_strip() const { return rank() < plan_.units ? warp_ >> plan_.team_log : strips_; }
  __device__ int own_units() const { return (plan_.units - rank() + plan_.team_warps - 1) >> plan_.team_log; }
  __device__ Unit* ring() const { return shared_.rings[warp_]; }
  __device__ uint4* staged() const { return reinterpret_cast<uint4*>(&shared_ + 1); }
  __device__ float* warp_sums(int strip, int rank, int row) const {
    return reinterpret_cast<float*>(staged() + plan_.staged_rows * plan_.x_stride) +
           ((strip * plan_.team_warps + rank) * plan_.rows + row) * kStripRows;
  }

  /// After the last strip, copies give zeros.
  __device__ __forceinline__ void open(int strip) {
    copied_strip_ = strip;
    units_to_copy_ = own_units();
    reader_ = Codec::reader(shared_.strips[min(strip, strips_ - 1)], plan_.cols, rank() * Codec::kUnitCols, lane());
    if (strip >= strips_) reader_.cols = 0, units_to_copy_ = INT32_MAX;
  }

  __device__ __forceinline__ void start_next_copy(Unit& unit) {
    Codec::start_copy(unit, reader_, plan_.cols, plan_.team_warps, lane());
    commit_copies();
    if (--units_to_copy_ == 0) open(copied_strip_ + teams());
  }

  const StripPlan& plan_;
  int strips_;
  StripStorage<Codec>& shared_;
  /// Uniform in a way that the compiler can see, so that what follows from it stays in uniform registers.
  int warp_ = shuffle_from(static_cast<int>(threadIdx.x) / kWarpSize, 0);
  StripReader reader_{};
  int copied_strip_ = 0, units_to_copy_ = 0;
};

}  // namespace halfbyte::kernels::sm80
