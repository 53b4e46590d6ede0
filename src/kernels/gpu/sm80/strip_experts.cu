// Experts that have a few pairs each. A decode step's whole mixture is two launches, in which every block routes its
// row for itself: one up to the activation, and one from there to the sum with the residual.
#include "kernels/gpu/alignment.h"
#include "kernels/gpu/generic/experts.cuh"
#include "kernels/gpu/reduce.cuh"
#include "kernels/gpu/sm80/sm80.h"
#include "kernels/gpu/sm80/strip_block.cuh"

namespace halfbyte::kernels {
namespace sm80 {
namespace {

constexpr int kLaneExperts = 8;

struct PieceArgs {
  StripPlan plan;
  ExpertGemmView gemm;
};

template <class Codec>
__global__ void __launch_bounds__(kStripThreads, kResidentStripBlocks)
    multiply_piece_strips(const __grid_constant__ PieceArgs args) {
  const auto& [plan, gemm] = args;
  await_earlier_kernels_then_start_next();
  const ExpertPiece piece = gemm.pieces[blockIdx.y];
  const MatrixView& w = gemm.matrix(piece);
  if (piece.count == 0 || w.codes == nullptr) return;
  const int first_output = blockIdx.x * plan.strips * kStripRows, outputs = static_cast<int>(w.rows);
  const int strips = min(plan.strips, (outputs - first_output + kStripRows - 1) / kStripRows);
  const int n = first_output + threadIdx.x;
  const bool has_output = threadIdx.x < strips * kStripRows && n < outputs;
  const float scale = has_output ? w.global_scales[n] : 0,
              bias = has_output ? gemm.bias(piece.expert, blockIdx.z * outputs + n) : 0;
#pragma unroll 1
  for (int first = 0; first < piece.count; first += plan.rows) {
    const int32_t* pairs = gemm.pairs + piece.first + first;
    const int rows = min(plan.rows, piece.count - first);
    StripBlock<Codec> block(plan, strips);
    if (has_output) block.place(threadIdx.x / kStripRows, w, n, outputs, 0);
    block.start();
    if (const int row = block.staged_row(); row < rows)
      block.stage_row(gemm.x.template at<uint4>(pairs[row] / gemm.pairs_per_row, 0));
    block.multiply(rows);
    for (int row = 0; row < rows && has_output; ++row)
      gemm.out.store(pairs[row], blockIdx.z * outputs + n, block.product(threadIdx.x, row, scale) + bias);
  }
}

/// One linear layer of every expert. A row's slots are its choices, and then the shared expert if there is one.
struct SlotLayer {
  StripPlan plan;
  const MatrixView* views;
  const float* biases;
  MatrixView shared;
  int parts, outputs;  ///< of all parts together

  SlotLayer(const StripPlan& plan, const ExpertMatrices& w, const QuantMatrix* shared_expert)
      : plan(plan),
        views(w.views.data<MatrixView>()),
        biases(w.biases.data<float>()),
        shared(shared_expert != nullptr ? shared_expert->view() : MatrixView{}),
        parts(static_cast<int>(w.parts)),
        outputs(static_cast<int>(w.parts * w.rows)) {}

