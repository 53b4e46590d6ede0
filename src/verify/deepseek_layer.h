// Judges the captured stages of one DeepSeek-V4 layer against two more runs of it in f32.
//
// Both runs take the captured top-k choices, so that tensor error is measured apart from them. The first gives the
// figures. The second takes every captured stage and the captured run's recipes, and gives each stage's own error.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "models/deepseek_v4/family.h"
#include "verify/report.h"

namespace halfbyte::jobs::compare {

/// The rows of one sequence, from position 0, on their way through one layer.
struct LayerInput {
  int64_t layer = 0;
  std::vector<int32_t> ids{};
  bool knows_ids = true;             ///< if not, they are zeros
  Tensor streams{};                  ///< host f32 [rows, streams * hidden]; absent if the embedding gives them
  std::vector<int64_t> call_ends{};  ///< the row at which each call of the model ends
  bool has_head = false;             ///< the last call's rows go on through the head

  int64_t rows() const { return std::ssize(ids); }
  /// `role` under this layer's prefix, unless it is one of the head's.
  std::string stage(std::string_view role) const;
};

/// Host f32 matrices by their last names.
using Stages = std::map<std::string, Tensor, std::less<>>;

/// The last names of a layer's stages and then of the head's, in order.
std::vector<std::string_view> deepseek_roles();

std::unique_ptr<models::LanguageModel> load_deepseek_layer(Context& ctx, const io::Checkpoint& checkpoint,
                                                           const LayerInput& input);
/// Runs `model` on `input`, and returns those of `roles` that it reached.
Stages record_deepseek_layer(Context& ctx, const models::LanguageModel& model, const LayerInput& input,
                             const std::vector<std::string_view>& roles);

struct LayerReplay {
  Options exact{};        ///< of the run that the figures are measured from
  Options alike{};        ///< of the run that the verdict rests on
  Numbers numbers{};      ///< of the captured run
  bool isolates = false;  ///< the figures too are each stage's own
  bool needs_equal_bits = false;
  /// Why a stage fails whatever its floor, given its figures; empty if it does not.
  std::function<std::string(std::string_view role, const Json& statistics)> objection{};
  std::function<void()> poll = [] {};
};

/// Adds the captured stages and choices to `report`. Returns the stages of the run behind the figures.
Stages replay_deepseek_layer(const io::Checkpoint& checkpoint, const LayerInput& input, const Stages& captured,
                             const LayerReplay& replay, Report& report);

}  // namespace halfbyte::jobs::compare
