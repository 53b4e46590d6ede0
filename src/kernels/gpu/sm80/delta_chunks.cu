// The delta rule over a run, in chunks of 64 rows on `mma.sync`. With G the running sum of a chunk's log decays and
// D[i, j] = exp(G[i] - G[j]) for j <= i:
//
//   T = (1 + beta (K K^T * D) below the diagonal)^-1 diag(beta)      P = Q K^T * D
//   U = T (V - exp(G) K S)      O = exp(G) Q S + P U      S = exp(G[63]) S + (D[63, :] K)^T U
//
// One kernel makes T and P for all chunks at once. A second walks the chunks in order. It works on transposes, so that
// a warp keeps 16 columns of S in its accumulators, and each product's result is the next one's first operand.
#include "kernels/gpu/delta_view.cuh"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/sm80/delta_net.h"
#include "kernels/gpu/sm80/shared_tile.cuh"

namespace halfbyte::kernels::sm80 {
namespace {

constexpr int kRows = 64;
constexpr int kCols = kDeltaHeadDim / 2;  // of S, in a block of the second kernel
constexpr int kStages = 2;
using HeadTile = SharedTile<kRows, kDeltaHeadDim>;
using SquareTile = SharedTile<kRows, kRows>;
constexpr int kThreads = HeadTile::kThreads;

/// 16 rows by a chunk's 64. A thread holds [eight][2 * line + i] for row 8 * line + lane / 4 and column
/// 8 * eight + 2 * (lane % 4) + i.
using Sums = float[kRows / 8][4];

struct Fades {
  float since_start[kRows];  ///< exp(G)
  float until_end[kRows];    ///< D[63, :]
};

struct ChunkArgs {
  DeltaView view;
  Rows relations;  ///< bf16 [heads * chunks * 64, 128]: T, then P
  Fades* fades;    ///< [heads, chunks]
  int chunks;
};

struct RelateStorage {
  union {
    HeadTile heads[2];              ///< q and k
    float lower[kRows][kRows + 8];  ///< what T inverts; the padding spreads a warp's stores over the banks
  };
  float log_decays[kRows];
  float decay_sums[kRows];
  float strengths[kRows];
};

/// Rows past the end neither write nor decay.
__device__ void read_gates(const ChunkArgs& args, int chunk, int head, RelateStorage& shared) {
  const int i = threadIdx.x % kRows;
  const int row = chunk * kRows + i;
  const bool is_inside = row < args.view.run_rows;
  if (threadIdx.x < kRows) {
    shared.log_decays[i] = is_inside ? args.view.log_decay_at(row, head) : 0;
  } else {
    shared.strengths[i] = is_inside ? args.view.strength_at(row, head) : 0;
  }
  __syncthreads();
  const bool is_start = threadIdx.x < kRows;
  float sum = 0;
#pragma unroll
  for (int j = 0; j < kRows; ++j) sum += (j <= i) == is_start ? shared.log_decays[j] : 0;
  Fades& fades = args.fades[head * args.chunks + chunk];
  (is_start ? fades.since_start : fades.until_end)[i] = __expf(sum);
  if (is_start) shared.decay_sums[i] = sum;
}

/// Column `col` of T by forward substitution, in f32.
__device__ void invert_column(const RelateStorage& shared, int col, const Rows& out, int first_row) {
  float column[kRows] = {};
  const float strength = shared.strengths[col];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    float4 sums{i == col ? 1.0F : 0.0F, 0, 0, 0};
#pragma unroll
    for (int j = 0; j < i; j += 4) {
      const float4 factors = *reinterpret_cast<const float4*>(&shared.lower[i][j]);
      sums.x = fmaf(-factors.x, column[j], sums.x), sums.y = fmaf(-factors.y, column[j + 1], sums.y);
      sums.z = fmaf(-factors.z, column[j + 2], sums.z), sums.w = fmaf(-factors.w, column[j + 3], sums.w);
    }
    column[i] = (sums.x + sums.y) + (sums.z + sums.w);
    *out.at<uint16_t>(first_row + i, col) = static_cast<uint16_t>(pack_bf16(column[i] * strength, 0));
  }
}

__global__ void __launch_bounds__(kThreads, 4) relate_chunks(const __grid_constant__ ChunkArgs args) {
  __shared__ RelateStorage shared;
  await_earlier_kernels();
  const DeltaView& view = args.view;
  const int head = blockIdx.x, chunk = blockIdx.y;
  const int lane = threadIdx.x % kWarpSize;
  const int first = threadIdx.x / kWarpSize * 16;
  auto& [queries, keys] = shared.heads;
  queries.start_copy(view.convolved, chunk * kRows, view.run_rows, view.sizes.query_col(head));
  keys.start_copy(view.convolved, chunk * kRows, view.run_rows, view.sizes.key_col(head));
  read_gates(args, chunk, head, shared);
  await_copies<0>();
  __syncthreads();

  Sums by_query = {}, by_key = {};
#pragma unroll
  for (int col = 0; col < kDeltaHeadDim; col += 16) {
    uint32_t q[4], k[4], earlier[4];
    queries.load_a(q, first, col);
    keys.load_a(k, first, col);
#pragma unroll
    for (int row = 0; row < kRows; row += 16) {
      if (row > first) continue;
      keys.load_b(earlier, row, col);
      mma_bf16_pair(by_query, row / 8, q, earlier);
      mma_bf16_pair(by_key, row / 8, k, earlier);
    }
  }
  __syncthreads();

  const int first_row = (head * args.chunks + chunk) * kRows;
#pragma unroll
  for (int n = 0; n < kRows / 4; ++n) {
    const int i = first + n % 2 * 8 + lane / 4, j = n / 2 * 8 + lane % 4 * 2;
    const auto fade = [&](int from) { return from <= i ? __expf(shared.decay_sums[i] - shared.decay_sums[from]) : 0; };
    const float fades[] = {fade(j), fade(j + 1)};
    const float *q = &by_query[n / 2][n % 2 * 2], *k = &by_key[n / 2][n % 2 * 2];
    *args.relations.at<uint32_t>(first_row + i, (kRows + j) / 2) = pack_bf16(q[0] * fades[0], q[1] * fades[1]);
    const float strength = shared.strengths[i];
    *reinterpret_cast<float2*>(&shared.lower[i][j]) = {j < i ? strength * k[0] * fades[0] : 0,
                                                       j + 1 < i ? strength * k[1] * fades[1] : 0};
  }
  __syncthreads();
  // Blocks differ in which two warps do this, so that all four schedulers get some.
  if (threadIdx.x / kRows == __popc(blockIdx.x ^ blockIdx.y) % 2)
    invert_column(shared, threadIdx.x % kRows, args.relations, first_row);
}

struct Stage {
  HeadTile q, k;
  SharedTile<kRows, kCols> v;
  SquareTile t, p;
  Fades fades;