  /// Places the strip that holds the thread's output `n` of `expert`, which is -1 for the shared one. Returns that
  /// output's scale and bias.
  template <class Codec>
  __device__ __forceinline__ float2 place(const StripBlock<Codec>& block, int expert, int n, int x_row) const {
    const int rows = expert < 0 ? outputs : outputs / parts, part = n >= rows, row = n - part * rows;
    const MatrixView& w = expert < 0 ? shared : views[expert * parts + part];
    const float* scales = w.global_scales;
    block.place(threadIdx.x / kStripRows, w, row, rows, x_row);
    return {scales[row], biases != nullptr && expert >= 0 ? biases[int64_t{expert} * outputs + n] : 0};
  }
};

struct MixArgs {
  SlotLayer gate_up, down;
  Rows x, logits, activated, base, out;
  int experts, count, slots;
  float scale;
  ExpertSwiglu rule;
  bool gates_shared;
};

/// Lane i of the warp gets choice i, for i below `count`, and the others -1.
__device__ __forceinline__ int choose_experts(const float* logits, int experts, int count) {
  const int lane = threadIdx.x % kWarpSize;
  uint32_t keys[kLaneExperts];
#pragma unroll
  for (int i = 0; i < kLaneExperts; ++i) {
    const int expert = i * kWarpSize + lane;
    const uint32_t bits = to_bits(expert_rank(Scoring::softmax, __ldcg(logits + min(expert, experts - 1)), 0));
    keys[i] = expert >= experts ? 0 : bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
  }
  int own = -1;
#pragma unroll 1
  for (int choice = 0; choice < count; ++choice) {
    uint32_t key = keys[0];
    int best = 0;
#pragma unroll
    for (int i = 1; i < kLaneExperts; ++i) {
      if (keys[i] > key) key = keys[i], best = i;
    }
    const bool is_best = key == __reduce_max_sync(0xFFFFFFFFU, key);
    const int expert = __reduce_min_sync(0xFFFFFFFFU, is_best ? best * kWarpSize + lane : INT32_MAX);
    if (lane == choice) own = expert;
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) keys[i] = expert == i * kWarpSize + lane ? 0 : keys[i];
  }
  return own;
}

// Block y takes a slot of row z. Unless gates and values are interleaved, their strips alternate.
template <class Codec>
__global__ void __launch_bounds__(kStripThreads, kResidentStripBlocks)
    activate_experts(const __grid_constant__ MixArgs args) {
  const SlotLayer& layer = args.gate_up;
  const int slot = blockIdx.y, row = blockIdx.z, first_strip = blockIdx.x * layer.plan.strips;
  const int strips = min(layer.plan.strips, layer.outputs / kStripRows - first_strip);
  const int strip = first_strip + threadIdx.x / kStripRows, in_strip = threadIdx.x % kStripRows;
  const bool is_interleaved = args.rule.interleaved, has_output = threadIdx.x < strips * kStripRows;
  const int n =
      (is_interleaved ? strip * kStripRows : strip % 2 * layer.outputs / 2 + strip / 2 * kStripRows) + in_strip;
  if (blockIdx.x == 0 && row == 0 && slot == 0) {
    for (int i = threadIdx.x; i < args.experts * layer.parts; i += kStripThreads)
      prefetch_to_l2(&layer.views[i].codes), prefetch_to_l2(&layer.views[i].global_scales);
  }
  StripBlock<Codec> block(layer.plan, strips);
  await_earlier_kernels_then_start_next();
  float2 scale_and_bias{};
  if (has_output) {
    const int chosen = choose_experts(args.logits.at<float>(row, 0), args.experts, slot < args.count ? slot + 1 : 0);
    scale_and_bias = layer.place(block, shuffle_from(chosen, slot), n, 0);
  }
  block.start();
  block.stage_row(args.x.at<uint4>(row, 0));
  block.multiply(1);
  if (!has_output) return;
  const float y = DeviceRoundToBf16{}(block.product(threadIdx.x, 0, scale_and_bias.x) + scale_and_bias.y);
  const float value = shuffle_xor(y, is_interleaved ? 1 : kStripRows);
  if ((is_interleaved ? n : strip) % 2 != 0) return;
  args.activated.store(row * args.slots + slot, is_interleaved ? n / 2 : n,
                       clamped_swiglu(y, value, args.rule, DeviceRoundToBf16{}));
}

// A block takes one strip of each slot of row y. The router's kernel has ended before this one starts, so the weights
// load while `activate_experts` still runs.
template <class Codec>
__global__ void __launch_bounds__(kStripThreads, kResidentStripBlocks)
    sum_experts(const __grid_constant__ MixArgs args) {
  __shared__ float outputs[kMostStrips][kStripRows];
  const int row = blockIdx.y, slot = threadIdx.x / kStripRows, lane = threadIdx.x % kWarpSize;
  const int n = blockIdx.x * kStripRows + threadIdx.x % kStripRows;
  const float* logits = args.logits.at<float>(row, 0);
  const int chosen = choose_experts(logits, args.experts, args.count), expert = shuffle_from(chosen, slot);
  StripBlock<Codec> block(args.down.plan, args.slots);
  const float2 scale_and_bias = slot < args.slots ? args.down.place(block, expert, n, slot) : float2{};
  block.start();
  const float logit = __ldcg(logits + max(chosen, 0)), largest = shuffle_from(logit, 0);
  const float score = chosen < 0 ? 0 : expert_score(Scoring::softmax, logit, largest);
  const float weight = expert_weight(score, reduce_lanes<Sum>(score), args.scale);
  const float share = args.gates_shared ? sigmoid(__ldcg(logits + args.experts)) : 1;
  await_earlier_kernels_then_start_next();
  const float base = args.base.load(row, n);
  if (block.staged_row() < args.slots)
    block.stage_row(args.activated.at<uint4>(row * args.slots + block.staged_row(), 0));
  block.multiply(1);
  if (slot < args.slots)
    outputs[slot][n % kStripRows] =
        DeviceRoundToBf16{}(block.product(threadIdx.x, 0, scale_and_bias.x) + scale_and_bias.y);
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;
  float sum = args.slots > args.count ? __fmul_rn(outputs[args.count][n % kStripRows], share) : 0;
  for (int i = 0; i < args.count; ++i) sum = fmaf(shuffle_from(weight, i), outputs[i][n % kStripRows], sum);
  if (lane < kStripRows) args.out.store(row, n, base + DeviceRoundToBf16{}(sum));
}

/// The one format of all that are present, and of `shared` if there is one.
std::optional<StripFormat> common_format(const ExpertMatrices& w, const QuantMatrix* shared = nullptr) {
  std::optional<StripFormat> common;
  for (const QuantMatrix& matrix : w.matrices) {
    if (!matrix.codes) continue;
    const std::optional<StripFormat> format = strip_format(matrix);
    if (!format || (common && format != common)) return {};
    common = format;
    if (is_fp4(w.format)) break;
  }
  const bool agrees = shared == nullptr ||
                      (strip_format(*shared) == common && shared->rows == w.parts * w.rows && shared->cols == w.cols);
  return agrees ? common : std::nullopt;
}

bool suits_two_launches(const ExpertMix& mix, int64_t slots) {
  const Router& router = mix.router;
  const int64_t rows = mix.x.rows(), experts = mix.gate_up.experts();
  return mix.x.dtype() == DType::bf16 && is_aligned(mix.x) && rows <= kMostStagedRows &&
         rows * router.count <= kMostStripPairs && has_few_pairs(rows * router.count, experts) &&
         experts <= kLaneExperts * kWarpSize && slots <= kMostStrips && router.scoring == Scoring::softmax &&
         router.renormalizes && !router.bias && !router.table && mix.gate_up.parts <= 2 && mix.down.parts == 1;
}

}  // namespace

bool try_strip_experts(Context& ctx, const ExpertGemm& gemm) {
  const auto& [x, groups, w, out] = gemm;
  const std::optional<StripFormat> format = common_format(w);
  if (!format) return false;
  ctx.note_use("sm80.strip_experts");
  const Tensor rows = aligned(ctx, x.values);
  with_codec(*format, [&]<class Codec>(Codec codec) {
    const int64_t strips = ceil_div(w.rows, kStripRows), pieces = groups.pieces.rows();
    // Room for twice an expert's mean.
    const int64_t pairs = std::min<int64_t>({kMostStagedRows, x.rows, 2 * ceil_div(out.rows(), w.experts())});
    StripPlan plan(codec, w.cols, pairs, pairs);
    plan.share_out(ctx, strips * pieces * w.parts, 1);
    launch_overlapping(ctx, multiply_piece_strips<Codec>, plan.grid(ceil_div(strips, plan.strips), pieces, w.parts),
                       PieceArgs{plan, {gemm, {rows, {}}}});
  });
  return true;
}

}  // namespace sm80

