#pragma once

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

constexpr int kHeadDim = 128;
constexpr int kNarrowHeadDim = 64;  ///< for exact attention alone

/// Part of the factor that turns a logit into an f32 subnormal, whose bits are then the rounded integer.
constexpr float kKeyScaleFactor = 0x1p-64F;

/// Reorders each run of 16 keys so that the four whose scores one thread holds are neighbours, as an 8-bit MMA wants.
HB_HD constexpr int key_slot(int key) { return key / 16 * 16 + key % 8 / 2 * 4 + key % 16 / 8 * 2 + key % 2; }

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

/// One of q, k and v as the attention kernel reads it. A head starts `head_rows` rows and `head_bytes` bytes after
/// the one before, so heads may lie side by side or one after another.
struct HeadMatrix {
  Tensor values;
  int64_t head_rows = 0;
  int64_t head_bytes = 0;
};

/// `kernels/attention_recipe.h` says what the 8-bit forms hold. Their rows are padded to whole tiles with zeros.
struct AttentionOperands {
  HeadMatrix q;
  HeadMatrix k;
  HeadMatrix v;       ///< in E4M3, each tile is [channel][`key_slot`]
  Tensor q_scales{};  ///< f32 [heads, padded rows]
  Tensor k_scales{};  ///< f32 [key heads, padded rows], in the order of `key_slot`, times `kKeyScaleFactor`
  Tensor v_means{};   ///< f32 [key heads * head_dim]
  Tensor v_scales{};  ///< likewise
  Tensor v_sums{};    ///< likewise, i64: the sum of a channel's codes, in units of 2^-9
};

/// Applies `transform`, which `HeadTransformView` can take, and quantises in the same pass. Changes none of `heads`.
AttentionOperands quantize_heads(Context& ctx, const Heads& heads, const HeadTransform& transform, AttentionMode mode);
bool can_fuse_transform(const Heads& heads, const HeadTransform& transform);

/// The E4M3 part of `quantize_heads`.
void quantize_values(Context& ctx, const Tensor& v, AttentionOperands& operands);

/// The 8-bit modes. `heads` gives the sizes alone.
void attend(Context& ctx, const Heads& heads, const AttentionOperands& operands, AttentionMode mode, const Tensor& out);

/// True if `attend_in_sequences` can take these heads.
bool attends_in_place(const Heads& heads);
/// Exact attention within each of `sequences` equal runs of the rows.
void attend_in_sequences(Context& ctx, const Heads& heads, int64_t sequences, const Tensor& out);

}  // namespace sm90
}  // namespace halfbyte::kernels
