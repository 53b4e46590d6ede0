// The table of kernels. Each folder fills it once, starting from its parent's and overriding what it does faster:
//
//   reference <- cpu        generic <- sm80 <- sm90 or sm100        generic <- hip
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/context.h"
#include "core/error.h"
#include "kernels/operands.h"

namespace halfbyte {

// Declared only, so that a change to one family's operands does not recompile every kernel.
struct CacheUpdate;
struct Convolution;
struct ExpertGemm;
struct ExpertGroups;
struct ExpertMix;
struct ExpertSwiglu;
struct Gather;
struct GroupNorm;
struct HeadTurn;
struct HyperConnection;
struct IndexQuery;
struct IndexedAttention;
struct Panel;
struct PixelScale;
struct Router;
struct Routing;
struct ScoredRows;
struct Snake;
struct TileGrid;
struct TokenChoice;
struct Update;
struct VisibleRows;
struct Window;

namespace kernels {

struct Arrangement;
struct DeltaNetCall;
struct Repacking;

/// `ops/` gives each formula, checks the shapes and allocates the results. A `try_` entry is a shortcut: it returns
/// false, having done nothing, and `ops/` then composes other entries. Kernels that decide a run's speed report
/// themselves with `Context::note_use`.
class Backend {
 public:
  virtual ~Backend() = default;

  // Linear layers: `ops/prepare.h`, `ops/linear.h`
  /// Fills every tensor of `out` that is present.
  virtual void prepare(Context& ctx, const RowSource& source, const InputForm& form, const Prepared& out) const = 0;
  virtual LinearPlan plan_linear(Context& ctx, const Prepared& x, const QuantMatrix& w,
                                 const Epilogue& epilogue) const = 0;
  /// Gets several partitions, SwiGLU or a residual only where its plan allows.
  virtual void linear(Context& ctx, const Gemm& gemm) const = 0;
  virtual bool try_linear_from(Context& /*ctx*/, const SourceGemm& /*gemm*/) const { return false; }

  // Weight layouts: `ops/repack.h`, `kernels/block_scaled.h`
  virtual void repack(Context& ctx, const Repacking& work) const = 0;
  virtual void arrange(Context& ctx, const Arrangement& work) const = 0;

  // `ops/elementwise.h`
  virtual void embed(Context& ctx, const Tensor& ids, const QuantMatrix& table, const Tensor& out) const = 0;
  virtual void map(Context& ctx, Unary function, const Tensor& x, const Tensor& out) const = 0;
  virtual void rotate_groups(Context& ctx, const Tensor& x, int64_t group, const Tensor& out) const = 0;
  virtual void add_residual(Context& ctx, const Residual& residual, const Tensor& y, const Tensor& out) const = 0;
  virtual void layer_norm(Context& ctx, const Tensor& x, const Tensor& gain, const Tensor& bias, float eps,
                          const Tensor& out) const = 0;
  virtual void gelu(Context& ctx, const Tensor& x, Gelu kind, const Tensor& out) const = 0;
  virtual void l1_distances(Context& ctx, const Tensor& x, const Tensor& y, const Tensor& out) const = 0;

  // `ops/sampling.h`
  virtual void choose_tokens(Context& ctx, const TokenChoice& choice) const = 0;
  virtual void score_rows(Context& ctx, const ScoredRows& scoring, const Tensor& scores) const = 0;

  // `ops/attention.h`
  virtual void rope_table(Context& ctx, const Tensor& positions, const Tensor& frequencies, float amplitude,
                          const Tensor& out) const = 0;
  virtual void transform_heads(Context& ctx, const Heads& heads, const HeadTransform& transform) const = 0;
  virtual void append_to_cache(Context& ctx, const Heads& heads, const TokenPositions& places,
                               const KvCache& cache) const = 0;
  virtual bool try_transform_and_append(Context& /*ctx*/, const Heads& /*heads*/, const HeadTransform& /*transform*/,
                                        const TokenPositions& /*places*/, const KvCache& /*cache*/) const {
    return false;
  }
  virtual void cached_attention(Context& ctx, const Tensor& q, const TokenPositions& places, const KvCache& cache,
                                int64_t window, const Tensor& sinks, const Tensor& out) const = 0;
  virtual bool try_attention_step(Context& /*ctx*/, const AttentionStep& /*step*/, const Tensor& /*out*/) const {
    return false;
  }
  virtual bool offers(Context& /*ctx*/, AttentionMode mode, DType /*dtype*/, int64_t /*head_dim*/) const {
    return mode == AttentionMode::exact;
  }
  /// Gets one sequence and no sparsity, in a mode that `offers` accepted.
  virtual void attention(Context& ctx, const Heads& heads, const AttentionOptions& options,
                         const Tensor& out) const = 0;
  virtual void block_sparse_attention(Context& ctx, const Heads& heads, const AttentionOptions& options,
                                      const Tensor& out) const = 0;
  /// Exact attention within each of `sequences` equal runs of the rows, in one launch.
  virtual bool try_batched_attention(Context& /*ctx*/, const Heads& /*heads*/, int64_t /*sequences*/,
                                     const Tensor& /*out*/) const {
    return false;
  }

