#pragma once

#include "kernels/gpu/generic/generic.h"

namespace halfbyte::kernels {

/// Tensor-core kernels for sm_80 and every later card: `mma.sync` for small products and attention, cuBLASLt for
/// large products.
class Sm80 : public Generic {
 public:
  void linear(Context& ctx, const Product& product) const override;
  bool fuses(Context& ctx, const Prepared& x, const QuantMatrix& w, const Epilogue& epilogue) const override;
  void cached_attention(Context& ctx, const Tensor& q, const RowPlaces& places, const KvCache& cache, int64_t window,
                        const Tensor& out) const override;
  void attention(Context& ctx, const Heads& heads, const HeadTransform& transform, AttentionMode mode,
                 const Tensor& out) const override;
  bool offers(Context& ctx, AttentionMode mode, DType dtype, int64_t head_dim) const override;

 protected:
  /// True if the product reads the packed weight, and does not expand it.
  static bool reads_packed(const Prepared& x, const QuantMatrix& w);

  DenseOperand expand(Context& ctx, const QuantMatrix& w, Recipe recipe, DType operand) const override;
  void dense_product(Context& ctx, const DenseOperand& x, const DenseOperand& w, const Epilogue& epilogue,
                     const Tensor& out) const override;
  void multiply(Context& ctx, const Tensor& a, const Tensor& b, const Tensor& sums) const override;
};

namespace sm80 {

/// A product of few bf16 rows with packed FP4 weights. For SwiGLU, gate and value are whole tiles.
void packed_product(Context& ctx, const Product& product);

}  // namespace sm80
}  // namespace halfbyte::kernels
