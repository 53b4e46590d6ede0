// A family's table of stages: the intermediates that its model passes through the probe, in order of execution.
// `check` and `diff` take from it the order of a trace that records none, and the error that rounding explains.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "io/trace_source.h"

namespace halfbyte::models {

/// Counts of operations, each of which adds rounding error.
struct Work {
  double steps = 0;  ///< operations that round to the run's dtype
  double gemms = 0;  ///< linear layers in a row, which may quantise their inputs
  double attentions = 0;
};

struct Stage {
  enum class Kind : uint8_t {
    values,
    diluted,  ///< attention has just joined the residual stream, which makes its error a smaller share
    cached,   ///< the FP8 cache rounds it
    scores,   ///< what a top-k ranks; a view that the model does not read back
    indices,  ///< a top-k's choices, padded with -1; it follows the stage that decides them
    mask,     ///< a dense view of the `indices` just before it, 0 where nothing is chosen
    weights,  ///< the same with values, such as a router's
  };

  std::string_view name;
  Work own{1};   ///< since the stages that it reads
  Work depth{};  ///< since the layer's input, along the longest path; only for a layer's stages
  Kind kind = Kind::values;

  bool is_top_k_view() const { return kind == Kind::mask || kind == Kind::weights; }
  /// True if later operations read it, so that a probe can replace it.
  bool is_operand() const { return kind == Kind::values || kind == Kind::diluted || kind == Kind::cached; }
};

/// For each row, what it holds, such as "video"; empty if that is not known.
using Modalities = std::vector<std::string_view>;

struct StageTable {
  std::vector<Stage> inputs{};   ///< the last is the first layer's input
  std::vector<Stage> layer{};    ///< of any of its layers; the last is "out", the next layer's input
  std::vector<Stage> outputs{};  ///< the first is the head's input
  std::string_view stem = "layers.";
  /// The stages whose errors add up in "out" as they are. Here "out" itself stands for that of the layer before.
  std::vector<std::string_view> residual_terms{};
  /// For a model whose rows are not all tokens.
  Modalities (*modalities)(const io::TraceSource&) = nullptr;

  /// Such as "layers.3.".
  std::string prefix(int64_t index) const { return std::string(stem) + std::to_string(index) + "."; }
};

/// Null if it is not among `stages`.
inline const Stage* find_stage(const std::vector<Stage>& stages, std::string_view name) {
  const auto found = std::ranges::find(stages, name, &Stage::name);
  return found == stages.end() ? nullptr : &*found;
}

/// The last part of a stage's full name, such as "fc1".
inline std::string_view role_of(std::string_view stage) { return stage.substr(stage.rfind('.') + 1); }

/// N of "blocks.N.fc1", or 0.
inline int64_t layer_of(std::string_view stage) {
  int64_t layer = 0;
  const std::string_view number = role_of(stage.substr(0, stage.rfind('.')));
  std::from_chars(number.data(), number.data() + number.size(), layer);
  return layer;
}

}  // namespace halfbyte::models
