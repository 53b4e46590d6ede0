#include "formats/hadamard.h"
#include "kernels/gpu/alignment.h"
#include "kernels/gpu/generic/generic.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/weights.cuh"

namespace halfbyte::kernels {
namespace {

constexpr int kThreads = 128;

// Runs `operation(row, col)` on every `Operation::kStep`th column of a matrix.
template <class Operation>
__global__ void for_each(const Operation operation) {
  await_earlier_kernels();
  const int64_t col = (int64_t{blockIdx.y} * kThreads + threadIdx.x) * Operation::kStep;
  if (col < operation.cols) operation(blockIdx.x, col);
}

template <class Operation>
void launch_for_each(Context& ctx, int64_t rows, const Operation& operation) {
  launch(ctx, for_each<Operation>,
         {.blocks_x = rows, .blocks_y = ceil_div(operation.cols, kThreads * Operation::kStep), .threads = kThreads},
         operation);
}

struct Embed {
  static constexpr int kStep = 1;
  int64_t cols;
  const int32_t* ids;
  MatrixView table;
  Rows out;

  __device__ void operator()(int64_t row, int64_t col) const {
    const int64_t id = ids[row];
    out.store(row, col, table.code(id, col) * (table.block_scale(id, col) * table.global_scales[id]));
  }
};

struct Map {
  static constexpr int kStep = 1;
  int64_t cols;
  Unary function;
  Rows x, out;

  __device__ void operator()(int64_t row, int64_t col) const {
    const float value = x.load(row, col);
    out.store(row, col, function == Unary::silu ? silu(value) : value);
  }
};

template <int kWidth>
struct AddResidual {
  static constexpr int kStep = kWidth;
  int64_t cols;
  Rows base, gate, y, out;
  const int32_t* table_rows;

  __device__ void operator()(int64_t row, int64_t col) const {
    if constexpr (kWidth == 1) {
      out.store(row, col,
                add_gated(base.load(row, col), gate ? gate.load(table_rows[row], col) : 1, y.load(row, col), out));
    } else {
      Chunk sum = base.load_chunk(row, col);
      const Chunk values = y.load_chunk(row, col);
      const Chunk gates = gate ? gate.load_chunk(table_rows[row], col) : Chunk{};
#pragma unroll
      for (int i = 0; i < kChunk; ++i) sum[i] = add_gated(sum[i], gate ? gates[i] : 1, values[i], out);
      out.store_chunk(row, col, sum);
    }
  }
};

struct RopeTable {
  static constexpr int kStep = 1;
  int64_t cols;
  const int32_t* positions;
  const float* frequencies;
  float amplitude;
  float2* out;

  __device__ void operator()(int64_t row, int64_t pair) const {
    const float angle = static_cast<float>(positions[row]) * frequencies[pair];
    out[row * cols + pair] = make_float2(amplitude * cosf(angle), amplitude * sinf(angle));
  }
};

struct AppendToCache {
  static constexpr int kStep = 1;
  int64_t cols;
  Rows k, v, keys, values;
  const int32_t* sequences;
  const int32_t* positions;
  const int32_t* first_slots;
  int head_dim;

  __device__ void operator()(int64_t row, int64_t col) const {
    const int channel = static_cast<int>(col);
    const int64_t slot = positions[row] + (first_slots != nullptr ? first_slots[sequences[row]] : 0);
    keys.store(channel / head_dim, slot * head_dim + channel % head_dim, k.load(row, col));
    values.store(channel / head_dim, slot * head_dim + channel % head_dim, v.load(row, col));
  }
};

constexpr int kRotatedSpan = 4096;

struct RotateArgs {
  Rows x, out;
  int64_t cols;
  int group;
};

__global__ void rotate_spans(const RotateArgs args) {
  __shared__ float span[kRotatedSpan];
  await_earlier_kernels();
  const int64_t first = int64_t{blockIdx.y} * kRotatedSpan;
  const int count = static_cast<int>(min(int64_t{kRotatedSpan}, args.cols - first));
  for (int i = threadIdx.x; i < count; i += blockDim.x) span[i] = args.x.load(blockIdx.x, first + i);
  float norm = 1;
  for (int step = 1; step < args.group; step *= 4, norm /= 2) {
    __syncthreads();
    for (int i = threadIdx.x; i < count / 4; i += blockDim.x) {
      float* v = span + (i & -step) * 4 + (i & (step - 1));
      hadamard4(v[0], v[step], v[2 * step], v[3 * step]);
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += blockDim.x) args.out.store(blockIdx.x, first + i, span[i] * norm);
}

}  // namespace

void Generic::embed(Context& ctx, const Tensor& ids, const QuantMatrix& table, const Tensor& out) const {
  launch_for_each(ctx, out.rows(), Embed{out.cols(), ids.data<int32_t>(), table.view(), out});
}

void Generic::map(Context& ctx, Unary function, const Tensor& x, const Tensor& out) const {
  launch_for_each(ctx, out.rows(), Map{out.cols(), function, x, out});
}

void Generic::rotate_groups(Context& ctx, const Tensor& x, int64_t group, const Tensor& out) const {
  launch(ctx, rotate_spans, {.blocks_x = x.rows(), .blocks_y = ceil_div(x.cols(), kRotatedSpan)},
         RotateArgs{x, out, x.cols(), static_cast<int>(group)});
}

void Generic::add_residual(Context& ctx, const Residual& residual, const Tensor& y, const Tensor& out) const {
  const int32_t* table_rows = residual.table_rows.data<int32_t>();
  if (out.cols() % kChunk == 0 && is_aligned(residual.base) && is_aligned(residual.gate) && is_aligned(y) &&
      is_aligned(out)) {
    launch_for_each(ctx, out.rows(), AddResidual<kChunk>{out.cols(), residual.base, residual.gate, y, out, table_rows});
  } else {
    launch_for_each(ctx, out.rows(), AddResidual<1>{out.cols(), residual.base, residual.gate, y, out, table_rows});
  }
}

void Generic::rope_table(Context& ctx, const Tensor& positions, const Tensor& frequencies, float amplitude,
                         const Tensor& out) const {
  launch_for_each(ctx, out.rows(),
                  RopeTable{frequencies.size(), positions.data<int32_t>(), frequencies.data<float>(), amplitude,
                            out.data<float2>()});
}

void Generic::append_to_cache(Context& ctx, const Heads& heads, const TokenPositions& places,
                              const KvCache& cache) const {
  launch_for_each(ctx, heads.k.rows(),
                  AppendToCache{heads.k.cols(), heads.k, heads.v, cache.keys, cache.values,
                                places.sequences.data<int32_t>(), places.positions.data<int32_t>(),
                                cache.first_slots.data<int32_t>(), static_cast<int>(heads.head_dim)});
}

}  // namespace halfbyte::kernels