  // `ops/indexed_attention.h`
  virtual void update_cache(Context& ctx, const CacheUpdate& update, const VisibleRows& out) const = 0;
  virtual void turn_heads(Context& ctx, const Tensor& x, int64_t width, const HeadTurn& turn,
                          const Tensor& out) const = 0;
  /// Writes the scores of each query that has more than `too_few` keys. Rows of `scores` are padded to 16 values.
  virtual void score_keys(Context& ctx, const IndexQuery& query, int64_t too_few, const Tensor& scores) const = 0;
  /// Reads no score of a query that has room for all its keys.
  virtual void topk_keys(Context& ctx, const Tensor& scores, const Tensor& spans, const Tensor& choices) const = 0;
  virtual void indexed_attention(Context& ctx, const IndexedAttention& attention, const Tensor& out) const = 0;
  virtual bool try_grouped_linear(Context& /*ctx*/, const Tensor& /*x*/, const QuantMatrix& /*w*/,
                                  const Tensor& /*out*/) const {
    return false;
  }

  // `ops/delta_net.h`
  /// Writes q, k and v to `convolved`, which is shaped and typed as qkv, and brings the history up to date.
  virtual void delta_convolve(Context& ctx, const DeltaNetCall& call, const Tensor& convolved) const = 0;
  /// Runs the state matrices through the rows.  gates: f32 [rows, 2 * value_heads], b and a
  virtual void delta_rule(Context& ctx, const DeltaNetCall& call, const Tensor& convolved,
                          const Tensor& gates) const = 0;
  /// Both, and the gates' GEMM with x, in one kernel.
  virtual bool try_delta_step(Context& /*ctx*/, const DeltaNetCall& /*call*/, const Tensor& /*x*/) const {
    return false;
  }

  // `ops/experts.h`
  virtual void route(Context& ctx, const Tensor& logits, const Router& router, const Tensor& ids,
                     const Routing& out) const = 0;
  virtual void group_by_expert(Context& ctx, const Tensor& chosen, int64_t experts, const ExpertGroups& out) const = 0;
  virtual void expert_gemm(Context& ctx, const ExpertGemm& gemm) const = 0;
  virtual void expert_swiglu(Context& ctx, const Tensor& x, const ExpertSwiglu& rule, const Tensor& out) const = 0;
  virtual void combine_experts(Context& ctx, const Tensor& outputs, const Tensor& weights, const Tensor& shared,
                               const Tensor& shared_gate, const Tensor& out) const = 0;
  virtual bool try_mix_experts(Context& /*ctx*/, const ExpertMix& /*mix*/) const { return false; }

  // `ops/hyper_connections.h`
  /// `mixing` is absent unless the connection mixes.
  virtual void hyper_collapse(Context& ctx, const Tensor& streams, const HyperConnection& connection, const Tensor& out,
                              const Tensor& mixing) const = 0;
  virtual void hyper_spread(Context& ctx, const Tensor& streams, const Tensor& y, const Tensor& mixing,
                            const Tensor& out) const = 0;

