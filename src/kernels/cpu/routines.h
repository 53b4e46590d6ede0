// What the backend's entries, or drivers, ask of one instruction set.
//
// The drivers own tensors, threads and scratch memory, and are compiled once. The routines in simd/ do the arithmetic
// and are compiled once for each instruction set. They see only the plain structs below: a library template or an
// inline function that they shared with other code could reach the linker in a form that the processor cannot run.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/options.h"
#include "formats/matrix_view.h"

namespace halfbyte::kernels::cpu {

/// A tensor's rows. Absent when `data` is null.
struct Rows {
  std::byte* data;
  int64_t stride_bytes;
  DType dtype;

  template <class Element = std::byte>
  HB_HD Element* row(int64_t index) const {
    return reinterpret_cast<Element*>(data + index * stride_bytes);
  }
};

struct Range {
  int64_t begin;
  int64_t end;

  HB_HD int64_t size() const { return end - begin; }
};

/// A `Prepared`.
struct PreparedRows {
  Recipe recipe;
  int64_t cols;
  Rows values;
  Rows block_scales;
  float* row_scales;
  float* coarseness = nullptr;
};

/// `RowSource::Kind`.
enum class Producer : uint8_t { plain, norm, swiglu, add_norm, gate, gated_norm };

/// `Rotations`. Absent when `partitions` is 0.
struct RotationArgs {
  int64_t partitions;
  int64_t rounds;
  int64_t rows;  ///< of one partition's copy
  const float* channel_scales;
  const uint8_t* pairs;
  const float* turns;
};

/// A rotation takes rows side by side, one in each lane. No instruction set has more lanes than this.
constexpr int64_t kMostRotatedRows = 16;

/// A `RowSource`, an `InputForm` and their results. The scratch holds a row, rounded up to `kHadamardGroup`, and a
/// vector more; for rotations, twice `kMostRotatedRows` rows.
struct PrepareArgs {
  Producer producer;
  Rows x;
  Rows other;
  Rows sum;
  const float* gain;
  int64_t gain_cols;
  float eps;
  Rows scale;
  Rows shift;
  const int32_t* table_rows;
  const float* channel_scales;
  RotationArgs rotations;
  float global_scale;
  PreparedRows out;
  Rows source;
};

struct ResidualArgs {
  Rows base;
  Rows gate;
  const int32_t* table_rows;
  Rows y;
  Rows out;
  int64_t cols;
};

/// The transform of q or of k.
struct HeadArgs {
  Rows x;
  int64_t heads;
  int64_t head_dim;
  const float* gain;
  float eps;
  const float* rotation;
  int64_t pairs;
};

/// How a GEMM is summed: FP4 weights by 8-bit integers or by f32, or row-major weights by f32 or by 8-bit integers.
enum class Method : uint8_t { fp4_int8, fp4_wide, dense, dense_int8 };

/// GEMMs take FP4 codes doubled and E4M3 scales divided by 256. This factor puts that right.
HB_HD constexpr float fp4_unit(int64_t block_cols) { return block_cols == kNvfp4Block ? 128 : 0.5F; }

/// Thirty-two activations as the integer GEMM reads them.
struct Int8Block {
  int8_t codes[kTileCols];  ///< of every 8 columns, the even ones and then the odd ones, as the weights' nibbles come
  int32_t seeds[2];         ///< for each weight block: the sum to start from, which cancels the weights' offset
  float scales[2];          ///< for each weight block, times `fp4_unit`
};

/// The columns that a method takes at a time. Their weights, once decoded, fill half of a 32 KB first-level cache.
HB_HD constexpr int64_t chunk_cols(Method method) { return method == Method::fp4_wide ? 128 : 512; }

/// Bytes of one row in one chunk.
HB_HD constexpr int64_t chunk_bytes(Method method) {
  return method == Method::fp4_int8 ? chunk_cols(method) / kTileCols * int64_t{sizeof(Int8Block)}
                                    : chunk_cols(method) * int64_t{sizeof(float)};
}

/// Activations as [chunk][row][column in chunk], so that a pass over the rows reads one stream. The elements are
/// `Int8Block` or f32, with zeros up to a multiple of 32 columns.
struct PackedInput {
  Method method;
  std::byte* data;
  int64_t rows;

