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
};

/// True if the checkpoint holds at least one block of an H3 denoiser.
bool is_h3(const io::Checkpoint& checkpoint);
void require_h3(const io::Checkpoint& checkpoint);

/// Throws for another model, for a variant that is not supported, and for a QKV order that nothing settles.
Layout find_layout(const io::Checkpoint& checkpoint, std::optional<QkvOrder> chosen_order);

}  // namespace halfbyte::models::h3