bool Sm80::try_mix_experts(Context& ctx, const ExpertMix& mix) const {
  using namespace sm80;
  const int64_t rows = mix.x.rows(), slots = mix.router.count + (mix.shared_down != nullptr ? 1 : 0);
  const auto up_format = common_format(mix.gate_up, mix.shared_gate_up);
  const auto down_format = common_format(mix.down, mix.shared_down);
  if (!up_format || !down_format || !suits_two_launches(mix, slots)) return false;
  const int64_t strips = 2 * mix.down.cols / kStripRows;
  StripPlan up = with_codec(*up_format, [&](auto codec) { return StripPlan(codec, mix.x.cols(), 1, 1); });
  up.share_out(ctx, strips * slots * rows, 2);
  StripPlan down = with_codec(*down_format, [&](auto codec) { return StripPlan(codec, mix.down.cols, slots, 1); });
  down.strips = static_cast<int>(slots);
  if (!down.fits()) return false;

  ctx.note_use("sm80.mix_experts");
  const Tensor activated = ctx.empty({rows * slots, mix.down.cols}, DType::bf16);
  const MixArgs args{{up, mix.gate_up, mix.shared_gate_up},
                     {down, mix.down, mix.shared_down},
                     mix.x,
                     mix.logits,
                     activated,
                     mix.base,
                     mix.out,
                     static_cast<int>(mix.gate_up.experts()),
                     static_cast<int>(mix.router.count),
                     static_cast<int>(slots),
                     mix.router.scale,
                     mix.rule,
                     mix.logits.cols() > mix.gate_up.experts()};
  launch_overlapping(ctx, with_codec(*up_format, []<class Codec>(Codec /*codec*/) { return activate_experts<Codec>; }),
                     up.grid(ceil_div(strips, up.strips), slots, rows), args);
  launch_overlapping(ctx, with_codec(*down_format, []<class Codec>(Codec /*codec*/) { return sum_experts<Codec>; }),
                     down.grid(mix.down.rows / kStripRows, rows), args);
  return true;
}

}  // namespace halfbyte::kernels