  __device__ void start_copy(const ChunkArgs& args, int head, int first_col, int chunk) {
    const DeltaView& view = args.view;
    const int index = head * args.chunks + chunk;
    if (threadIdx.x < sizeof(Fades) / sizeof(uint4)) {
      copy_async(reinterpret_cast<uint4*>(&fades) + threadIdx.x,
                 reinterpret_cast<const uint4*>(args.fades + index) + threadIdx.x, true);
    }
    q.start_copy(view.convolved, chunk * kRows, view.run_rows, view.sizes.query_col(head));
    k.start_copy(view.convolved, chunk * kRows, view.run_rows, view.sizes.key_col(head));
    v.start_copy(view.convolved, chunk * kRows, view.run_rows, view.sizes.value_col(head) + first_col);
    t.start_copy(args.relations, index * kRows, (index + 1) * kRows, 0);
    p.start_copy(args.relations, index * kRows, (index + 1) * kRows, kRows);
  }
};

/// A warp's 16 rows of S^T.
struct WarpState {
  float matrix[kDeltaHeadDim / 8][4];
  const int lane = threadIdx.x % kWarpSize;
  const int first_col = threadIdx.x / kWarpSize * 16;  ///< within the block's

  /// Calls `visit(own, stored)` for each element.  `columns` is S at the block's first column.
  template <class Visit>
  __device__ __forceinline__ void pair_with(float* columns, Visit visit) {
#pragma unroll
    for (int i = 0; i < kDeltaHeadDim / 2; ++i) {
      const int row = i / 4 * 8 + lane % 4 * 2 + i % 2;
      visit(matrix[i / 4][i % 4], columns[row * kDeltaHeadDim + first_col + i / 2 % 2 * 8 + lane / 4]);
    }
  }

  __device__ __forceinline__ void scale_by_row(Sums& sums, const float* factors) const {
#pragma unroll
    for (int eight = 0; eight < kRows / 8; ++eight) {
      const float2 two = *reinterpret_cast<const float2*>(factors + eight * 8 + lane % 4 * 2);
      sums[eight][0] *= two.x, sums[eight][1] *= two.y, sums[eight][2] *= two.x, sums[eight][3] *= two.y;
    }
  }

  /// sums += x lower^T, for a lower triangle.
  __device__ __forceinline__ static void add_triangle(Sums& sums, const Sums& x, SquareTile& lower) {
#pragma unroll
    for (int col = 0; col < kRows; col += 16) {
      uint32_t a[4], b[4];
      pack_a(a, x, col / 8);
#pragma unroll
      for (int row = col; row < kRows; row += 16) {
        lower.load_b(b, row, col);
        mma_bf16_pair(sums, row / 8, a, b);
      }
    }
  }

  __device__ __forceinline__ void read(Stage& stage, Sums& by_key, Sums& by_query) const {
#pragma unroll
    for (int col = 0; col < kDeltaHeadDim; col += 16) {
      uint32_t a[4], k[4], q[4];
      pack_a(a, matrix, col / 8);
#pragma unroll
      for (int row = 0; row < kRows; row += 16) {
        stage.k.load_b(k, row, col);
        stage.q.load_b(q, row, col);
        mma_bf16_pair(by_key, row / 8, a, k);
        mma_bf16_pair(by_query, row / 8, a, q);
      }
    }
    scale_by_row(by_key, stage.fades.since_start);
    scale_by_row(by_query, stage.fades.since_start);
  }

