// Qwen3.5's draft head, which the files hold under "mtp.": one more attention layer, between the model's own
// embedding and head.
#pragma once

#include "models/language_model.h"
#include "models/qwen/config.h"

namespace halfbyte::models::qwen {

/// What a draft head shares with its model. All of it must outlive the head.
struct Trunk {
  const Config& config;
  const Tensor& frequencies;
  const QuantMatrix& embedding;
  const Tensor& norm;
  const nn::Linear& head;
};

/// The head's own tensors as releases hold them, unquantised and with stacked experts.
nn::TensorTable released_draft_tensors(const Config& config);

/// See `LanguageModel::load_draft_head`.
std::unique_ptr<DraftHead> load_draft_head(Context& ctx, const io::Checkpoint& checkpoint, const Trunk& trunk,
                                           bool quantizes);

}  // namespace halfbyte::models::qwen
