#pragma once

#include <span>
#include <vector>

#include "core/progress.h"
#include "models/qwen_vl/presentation.h"
#include "nn/probe.h"

namespace halfbyte::models::qwen_vl {

/// H3's text encoder. It holds no weights: each layer is read from the checkpoint when its turn comes, runs on all the
/// presentations, and leaves.
class Encoder {
 public:
  /// Throws for another model, and for a tensor of the language layers that is missing, misshapen or unknown.
  explicit Encoder(io::Checkpoint checkpoint);

  const io::Checkpoint& checkpoint() const { return checkpoint_; }
  const Config& config() const { return config_; }

  /// Throws as `encode` would for this presentation, reading only headers.
  void check(const Presentation& presentation) const;
  /// A bound on the device memory of `encode`.
  int64_t bytes(const Options& options, std::span<const Presentation> presentations) const;

  /// For each presentation, the residual stream after the last layer, with no norm: [rows, hidden] on the host, in the
  /// context's dtype. A result does not depend on the others. `progress` may be empty, and may throw.
  /// Beside the vision tower's, the stages are "position_ids", which can be read only, and "hidden.N", layer N's input.
  std::vector<Tensor> encode(Context& ctx, std::span<const Presentation> presentations, const Progress& progress = {},
                             const nn::Probe& probe = {}) const;

 private:
  io::Checkpoint checkpoint_;
  Config config_;
};

}  // namespace halfbyte::models::qwen_vl
