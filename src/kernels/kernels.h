#pragma once

#include "core/context.h"
#include "kernels/operands.h"

namespace halfbyte::kernels {

/// One set of kernels. `ops/` has checked the shapes and allocated the results, and documents each formula.
///
/// A tuned set derives from a plainer one and hands it whatever it does not cover:
///   CPU: reference <- cpu        GPU: generic <- sm80 <- sm90
/// Kernels that decide a run's speed report themselves with `Context::note_use`.
class Kernels {
 public:
  virtual ~Kernels() = default;

  /// Fills every tensor of `out` that is present.
  virtual void prepare(Context& ctx, const RowSource& source, const InputForm& form, const Prepared& out) const = 0;
  /// True if `linear` is faster with an input of this recipe, dtype and size when that is interleaved.
  virtual bool interleaves(const Prepared& /*x*/) const { return false; }
  /// Gets an epilogue that is not plain only if `fuses` accepted it.
  virtual void linear(Context& ctx, const Product& product) const = 0;
  virtual bool fuses(Context& /*ctx*/, const Prepared& /*x*/, const QuantMatrix& /*w*/,
                     const Epilogue& /*epilogue*/) const {
    return false;
  }
  /// True if `linear` takes this input, which has several partitions, whole. Otherwise it gets one at a time.
  virtual bool joins_partitions(Context& /*ctx*/, const Prepared& /*x*/, const QuantMatrix& /*w*/,
                                const Epilogue& /*epilogue*/) const {
    return false;
  }

  virtual void embed(Context& ctx, const Tensor& ids, const QuantMatrix& table, const Tensor& out) const = 0;
  virtual void map(Context& ctx, Unary function, const Tensor& x, const Tensor& out) const = 0;
  virtual void rotate_groups(Context& ctx, const Tensor& x, int64_t group, const Tensor& out) const = 0;
  virtual void add_residual(Context& ctx, const Residual& residual, const Tensor& y, const Tensor& out) const = 0;

  virtual void rope_table(Context& ctx, const Tensor& positions, const Tensor& frequencies, float amplitude,
                          const Tensor& out) const = 0;
  virtual void transform_heads(Context& ctx, const Heads& heads, const HeadTransform& transform) const = 0;
  virtual void append_to_cache(Context& ctx, const Heads& heads, const RowPlaces& places,
                               const KvCache& cache) const = 0;
  virtual void cached_attention(Context& ctx, const Tensor& q, const RowPlaces& places, const KvCache& cache,
                                int64_t window, const Tensor& out) const = 0;
  /// Gets only a mode that `offers` accepted.
  virtual void attention(Context& ctx, const Heads& heads, const HeadTransform& transform, AttentionMode mode,
                         const Tensor& out) const = 0;
  virtual bool offers(Context& /*ctx*/, AttentionMode mode, DType /*dtype*/, int64_t /*head_dim*/) const {
    return mode == AttentionMode::exact;
  }
};

/// The set that the context's device and options ask for.
const Kernels& select(Context& ctx);

/// Makes `select` give `kernels`, which must outlive the context. Tests plant faults this way.
void substitute(Context& ctx, const Kernels& kernels);

}  // namespace halfbyte::kernels
