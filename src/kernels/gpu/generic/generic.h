#pragma once

#include "kernels/kernels.h"

namespace halfbyte::kernels {

/// An operand of a dense product: values[i, k] * scales[i], with `scales` absent for 1.
struct DenseOperand {
  Tensor values;
  Tensor scales;
};

/// GPU kernels for every dtype and size, with no tensor cores and no library.
class Generic : public Kernels {
 public:
  void prepare(Context& ctx, const RowSource& source, const InputForm& form, const Prepared& out) const override;
  void linear(Context& ctx, const Product& product) const override;
  void embed(Context& ctx, const Tensor& ids, const QuantMatrix& table, const Tensor& out) const override;
  void map(Context& ctx, Unary function, const Tensor& x, const Tensor& out) const override;
  void rotate_groups(Context& ctx, const Tensor& x, int64_t group, const Tensor& out) const override;
  void add_residual(Context& ctx, const Residual& residual, const Tensor& y, const Tensor& out) const override;
  void rope_table(Context& ctx, const Tensor& positions, const Tensor& frequencies, float amplitude,
                  const Tensor& out) const override;
  void transform_heads(Context& ctx, const Heads& heads, const HeadTransform& transform) const override;
  void append_to_cache(Context& ctx, const Heads& heads, const RowPlaces& places, const KvCache& cache) const override;
  void cached_attention(Context& ctx, const Tensor& q, const RowPlaces& places, const KvCache& cache, int64_t window,
                        const Tensor& out) const override;
  void attention(Context& ctx, const Heads& heads, const HeadTransform& transform, AttentionMode mode,
                 const Tensor& out) const override;

 protected:
  /// The narrowest of f32, bf16 and i8 that holds both operands of x's recipe.
  static DType operand_dtype(const Prepared& x);

  /// Weight rows that fit the scratch buffer. SwiGLU can be an epilogue only if all do.
  static int64_t outputs_per_expansion(const Prepared& x, DType operand);

  /// Expands the weight into bounded scratch as `operand`, widens x likewise, and hands them to `dense_product`.
  void linear_expanded(Context& ctx, const Product& product, DType operand) const;

  /// The weight as `recipe` rounds it, as a dense matrix of `operand`. A dense weight of that type is not copied.
  virtual DenseOperand expand(Context& ctx, const QuantMatrix& w, Recipe recipe, DType operand) const;

  /// out = epilogue(x w^T). This version goes through `multiply` and a buffer of sums.
  virtual void dense_product(Context& ctx, const DenseOperand& x, const DenseOperand& w, const Epilogue& epilogue,
                             const Tensor& out) const;

  /// sums = a b^T, in f32 for f32 and bf16 operands and in i32 for i8.
  virtual void multiply(Context& ctx, const Tensor& a, const Tensor& b, const Tensor& sums) const;
};

namespace generic {

/// `Generic::prepare` for a source with one operand and a form without rotations.
void produce_rows(Context& ctx, const RowSource& source, const InputForm& form, const Prepared& out);

/// The same for a source with two operands. Returns false, having done nothing, for a form that takes two steps.
bool try_gated_rows(Context& ctx, const RowSource& source, const InputForm& form, const Prepared& out);

/// out: f32 or bf16 [partitions * rows, cols]
void turn_pairs(Context& ctx, const Tensor& x, const Rotations& rotations, const Tensor& out);

/// x, copied unless it has that order already.
Prepared in_order(Context& ctx, Prepared x, bool interleaved);

/// The int8-hadamard case of `Generic::expand`.
DenseOperand expand_rotated(Context& ctx, const QuantMatrix& w);

/// Rows `begin` to `end` of x with their block scales multiplied in, as `operand`. Values of that type are not copied.
DenseOperand widen(Context& ctx, const Prepared& x, int64_t begin, int64_t end, DType operand);

/// A product of a few rows that reads any format directly. Returns false, having done nothing, for other operands.
bool try_gemv(Context& ctx, const Product& product);

/// Applies the scales and the epilogue to finished sums. `branch_sums` is absent without a branch.
void finish(Context& ctx, const Tensor& sums, const Tensor& branch_sums, const Tensor& x_scales, const Tensor& w_scales,
            const Epilogue& epilogue, const Tensor& out);

}  // namespace generic
}  // namespace halfbyte::kernels