  template <class Element>
  HB_HD Element* at(int64_t row, int64_t col) const {
    return reinterpret_cast<Element*>(data + (col / chunk_cols(method) * rows + row) * chunk_bytes(method));
  }
};

/// The most rows that one call of `Routines::multiply` takes.
constexpr int64_t kMostGemmRows = 256;

struct CpuGemmArgs {
  PackedInput x;
  Recipe recipe;
  const float* row_scales;  ///< null for all 1
  MatrixView w;
  Rows codes;  ///< of row-major weights
  PackedInput lora_input;
  Rows lora_weight;
  int64_t rank;  ///< 0 without a LoRA
  const float* bias;
  Rows out;

  // For `Method::dense_int8`, which does not pack x:
  Rows x_codes;
  bool is_rotated;  ///< the weight is stored so
  float* scratch;   ///< `int8_scratch_floats` of this task's own
};

/// A tile of int8 weights, and a row of f32.
HB_HD constexpr int64_t int8_scratch_floats(int64_t padded_cols) { return (kTileRows / 4 + 1) * padded_cols; }

/// Attention takes keys in chunks that begin at multiples of this, whichever queries it is given.
constexpr int64_t kKeyChunk = 128;

struct KeyRun {
  Range keys;
  const float* biases;  ///< added to their scores; or null
};

/// Some rows of some query heads that read one key head.
struct AttentionArgs {
  Rows q;    ///< at the first row and head
  Rows out;  ///< likewise
  int64_t rows;
  int64_t heads;
  int64_t head_dim;
  Rows keys;
  Rows values;
  const int32_t* positions;  ///< of the rows, rising; null to see all `key_count` keys
  int64_t key_count;
  int64_t window;
  const float* sinks;  ///< for each head, the score of one more key whose value is zero; or null
  const KeyRun* runs;  ///< the only keys to attend, of `key_count`; or null
  int64_t run_count;
};

/// Scratch floats for `queries` rows times heads: each one's query, sums, scores and state, then two chunks.
HB_HD constexpr int64_t attention_scratch_floats(int64_t queries, int64_t head_dim) {
  const int64_t channels = round_up(head_dim, kTileRows);
  return queries * (2 * channels + kKeyChunk + 2 * int64_t{kTileRows}) + (kKeyChunk + kTileRows) * channels;
}

struct Routines {
  void (*prepare)(const PrepareArgs& args, Range rows, float* scratch);
  /// The largest magnitude among the values that `prepare` would quantise.
  float (*find_amax)(const PrepareArgs& args, Range rows, float* scratch);
  void (*convert)(const Rows& x, const Rows& out, int64_t cols, bool silu, Range rows);
  void (*rotate_rows)(const Rows& x, const Rows& out, int64_t cols, int64_t group, Range rows, float* scratch);
  void (*add_residual)(const ResidualArgs& args, Range rows);
  void (*transform_heads)(const HeadArgs& args, Range rows, float* scratch);

  /// `block_cols` is the weight's.
  void (*pack_input)(const PreparedRows& x, int64_t block_cols, const PackedInput& packed, Range rows);
  /// Fills `rows` of the result in `tiles` of `kTileRows` outputs.
  void (*multiply)(const CpuGemmArgs& args, Range rows, Range tiles);

  void (*attend)(const AttentionArgs& args, float* scratch);
};

namespace portable {
extern const Routines kRoutines;
}
namespace avx2 {
extern const Routines kRoutines;
}
namespace avx512 {
extern const Routines kRoutines;
}

}  // namespace halfbyte::kernels::cpu