  // `ops/vae.h`
  virtual void convert(Context& ctx, const Tensor& x, const Tensor& out) const = 0;
  /// True if `convolve_f16` is there, and attention and the VAEs' norms take f16.
  virtual bool offers_f16(Context& /*ctx*/) const { return false; }
  virtual void convolve_f16(Context& /*ctx*/, const Convolution& /*work*/) const { HB_ASSERT(false); }
  virtual void unfold(Context& ctx, const Tensor& x, const Window& window, int64_t first, const Tensor& out) const = 0;
  virtual void group_norm_silu(Context& ctx, const Tensor& x, int64_t frame_rows, const GroupNorm& norm,
                               const Tensor& out) const = 0;
  /// Without a filter `out` has x's rows, and with one twice as many.
  virtual void snake(Context& ctx, const Tensor& x, const Snake& snake, const Tensor& filter, int64_t length,
                     const Tensor& out) const = 0;
  virtual void halve_rate(Context& ctx, const Tensor& x, const Tensor& filter, int64_t length,
                          const Tensor& out) const = 0;
  /// The update's y may be absent, or else `gain` and `out`.
  virtual void update_and_norm(Context& ctx, const Tensor& stream, const Update& update, const Tensor& gain, float eps,
                               const Tensor& out) const = 0;
  virtual void stitch(Context& ctx, const Tensor& tiles, const TileGrid& grid, int64_t first_frame,
                      const Tensor& out) const = 0;
  virtual void finish_frames(Context& ctx, const Tensor& frames, const Tensor& fading, const PixelScale& scale,
                             const Tensor& out, const Tensor& faults) const = 0;

  // `ops/backward.h`
  /// out[k, n] = w[n, first_col + k] as stored, times `global_scales` if w has them. Sets out's own scales to 1.
  virtual void transpose(Context& ctx, const QuantMatrix& w, int64_t first_col, const QuantMatrix& out) const = 0;
  virtual void add_outer_products(Context& ctx, const Tensor& a, const Tensor& b, const Tensor& sums) const = 0;
  virtual void gate_backward(Context& ctx, const Residual& residual, const Tensor& dy, const Tensor& out) const = 0;
  virtual void norm_backward(Context& ctx, const RowSource& norm, const Tensor& dy, const Tensor& base,
                             const Tensor& out) const = 0;
  virtual void swiglu_backward(Context& ctx, const Tensor& x, const Tensor& dy) const = 0;
  /// For q or for k, in place in `gradient`. `gain` may be absent.
  virtual void transform_backward(Context& ctx, const Tensor& x, int64_t head_dim, const Tensor& gain,
                                  const HeadTransform& transform, const Tensor& gradient) const = 0;
  virtual void attention_backward(Context& ctx, const Heads& heads, const AttentionOutput& attended,
                                  const Tensor& d_out, const Heads& gradients) const = 0;

  // `ops/solver.h`
  /// sums = a b^T, in f32 for f32 and bf16 operands. A GPU also sums i8 in i32.
  virtual void multiply(Context& ctx, const Tensor& a, const Tensor& b, const Tensor& sums) const = 0;
  virtual void gather(Context& ctx, const Gather& gather, const Tensor& out) const = 0;
  virtual void row_norms(Context& ctx, const Tensor& x, const Tensor& out) const = 0;
  virtual void round_panel(Context& ctx, const Panel& panel) const = 0;
};

/// The backend for the context's device and options, resolved on first use.
const Backend& backend(Context& ctx);

/// Makes `backend` give `replacement`, which must outlive the context. Tests plant faults this way.
void substitute(Context& ctx, const Backend& replacement);

/// The GPU backends, by folder.
enum class Tier : uint8_t { generic, sm80, sm90, sm100, hip };

/// False in a build for other GPUs, which leaves gpu/sm90 out.
#ifdef HALFBYTE_WITHOUT_SM90
inline constexpr bool kWithSm90 = false;
#else
inline constexpr bool kWithSm90 = true;
#endif

Tier tier_of(KernelSet kernels, const gpu::Properties& gpu);
const Backend& gpu_backend(Tier tier);

/// A library that the GPU kernels look for at run time.
struct Library {
  std::string name;
  std::string version;  ///< empty if it was not found
};

std::vector<Library> gpu_libraries();

/// Tells on stderr that `what` failed on the user's GPU, and that a plainer path takes over.
void announce_fallback(std::string_view gpu, std::string_view what, std::string_view why, std::string_view instead);

/// The same in the middle of a run, before the caller goes on with `instead`. A context announces each `what` once.
void fall_back(Context& ctx, std::string_view what, std::string_view why, std::string_view instead);

/// Makes `fall_back` throw its reason, so that a trial cannot pass on another kernel than the one in question.
void forbid_fallbacks(Context& ctx);

}  // namespace kernels
}  // namespace halfbyte
