// What a checkpoint's names and shapes say about the denoiser in it.
#pragma once

#include <optional>
#include <string>

#include "io/checkpoint.h"
#include "models/h3/modules.h"

namespace halfbyte::models::h3 {

struct Layout {
  std::string prefix{};  ///< before every name, such as "model.diffusion_model."
  bool has_diffusers_names = false;
  /// `blocks` is one more than the highest index. Sizes that a partial checkpoint does not show keep their defaults.
  Config config{};
  QkvOrder qkv_order = QkvOrder::banded;
  std::string qkv_evidence{};

  std::vector<std::string> stored_names(const Module& module) const;
};

/// True if the checkpoint holds at least one block of an H3 denoiser.
bool is_h3(const io::Checkpoint& checkpoint);
void require_h3(const io::Checkpoint& checkpoint);

/// All but the QKV order, from headers alone. Throws for another model and for a variant that is not supported.
Layout find_sizes(const io::Checkpoint& checkpoint);
/// Also throws for a QKV order that nothing settles.
Layout find_layout(const io::Checkpoint& checkpoint, std::optional<QkvOrder> chosen_order);

/// The stored layers of `module`, which is their group, or its norm's weight. They are read in our order of rows.
nn::TensorTable tensors_of(const Module& module, const Layout& layout);
/// Those of every module, and a pruned model's time table.
nn::TensorTable tensors_of(const Layout& layout);

}  // namespace halfbyte::models::h3
