// What operations take and give. Unless a line says otherwise, tensors are on the context's device, activations are
// f32 or bf16, and a matrix may be a column slice of a wider one.
#pragma once

#include <array>

#include "core/options.h"
#include "core/tensor.h"
#include "formats/quant_matrix.h"
#include "kernels/block_sparse.h"

namespace halfbyte {

/// Row m becomes row * (1 + scale[i]) + shift[i], where i = table_rows[m]. Absent when `scale` is.
struct Modulation {
  Tensor scale{};       ///< [entries, cols], in the rows' dtype
  Tensor shift{};       ///< likewise
  Tensor table_rows{};  ///< i32 [rows]
};

/// Rows that are described but not yet computed, so that one kernel can compute and quantise them.
struct RowSource {
  enum class Kind : uint8_t { plain, norm, swiglu, add_norm, gate, gated_norm };

  Kind kind = Kind::plain;
  Tensor x{};
  Tensor gain{};
  float eps = 0;
  Modulation modulation{};
  Tensor other{};  ///< a second operand, shaped and typed as x
  Tensor sum{};    ///< likewise; a result that shares no memory with the operands

  static RowSource plain(const Tensor& x) { return {Kind::plain, x}; }
  /// x / sqrt(mean(x^2) + eps) * gain, then the modulation.  gain: f32 [cols]
  static RowSource norm(const Tensor& x, const Tensor& gain, float eps, const Modulation& modulation = {}) {
    return {Kind::norm, x, gain, eps, modulation};
  }
  /// silu(gate) * value, for x = [gate | value].
  static RowSource swiglu(const Tensor& x) { return {Kind::swiglu, x}; }
  /// The norm of the unrounded u = x + residual. Computing the rows also writes u to `sum`.
  static RowSource add_norm(const Tensor& x, const Tensor& residual, const Tensor& gain, float eps, const Tensor& sum) {
    return {Kind::add_norm, x, gain, eps, {}, residual, sum};
  }
  /// x * sigmoid(gate).
  static RowSource gate(const Tensor& x, const Tensor& gate) { return {Kind::gate, x, {}, 0, {}, gate}; }
  /// The norm of each head of x, times silu(gate).  gain: f32 [head_dim], shared by the heads
  static RowSource gated_norm(const Tensor& x, const Tensor& gate, const Tensor& gain, float eps) {
    return {Kind::gated_norm, x, gain, eps, {}, gate};
  }

  int64_t rows() const { return x.rows(); }
  int64_t cols() const { return kind == Kind::swiglu ? x.cols() / 2 : x.cols(); }
};

/// Merged layers with distinct rotations each read their own copy of the input: copy p feeds the outputs from
/// ends[p - 1] to ends[p]. Inner ends are multiples of `kTileRows`. With one copy the end means nothing.
struct Partitions {
  static constexpr int kMost = 4;

  int count = 1;
  std::array<int64_t, kMost> ends{};
};

/// One `PairRotation` for each partition, from `pack_rotations`. The arithmetic is f32, with no rounding between the
/// source's rows and the recipe's. Absent when `turns` is.
struct Rotations {
  Partitions partitions{};
  Tensor channel_scales{};  ///< f32 [partitions, cols]
  Tensor pairs{};           ///< u8 [partitions, rounds, cols]
  Tensor turns{};           ///< f32 [partitions, rounds, cols]: cosine and sine of each pair
  Tensor shuffles{};        ///< the same again for tuned GPU kernels (`shuffle_plan.h`), or absent

  explicit operator bool() const { return static_cast<bool>(turns); }
  int64_t rounds() const { return turns.dim(1); }
};

/// How a linear layer wants its input.
struct InputForm {
  Recipe recipe = Recipe::wide;
  Tensor channel_scales{};   ///< f32 [cols], or absent: multiplied in, with one rounding, before quantising
  float global_scale = 0;    ///< nvfp4: the stored scale, or 0 to take it from the largest value of all rows
  bool keep_source = false;  ///< also give the rows as they were before scaling and quantising
  Rotations rotations{};     ///< in place of `channel_scales`. Kernels get them with wide and e4m3-token only.
  bool any_order = false;    ///< only `ops::linear` will read the values, so they may be `interleaved`
  bool rates_rows = false;   ///< int8-hadamard without `rotations`: also give each row's `coarseness`
};

/// A linear layer's input: x[m, k] = values[m, k] * block_scales[m, k / block] * row_scales[m].
///
///   recipe         values                        block_scales     row_scales
///   wide           `dtype` [rows, cols]          absent           absent
///   int8-block     i8 [rows, padded_cols]        f32, per 32      absent
///   int8-hadamard  i8 [rows, padded_cols]        absent           f32 [rows]
///   e4m3-token     e4m3 [rows, cols]             absent           f32 [rows]
///   nvfp4          u8 [rows, cols / 2], low first  e4m3, per 16   f32 [rows], all equal
///   mxfp4          u8 [rows, cols / 2], low first  e8m0, per 32   absent
struct Prepared {
  Recipe recipe = Recipe::wide;
  DType dtype = DType::f32;  ///< of the rows before quantising
  int64_t rows = 0;
  int64_t cols = 0;
  Tensor values{};
  Tensor block_scales{};
  Tensor row_scales{};
  Tensor source{};           ///< `dtype` [rows, cols], if the form asked for it
  Partitions partitions{};   ///< `values` and the scales hold one copy after another, of `rows` rows each
  bool interleaved = false;  ///< column k of `values` stands at `interleaved_col(k)`
  Tensor coarseness{};       ///< f32 [rows], if the form asked for it: see `coarseness_of`