  /// x = V^T - x.
  __device__ __forceinline__ void subtract_from_values(Stage& stage, Sums& x) const {
#pragma unroll
    for (int row = 0; row < kRows; row += 16) {
      uint32_t v[4];
      stage.v.load_b_transposed(v, row, first_col);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float* two = &x[row / 8 + i % 2][i / 2 * 2];
        two[0] = low_bf16(v[i]) - two[0], two[1] = high_bf16(v[i]) - two[1];
      }
    }
  }

  __device__ __forceinline__ void write(Stage& stage, Sums& updates) {
    scale_by_row(updates, stage.fades.until_end);
    const float decay = stage.fades.since_start[kRows - 1];
#pragma unroll
    for (int i = 0; i < kDeltaHeadDim / 2; ++i) matrix[i / 4][i % 4] *= decay;
#pragma unroll
    for (int row = 0; row < kRows; row += 16) {
      uint32_t a[4], k[4];
      pack_a(a, updates, row / 8);
#pragma unroll
      for (int col = 0; col < kDeltaHeadDim; col += 16) {
        stage.k.load_b_transposed(k, row, col);
        mma_bf16_pair(matrix, col / 8, a, k);
      }
    }
  }

  __device__ __forceinline__ void store(const DeltaView& view, const Sums& results, int first_row, int col) const {
    const float unit = 1 / sqrtf(kDeltaHeadDim);
#pragma unroll
    for (int n = 0; n < kRows / 4; ++n) {
      const float* two = &results[n / 2][n % 2 * 2];
      const uint32_t pair = transpose_matrix(pack_bf16(two[0] * unit, two[1] * unit));
      const int row = first_row + n / 2 * 8 + lane / 4;
      if (row < view.run_rows) *view.out.at<uint32_t>(row, (col + first_col + n % 2 * 8) / 2 + lane % 4) = pair;
    }
  }
};

__global__ void __launch_bounds__(kThreads, 1) scan_chunks(const __grid_constant__ ChunkArgs args) {
  auto& stages = shared_storage<Stage[kStages]>();
  await_earlier_kernels();
  const DeltaView& view = args.view;
  const int head = blockIdx.x / 2, first_col = blockIdx.x % 2 * kCols;
  stages[0].start_copy(args, head, first_col, 0);
  float* columns = view.matrix(view.sequences[0], head) + first_col;
  const bool is_fresh = view.positions[0] == 0;
  WarpState warp;
  warp.pair_with(columns, [&](float& own, const float& stored) { own = is_fresh ? 0 : stored; });

  for (int chunk = 0; chunk < args.chunks; ++chunk) {
    await_copies<0>();
    __syncthreads();
    if (chunk + 1 < args.chunks) stages[(chunk + 1) % kStages].start_copy(args, head, first_col, chunk + 1);
    Stage& stage = stages[chunk % kStages];
    Sums surprises = {}, results = {}, updates = {};
    warp.read(stage, surprises, results);
    warp.subtract_from_values(stage, surprises);
    WarpState::add_triangle(updates, surprises, stage.t);
    WarpState::add_triangle(results, updates, stage.p);
    warp.store(view, results, chunk * kRows, head * kDeltaHeadDim + first_col);
    warp.write(stage, updates);
  }
  warp.pair_with(columns, [](const float& own, float& stored) { stored = own; });
}

}  // namespace

bool has_room_for_delta_chunks(const gpu::Properties& card) {
  static_assert(kStages * sizeof(Stage) <= 163 * 1024, "an A100's limit; cards not named below have 99 KB");
  return card.capability == 80 || card.capability == 87 || card.capability / 10 == 9 || card.capability / 10 == 10;
}

void delta_chunks(Context& ctx, const DeltaNetCall& call, const Tensor& convolved, const Tensor& gates) {
  ctx.note_use("sm80.delta_chunks");
  const int heads = call.weights.sizes.value_heads;
  const auto chunks = static_cast<int>(ceil_div(convolved.rows(), kRows));
  const Tensor relations = ctx.empty({int64_t{heads} * chunks * kRows, 2 * kRows}, DType::bf16);
  const Tensor fades = ctx.empty({int64_t{heads} * chunks, sizeof(Fades)}, DType::u8);
  const ChunkArgs args{DeltaView(call, convolved, gates), relations, fades.data<Fades>(), chunks};
  launch(ctx, relate_chunks, {.blocks_x = heads, .blocks_y = chunks, .threads = kThreads}, args);
  launch(ctx, scan_chunks, {.blocks_x = 2 * heads, .threads = kThreads, .shared_bytes = kStages * sizeof(Stage)}, args);
}

}  // namespace halfbyte::kernels::sm80
