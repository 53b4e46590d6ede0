#pragma once

#include "kernels/gpu/sm80/quantized_attention.h"
#include "kernels/gpu/sm80/sm80.h"

namespace halfbyte::kernels {

/// Hopper's own kernels: warp-specialised, fed by TMA, on `wgmma`.
class Sm90 : public Sm80 {
 public:
  void prepare(Context& ctx, const RowSource& source, const InputForm& form, const Prepared& out) const override;
  bool interleaves(const Prepared& x) const override;
  bool joins_partitions(Context& ctx, const Prepared& x, const QuantMatrix& w, const Epilogue& epilogue) const override;
  void linear(Context& ctx, const Product& product) const override;
  bool fuses(Context& ctx, const Prepared& x, const QuantMatrix& w, const Epilogue& epilogue) const override;
  void attention(Context& ctx, const Heads& heads, const HeadTransform& transform, AttentionMode mode,
                 const Tensor& out) const override;
  bool offers(Context& ctx, AttentionMode mode, DType dtype, int64_t head_dim) const override;

 protected:
  void dense_product(Context& ctx, const DenseOperand& x, const DenseOperand& w, const Epilogue& epilogue,
                     const Tensor& out) const override;
};

namespace sm90 {

constexpr int kHeadDim = sm80::kQuantizedHeadDim;
constexpr int kNarrowHeadDim = 64;  ///< for exact attention alone

constexpr int kGemmOutputs = 256;  ///< of a tile

/// `Generic::dense_product` for bf16, i8 or e4m3 operands and a bf16 result. Every matrix is aligned. An x that is
/// several times as wide as w holds groups, each for its share of w's rows, in whole tiles and boxes.
void gemm(Context& ctx, const DenseOperand& x, const DenseOperand& w, const Epilogue& epilogue, const Tensor& out);

/// A product of bf16 or interleaved E4M3 rows, of any partitions, with an even number of packed FP4 rows. Its epilogue
/// has at most a bias and a residual without a gate. The result and the residual `suit_packed_gemm`.
void packed_gemm(Context& ctx, const Product& product);
bool suits_packed_gemm(const Tensor& matrix);

/// `Kernels::prepare` of plain bf16 rows in e4m3-token. Returns false, having done nothing, for other operands.
bool try_quantize_e4m3(Context& ctx, const RowSource& source, const InputForm& form, const Prepared& out);

/// `Kernels::prepare` with rotations, or of a few rows in e4m3-token, in one launch.
void rotate_rows(Context& ctx, const RowSource& source, const InputForm& form, const Prepared& out);
bool can_rotate_rows(const RowSource& source, const InputForm& form, const Prepared& out);

/// The 8-bit modes. `heads` gives the sizes alone.
void attend(Context& ctx, const Heads& heads, const sm80::AttentionOperands& operands, AttentionMode mode,
            const Tensor& out);

/// True if `attend_in_sequences` can take these heads.
bool attends_in_place(const Heads& heads);
/// Exact attention within each of `sequences` equal runs of the rows.
void attend_in_sequences(Context& ctx, const Heads& heads, int64_t sequences, const Tensor& out);

}  // namespace sm90
}  // namespace halfbyte::kernels