  /// The copy that partition `index` reads, as an input of its own.
  Prepared copy(int index) const;
};

/// Whether a GEMM with `w` can take an input in `recipe`. FP4 takes all.
bool takes_recipe(const QuantMatrix& w, Recipe recipe);

/// True if `recipe` rotates x just as ConvRot has rotated `w`, so that neither needs anything more.
bool shares_rotation(const QuantMatrix& w, Recipe recipe);

/// y becomes base + gate[table_rows[m]] * y, or base + y without a gate. Absent when `base` is.
struct Residual {
  Tensor base{};
  Tensor gate{};        ///< [entries, cols], in y's dtype
  Tensor table_rows{};  ///< i32 [rows]
};

/// What follows the sum x W^T. The LoRA and the bias are added in f32 before the one rounding to the output's
/// dtype. Then comes at most one of `swiglu` and `residual`, with the roundings that it has as a separate operation.
struct Epilogue {
  Tensor bias{};         ///< f32 [outputs]
  Tensor lora_input{};   ///< [rows, rank], in x's dtype: adds branch_input * branch_weight^T
  Tensor lora_weight{};  ///< [outputs, rank], likewise
  bool swiglu = false;   ///< outputs are [gate | value], and the result is half as wide
  Residual residual{};

  bool is_plain() const { return !swiglu && !residual.base; }
};

enum class GemmKernel : uint8_t {
  plain,          ///< the CPU's kernels; on a GPU a GEMV, or a dense GEMM on the weight expanded into scratch
  plain_e4m3,     ///< that dense GEMM, with both operands in E4M3
  strips,         ///< streams FP4, 8-bit or bf16 weights past a few rows that it holds in shared memory
  packed_mma,     ///< decodes FP4 weights in registers, for `mma.sync`
  packed_wgmma,   ///< likewise, for `wgmma`
  eight_bit_mma,  ///< decodes INT8 or FP8 weights in registers, for `mma.sync`
  block_scaled,   ///< FP4 tensor cores
};

/// How a backend runs one GEMM. A plan needs only sizes and formats, so its operands may lack their tensors.
struct LinearPlan {
  GemmKernel kernel = GemmKernel::plain;
  bool interleaved = false;       ///< the order that x is best prepared in. It depends on x alone.
  bool joins_partitions = false;  ///< the kernel takes all of x's partitions at once, and otherwise one at a time
  bool fuses_epilogue = false;    ///< it can apply the epilogue's SwiGLU or residual
  int64_t scratch_bytes = 0;      ///< a bound on what it takes from the arena
};

struct Gemm {
  const Prepared& x;
  const QuantMatrix& w;  ///< as stored: x has had its `rotation_group` applied
  const Epilogue& epilogue;
  const Tensor& out;  ///< [rows, outputs], in x's dtype or f32. It may be the residual's base.
};

/// A GEMM in the `wide` recipe that computes its own input, with the bits that preparing it would give.
struct SourceGemm {
  const RowSource& x;
  const QuantMatrix& w;
  const Epilogue& epilogue;
  const Tensor& out;
  const Tensor& kept;  ///< receives the rows of x, unless it is absent
};

/// Attention's operands, each [rows, heads * head_dim]. Query head h reads key head h / (query heads / key heads).
struct Heads {
  Tensor q;
  Tensor k;
  Tensor v;
  int64_t head_dim;

  int64_t query_heads() const { return q.cols() / head_dim; }
  int64_t key_heads() const { return k.cols() / head_dim; }
};

/// What happens to each head of q and k before the scores: an RMS norm, then RoPE, in f32 with one rounding.
struct HeadTransform {
  Tensor q_gain{};  ///< f32 [head_dim]; no norm if absent
  Tensor k_gain{};
  float eps = 0;
  /// f32 [rows, pairs, 2] of (cos, sin), or absent. Channel j turns with channel j + pairs; later ones pass through.
  Tensor rotation{};

  bool is_identity() const { return !q_gain && !rotation; }
};

/// The options of unmasked attention.
struct AttentionOptions {
  HeadTransform transform{};  ///< may overwrite q and k
  AttentionMode mode = AttentionMode::exact;
  BlockSparsity sparsity{};
  int64_t sequence_rows = 0;  ///< the rows are sequences of this length, each attending within itself; 0 for one
  Tensor log_sums{};          ///< f32 [heads, rows], or absent: receives each query's log-sum-exp
};

/// What attention's backward pass needs of its forward pass, beside q, k and v.
struct AttentionOutput {
  Tensor out{};       ///< shaped as q
  Tensor log_sums{};  ///< f32 [heads, rows]: log(sum(exp(logits))) of each query
};

/// The sequence and position of each token of a step. Lengths follow from these, so the host holds none. Only copies
/// write them, so a kernel that starts early may read them at once.
struct TokenPositions {
  Tensor sequences;      ///< i32 [rows]
  Tensor positions;      ///< i32 [rows]
  bool one_run = false;  ///< the rows are consecutive positions of one sequence, as in prefill

  /// True if each row is of another sequence.
  bool has_single_rows() const { return !one_run || positions.size() == 1; }
};

/// One layer's keys and values, each [key heads, slots, head_dim] in the activations' dtype. Position p of sequence s
/// is in slot first_slots[s] + p. Slots beyond a row's own may hold anything, NaN included.
struct KvCache {
  Tensor keys;
  Tensor values;
  Tensor first_slots{};  ///< i32 [sequences], which only copies write; absent for one sequence at slot 0
};

/// One step of attention over a cache, from the heads as their GEMM leaves them.
struct AttentionStep {
  const Heads& heads;
  const HeadTransform& transform;
  const TokenPositions& places;
  const KvCache& cache;
  int64_t window;
  const Tensor& sinks;
};

enum class Unary : uint8_t { identity, silu };
enum class Gelu : uint8_t { tanh, erf };

}  // namespace halfbyte
