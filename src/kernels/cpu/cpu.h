// The CPU backend. Each entry splits its operation into tasks for the SIMD routines of the context's instruction set.
// Every result is computed by one task in an order that the split does not affect.
#pragma once

#include <algorithm>

#include "kernels/cpu/instruction_sets.h"
#include "kernels/cpu/routines.h"
#include "kernels/reference/reference.h"

/// Reports a kernel under the context's instruction set, such as "avx2.linear_int8".
#define HB_NOTE_CPU_KERNEL(ctx, name) note_kernel(ctx, {"portable." name, "avx2." name, "avx512." name})

namespace halfbyte::kernels::cpu {

class Cpu final : public Reference {
 public:
  void prepare(Context& ctx, const RowSource& source, const InputForm& form, const Prepared& out) const override;
  void linear(Context& ctx, const Gemm& gemm) const override;
  void embed(Context& ctx, const Tensor& ids, const QuantMatrix& table, const Tensor& out) const override;
  void map(Context& ctx, Unary function, const Tensor& x, const Tensor& out) const override;
  void rotate_groups(Context& ctx, const Tensor& x, int64_t group, const Tensor& out) const override;
  void add_residual(Context& ctx, const Residual& residual, const Tensor& y, const Tensor& out) const override;
  void transform_heads(Context& ctx, const Heads& heads, const HeadTransform& transform) const override;
  void cached_attention(Context& ctx, const Tensor& q, const TokenPositions& places, const KvCache& cache,
                        int64_t window, const Tensor& sinks, const Tensor& out) const override;
  void attention(Context& ctx, const Heads& heads, const AttentionOptions& options, const Tensor& out) const override;
  void block_sparse_attention(Context& ctx, const Heads& heads, const AttentionOptions& options,
                              const Tensor& out) const override;
  void score_keys(Context& ctx, const IndexQuery& query, int64_t too_few, const Tensor& scores) const override;
  void indexed_attention(Context& ctx, const IndexedAttention& attention, const Tensor& out) const override;
  void delta_convolve(Context& ctx, const DeltaNetCall& call, const Tensor& convolved) const override;
  void delta_rule(Context& ctx, const DeltaNetCall& call, const Tensor& convolved, const Tensor& gates) const override;
  void repack(Context& ctx, const Repacking& work) const override;
  void expert_gemm(Context& ctx, const ExpertGemm& gemm) const override;
  void expert_swiglu(Context& ctx, const Tensor& x, const ExpertSwiglu& rule, const Tensor& out) const override;
  void combine_experts(Context& ctx, const Tensor& outputs, const Tensor& weights, const Tensor& shared,
                       const Tensor& shared_gate, const Tensor& out) const override;
  void transpose(Context& ctx, const QuantMatrix& w, int64_t first_col, const QuantMatrix& out) const override;
  void add_outer_products(Context& ctx, const Tensor& a, const Tensor& b, const Tensor& sums) const override;
  void attention_backward(Context& ctx, const Heads& heads, const AttentionOutput& attended, const Tensor& d_out,
                          const Heads& gradients) const override;
  void multiply(Context& ctx, const Tensor& a, const Tensor& b, const Tensor& sums) const override;
  void round_panel(Context& ctx, const Panel& panel) const override;

 private:
  void log_sum_exp(Context& ctx, const Heads& heads, const Tensor& log_sums) const override;
};

inline void note_kernel(Context& ctx, std::initializer_list<std::string_view> name_by_set) {
  ctx.note_use(name_by_set.begin()[static_cast<size_t>(instruction_set(ctx))]);
}

Method method_for(Recipe recipe, Format format);
void note_method(Context& ctx, Method method);

/// The rows of `tensor` from `first_row` and `first_col`; absent if it is.
inline Rows rows_of(const Tensor& tensor, int64_t first_row = 0, int64_t first_col = 0) {
  if (!tensor) return {};
  const int64_t bytes = element_bytes(tensor.dtype());
  return {tensor.row<std::byte>(first_row) + first_col * bytes, tensor.row_stride() * bytes, tensor.dtype()};
}

inline PreparedRows rows_of(const Prepared& x, int64_t first_row = 0) {
  const auto from_first = [&](const Tensor& all) { return all ? all.data<float>() + first_row : nullptr; };
  return {x.recipe,
          x.cols,
          rows_of(x.values, first_row),
          rows_of(x.block_scales, first_row),
          from_first(x.row_scales),
          from_first(x.coarseness)};
}

/// Part `index` of `count` items cut into `parts` of nearly equal size.
inline Range part_of(int64_t count, int64_t parts, int64_t index) {
  return {count * index / parts, count * (index + 1) / parts};
}

/// Floats from the arena for each worker, on cache lines of its own.
class Scratch {
 public:
  Scratch(Context& ctx, int64_t floats)
      : memory_(ctx.empty({ctx.threads().size(), round_up(floats, 64)}, DType::f32)) {}

  float* of(int worker) const { return memory_.row<float>(worker); }

 private:
  Tensor memory_;
};

/// Calls `task(range, worker)` over all rows. Work that is shorter than waking a thread stays on this one.
template <class Task>
void for_row_ranges(Context& ctx, int64_t rows, int64_t cols, const Task& task) {
  constexpr int64_t kElementsPerTask = int64_t{1} << 14;
  const int64_t parts = std::min({rows, ceil_div(rows * cols, kElementsPerTask), int64_t{8} * ctx.threads().size()});
  ctx.threads().run(parts, [&](int64_t index, int worker) { task(part_of(rows, parts, index), worker); });
}

}  // namespace halfbyte::kernels::cpu
