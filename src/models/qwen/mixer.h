#pragma once

#include <cstdint>
#include <vector>

#include "kernels/delta_net.h"
#include "nn/linear.h"
#include "nn/probe.h"

namespace halfbyte::models::qwen {

/// What a layer needs of one step beside its rows.
struct LayerInputs {
  Tensor rotation;        ///< a `HeadTransform::rotation`
  TokenPositions places;  ///< the positions order the rows; they need not be those that `rotation` was made from
  int64_t wanted;         ///< how many of the last rows need a result; the others only fill the cache
  KvCache past{};         ///< of an attention layer
  DeltaNetState state{};  ///< of a delta net

  Tensor wanted_rows(const Tensor& all) const { return all.slice_rows(all.rows() - wanted, all.rows()); }
};

/// A layer's weights, for moving and counting them.
struct WeightList {
  std::vector<Tensor*> tensors;  ///< some may be absent
  std::vector<nn::Linear*> linears;
};

/// The half of a layer that carries information from row to row.
class Mixer {
 public:
  virtual ~Mixer() = default;

  /// h + mixer(x) for the wanted rows, or nothing if there are none. All rows enter the cache.
  virtual Tensor add_to(Context& ctx, const Tensor& h, const RowSource& x, const LayerInputs& inputs,
                        const nn::Probe& probe) const = 0;
  virtual WeightList weights() = 0;
};

}  // namespace halfbyte::models::qwen
