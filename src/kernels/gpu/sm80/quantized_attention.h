// The operands of 8-bit attention, which Hopper's kernel reads too, and the kernel for other GPUs.
#pragma once

#include "kernels/backend.h"
#include "kernels/recipes.h"

namespace halfbyte::kernels::sm80 {

constexpr int kQuantizedHeadDim = 128;

/// Part of the factor that turns a logit into an f32 subnormal, whose bits are then the rounded integer.
constexpr float kKeyScaleFactor = 0x1p-64F;

/// Reorders each run of 16 keys so that the four whose scores one thread holds are neighbours, as an 8-bit MMA wants.
HB_HD constexpr int key_slot(int key) { return key / 16 * 16 + key % 8 / 2 * 4 + key % 16 / 8 * 2 + key % 2; }

/// One of q, k and v as an attention kernel reads it. A head starts `head_rows` rows and `head_bytes` bytes after
/// the one before, so heads may lie side by side or one after another.
struct HeadMatrix {
  Tensor values;
  int64_t head_rows = 0;
  int64_t head_bytes = 0;
};

/// A channel of V is about code * scale + mean. Both are f32 [key heads * head_dim].
struct ValueRange {
  Tensor means{};
  Tensor scales{};
};

/// `kernels/attention_recipe.h` says what the 8-bit forms hold. Their rows are padded to whole tiles with zeros.
struct AttentionOperands {
  HeadMatrix q;
  HeadMatrix k;
  HeadMatrix v;       ///< in E4M3, each tile is [channel][`key_slot`]
  Tensor q_scales{};  ///< f32 [heads, padded rows]
  Tensor k_scales{};  ///< f32 [key heads, padded rows], in the order of `key_slot`, times `kKeyScaleFactor`
  ValueRange v_range{};
  Tensor v_sums{};  ///< i64 [key heads * head_dim]: the sum of a channel's codes, in units of 2^-9
};

inline bool can_quantize_heads(DType dtype, int64_t head_dim) {
  return dtype == DType::bf16 && head_dim == kQuantizedHeadDim;
}

/// Applies `transform` and quantises, in one pass if it can. Otherwise q and k are transformed in place first.
AttentionOperands quantize_heads(Context& ctx, const Heads& heads, const HeadTransform& transform, AttentionMode mode);

ValueRange measure_values(Context& ctx, const Tensor& v);

/// The E4M3 part of `quantize_heads`.
void quantize_values(Context& ctx, const Tensor& v, AttentionOperands& operands);

/// True if the code that this GPU runs has the E4M3 MMA, which came with sm_89.
bool attends_in_e4m3(Context& ctx);

/// `heads` gives the sizes alone.
void attend(Context& ctx, const Heads& heads, const AttentionOperands& operands, AttentionMode mode, const Tensor& out);

}  // namespace halfbyte::kernels::sm80
