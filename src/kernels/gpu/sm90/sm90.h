#pragma once

#include "kernels/gpu/sm80/quantized_attention.h"
#include "kernels/gpu/sm80/sm80.h"

namespace halfbyte::kernels {

/// Hopper's own kernels: warp-specialised, fed by TMA, on `wgmma`.
class Sm90 : public Sm80 {
 public:
  void prepare(Context& ctx, const RowSource& source, const InputForm& form, const Prepared& out) const override;
  LinearPlan plan_linear(Context& ctx, const Prepared& x, const QuantMatrix& w,
                         const Epilogue& epilogue) const override;
  void linear(Context& ctx, const Gemm& gemm) const override;
  bool offers(Context& ctx, AttentionMode mode, DType dtype, int64_t head_dim) const override;
  void attention(Context& ctx, const Heads& heads, const AttentionOptions& options, const Tensor& out) const override;
  void block_sparse_attention(Context& ctx, const Heads& heads, const AttentionOptions& options,
                              const Tensor& out) const override;
  bool try_batched_attention(Context& ctx, const Heads& heads, int64_t sequences, const Tensor& out) const override;
  void indexed_attention(Context& ctx, const IndexedAttention& attention, const Tensor& out) const override;
  void expert_gemm(Context& ctx, const ExpertGemm& gemm) const override;
  void convolve_f16(Context& ctx, const Convolution& work) const override;
  bool try_grouped_linear(Context& ctx, const Tensor& x, const QuantMatrix& w, const Tensor& out) const override;

 protected:
  void dense_gemm(Context& ctx, const DenseOperand& x, const DenseOperand& w, const Epilogue& epilogue,
                  const Tensor& out) const override;
  void tuned_attention_backward(Context& ctx, const AttentionBackward& operands) const override;
  void delta_scan(Context& ctx, const DeltaNetCall& call, const Tensor& convolved,
                  const ChunkRelations& relations) const override;
};

namespace sm90 {

constexpr int kHeadDim = sm80::kQuantizedHeadDim;
constexpr int kNarrowHeadDim = 64;  ///< for exact attention alone

constexpr int kGemmOutputs = 256;  ///< of a tile

/// `Generic::dense_gemm` for bf16, i8 or e4m3 operands and a bf16 result, or all in f16. Every matrix is aligned. An x
/// that is several times as wide as w holds groups, each for its share of w's rows, in whole tiles and boxes.
void gemm(Context& ctx, const DenseOperand& x, const DenseOperand& w, const Epilogue& epilogue, const Tensor& out);

/// A GEMM of bf16 or interleaved E4M3 rows, of any partitions, with an even number of packed FP4 rows. Its epilogue
/// has at most a bias and a residual without a gate. The result and the residual `suit_packed_gemm`.
void packed_gemm(Context& ctx, const Gemm& gemm);
bool suits_packed_gemm(const Tensor& matrix);

/// `Backend::prepare` of plain bf16 rows in e4m3-token. Returns false, having done nothing, for other operands.
bool try_quantize_e4m3(Context& ctx, const RowSource& source, const InputForm& form, const Prepared& out);

/// `Backend::prepare` with rotations, or of a few rows in e4m3-token, in one launch.
void rotate_rows(Context& ctx, const RowSource& source, const InputForm& form, const Prepared& out);
bool can_rotate_rows(const RowSource& source, const InputForm& form, const Prepared& out);

/// The 8-bit modes. `heads` gives the sizes alone.
void attend(Context& ctx, const Heads& heads, const sm80::AttentionOperands& operands, AttentionMode mode,
            const Tensor& out);

/// Exact attention within each of `sequences` equal runs of the rows.
void attend_in_sequences(Context& ctx, const Heads& heads, int64_t sequences, const Tensor& out);

/// Exact attention with the log-sum-exp, and its backward pass, for heads of `kTunedHeadDim`.
void attend_keeping(Context& ctx, const Heads& heads, const AttentionOutput& result);
void attention_backward(Context& ctx, const AttentionBackward& operands);

void scan_chunks(Context& ctx, const DeltaNetCall& call, const Tensor& convolved, const ChunkRelations& relations);

}  // namespace sm90

}  // namespace halfbyte::kernels
