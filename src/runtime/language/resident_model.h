#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "models/family.h"
#include "runtime/options.h"

namespace halfbyte::runtime {

/// Paths of LoRAs, each with its strength.
using LoraChoices = std::vector<std::pair<std::string, double>>;

/// A language model on its device, ready for any number of jobs, one at a time.
class ResidentModel {
 public:
  ResidentModel(const io::Checkpoint& checkpoint, const LoadOptions& asked, const Progress& progress = {},
                const LoraChoices& loras = {});

  const io::Checkpoint& checkpoint() const { return checkpoint_; }
  Context& ctx() { return ctx_; }
  const models::LanguageModel& model() const { return *model_; }
  /// The model's draft head, quantised, which the first call loads. Null without one, or if memory for weights is
  /// limited. If it cannot be loaded that is said on stderr, since the model answers the same without it.
  const models::DraftHead* draft_head();
  double load_seconds() const { return load_seconds_; }
  /// What the device had to spare once the model was loaded.
  int64_t spare_bytes() const { return spare_bytes_; }

  /// generation_config.json as it was at loading, or null. Throws if it was damaged, which only generating minds.
  const Json& generation_config() const;

  /// See `runtime::describe_run`.
  Json describe_run() { return runtime::describe_run(ctx_, model_->recipes()); }
  /// Throws if an id is outside the vocabulary.
  void check_ids(std::span<const int32_t> ids) const;

 private:
  io::Checkpoint checkpoint_;
  Context ctx_;
  std::unique_ptr<models::LanguageModel> model_;
  std::optional<std::unique_ptr<models::DraftHead>> draft_head_;
  double load_seconds_ = 0;
  int64_t spare_bytes_ = 0;
  Json generation_config_;
  std::string generation_config_fault_;
};

/// A host vector of integers, or a matrix of one row, as token ids. `name` is for errors.
std::vector<int32_t> token_ids(const Tensor& ids, const std::string& name);

}  // namespace halfbyte::runtime
