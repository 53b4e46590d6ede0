// The delta rule in chunks, as GEMMs with the matrix S. With G the running sum of the log decays and
// D[i, j] = exp(G[i] - G[j]), row i writes u[i] = beta[i] (v[i] - exp(G[i]) k[i] S - sum over j < i of
// D[i, j] (k[i] . k[j]) u[j]). A chunk of one row is the recurrent form.
#include "kernels/cpu/delta_routines.h"
#include "kernels/cpu/simd/simd.h"

namespace halfbyte::kernels::cpu::HB_ISA {
namespace {

float dot(const float* a, const float* b, int64_t count) {
  Floats sums{};
  for (int64_t i = 0; i < count; i += kLanes) sums = mul_add(load(a + i), load(b + i), sums);
  return sum_lanes(sums);
}

HB_HD void scale(float* values, int64_t count, float factor) {
  for (int64_t i = 0; i < count; i += kLanes) store(load(values + i) * factor, values + i);
}

void convolve_row(const ConvolveArgs& args, float* scratch) {
  for (int64_t col = 0; col < args.channels; col += kLanes) {
    Floats sums{};
    for (int64_t tap = 0; tap < args.taps; ++tap) {
      if (args.sources[tap] == nullptr) continue;
      sums = mul_add(load(args.filters + tap * args.channels + col),
                     load_part(args.sources[tap], args.dtype, col, kLanes), sums);
    }
    store(silu(sums), scratch + col);
  }
  for (float* head = scratch; head < scratch + args.normalized_channels; head += args.key_dim)
    scale(head, args.key_dim, 1 / __builtin_sqrtf(dot(head, head, args.key_dim) + args.eps));
  narrow(scratch, args.channels, args.dtype, args.out);
}

class Chunk {
 public:
  Chunk(const DeltaChunkArgs& args, float* scratch)
      : args_(args),
        rows_(args.rows),
        keys_(scratch),
        queries_(keys_ + rows_ * args.key_dim),
        faded_keys_(queries_ + rows_ * args.key_dim),
        values_(faded_keys_ + rows_ * args.key_dim),
        writes_(values_ + rows_ * args.value_dim),
        reads_(writes_ + rows_ * kTileRows) {
    for (int64_t i = 0; i < rows_; ++i) {
      widen(args.k.row(i), args.k.dtype, args.key_dim, keys_ + i * args.key_dim);
      widen(args.q.row(i), args.q.dtype, args.key_dim, queries_ + i * args.key_dim);
      widen(args.v.row(i), args.v.dtype, args.value_dim, values_ + i * args.value_dim);
    }
    relate_rows();
  }

  /// Columns do not mix, so each tile of them is finished while it is in the first-level cache.
  void advance_tile(int64_t col) {
    float* tile = args_.matrix + col;
    multiply_panel({keys_, args_.key_dim, tile, args_.value_dim, args_.key_dim, writes_, kTileRows, false}, 2 * rows_);
    for (int64_t i = 0; i < rows_; ++i) finish_row(i, col);
    for (int64_t d = 0; d < args_.key_dim; ++d) scale(tile + d * args_.value_dim, kTileRows, since_start_[rows_ - 1]);
    multiply_panel({faded_keys_, rows_, writes_, kTileRows, rows_, tile, args_.value_dim, true}, args_.key_dim);
  }

 private:
  void relate_rows() {
    const int64_t width = args_.key_dim;
    float since[kDeltaChunk];  // row i of D, as a running product: no difference of large sums is taken
    for (int64_t i = 0; i < rows_; ++i) {
      const float decay = __builtin_expf(args_.log_decays[i]);
      // Subnormal factors would slow every product after them.
      const auto fade = [&](float factor) { return factor * decay < 0x1p-60F ? 0 : factor * decay; };
      since_start_[i] = fade(i == 0 ? 1 : since_start_[i - 1]);
      for (int64_t j = 0; j <= i; ++j) {
        since[j] = j == i ? 1 : fade(since[j]);
        key_overlaps_[i][j] = since[j] * dot(keys_ + i * width, keys_ + j * width, width);
        query_overlaps_[i][j] = since[j] * dot(queries_ + i * width, keys_ + j * width, width);
      }
    }
    for (int64_t j = 0; j < rows_; ++j) {
      for (int64_t d = 0; d < width; ++d) faded_keys_[d * rows_ + j] = since[j] * keys_[j * width + d];
    }
  }

  /// Turns k[i] S into u[i], and q[i] S into the result.
  void finish_row(int64_t i, int64_t col) {
    const float unit = 1 / __builtin_sqrtf(static_cast<float>(args_.key_dim));
    HB_UNROLL for (int64_t lane = 0; lane < kTileRows; lane += kLanes) {
      Floats remembered = load(writes_ + i * kTileRows + lane) * since_start_[i];
      Floats read = load(reads_ + i * kTileRows + lane) * since_start_[i];
      for (int64_t j = 0; j < i; ++j) {
        const Floats earlier = load(writes_ + j * kTileRows + lane);
        remembered = mul_add(splat(key_overlaps_[i][j]), earlier, remembered);
        read = mul_add(splat(query_overlaps_[i][j]), earlier, read);
      }
      const Floats write = (load(values_ + i * args_.value_dim + col + lane) - remembered) * args_.strengths[i];
      store(write, writes_ + i * kTileRows + lane);
      store_part(mul_add(splat(query_overlaps_[i][i]), write, read) * unit, args_.out.row(i), args_.out.dtype,
                 col + lane, kLanes);
    }
  }

  const DeltaChunkArgs& args_;
  int64_t rows_;
  float* keys_;  ///< the queries follow, so that one GEMM takes both; likewise `reads_` after `writes_`
  float* queries_;
  float* faded_keys_;  ///< [key_dim, rows]: each key times the decay from its row to the last
  float* values_;
  float* writes_;
  float* reads_;
  float since_start_[kDeltaChunk] = {};
  float key_overlaps_[kDeltaChunk][kDeltaChunk] = {};
  float query_overlaps_[kDeltaChunk][kDeltaChunk] = {};
};

void advance_chunk(const DeltaChunkArgs& args, float* scratch) {
  Chunk chunk(args, scratch);
  for (int64_t col = 0; col < args.value_dim; col += kTileRows) chunk.advance_tile(col);
}

}  // namespace

const DeltaRoutines kDeltaRoutines{convolve_row, advance_chunk};

}  // namespace halfbyte::kernels::cpu::HB_ISA
