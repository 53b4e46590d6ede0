#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kernels/experts.h"
#include "nn/expert_cache.h"

namespace halfbyte::nn {

class StoredExperts;

/// The same linear layers of every expert, as headers describe them.
struct ExpertSource {
  int64_t experts = 0;
  int64_t parts = 1;  ///< layers that read the same input
  int64_t rows = 0;
  int64_t cols = 0;
  Format format = Format::dense;  ///< FP4 only if all have that format
  bool full_precision = false;
  float input_scale = 0;     ///< one for all, since they share their quantised input
  int64_t matrix_bytes = 0;  ///< of the largest
  /// A matrix on any device.
  std::function<QuantMatrix(Context&, int64_t expert, int64_t part)> read{};
  Tensor biases{};                                ///< host f32 [experts, parts * rows], or absent
  std::vector<std::string> names{};               ///< of the stored layers, `parts` for each expert in turn
  std::shared_ptr<const StoredExperts> stored{};  ///< a faster way to what `read` gives, or null
};

/// Where a step's rows go.
struct Dispatch {
  ExpertGroups groups;
  Tensor experts;               ///< `Routing::experts`
  std::vector<int32_t> needed;  ///< the chosen experts, each once; known only for layers that stream
};

/// All that this context has read into caches of experts so far, counting each matrix as its layer's largest.
int64_t streamed_expert_bytes(Context& ctx);

/// A linear layer for each expert, run as one grouped GEMM. Without a cache all are read at once and stay on the
/// device. With one they stream through it as rows ask for them, which gives the same bits but waits for the routing.
class ExpertLinear {
 public:
  ExpertLinear(Context& ctx, ExpertSource source, std::shared_ptr<ExpertCache> cache);

  /// The context's recipe, but `wide` for int8-hadamard, which would have to rotate each expert's weights.
  Recipe recipe() const { return form_.recipe; }
  const ExpertSource& source() const { return source_; }
  /// On the device, without the cache.
  int64_t bytes() const { return bytes_; }

  /// Null if they stream.
  const ExpertMatrices* resident() const { return cache_ ? nullptr : &matrices_; }

  Dispatch dispatch(Context& ctx, const Routing& routing) const;
  /// [pairs, parts * rows] for x, which has a row for each row that was routed or for each pair.
  Tensor operator()(Context& ctx, const Tensor& x, const Dispatch& dispatch) const;

 private:
  std::vector<QuantMatrix> read(Context& ctx, const std::vector<ExpertRequest>& requests) const;
  void read_all(Context& ctx);
  ExpertCache::Use use_for(const Dispatch& dispatch) const;
  /// Brings all matrices of `experts` into the cache, and gives their indices.
  std::vector<int64_t> fetch(Context& ctx, std::span<const int32_t> experts, ExpertCache::Use use) const;
  void read_ahead(Context& ctx) const;
  void stream(Context& ctx, const Prepared& x, const Dispatch& dispatch, const Tensor& out) const;

  ExpertSource source_;
  InputForm form_;
  ExpertMatrices matrices_;  ///< all empty if they stream
  std::shared_ptr<ExpertCache> cache_;
  mutable ExpertMatrices present_;  ///< if they stream, those of the last GEMM
  Tensor home_;                     ///< the slots of those that do not
  int64_t first_key_ = 0;
  int64_t bytes_ = 0;
};

}  // namespace halfbyte::nn
