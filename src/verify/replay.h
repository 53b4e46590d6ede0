// Judges a block's captured stages against its graph.
#pragma once

#include <string>

#include "core/progress.h"
#include "verify/graph.h"
#include "verify/report.h"

namespace halfbyte::jobs::compare {

/// Which captured stages feed the reference that a report's figures are measured from.
enum class Feeding : uint8_t { none, norm2, all };

struct Replay {
  Arithmetic run{};        ///< of the captured run
  Arithmetic reference{};  ///< that the figures are measured from
  Feeding feeding = Feeding::none;
  bool exact = false;
  std::string prefix{};        ///< of the block's stages in the captures
  std::string shown_prefix{};  ///< and in the report
  Modalities modalities{};
  Context* figures = nullptr;  ///< where the figures are computed, if not where the verdict is
  std::function<void()> poll = [] {};
};

/// Whatever the feeding, the verdict on a stage is on its own error: against the run's arithmetic on captured inputs.
void replay_block(Context& ctx, const Graph& graph, const io::TraceSource& captures, const Replay& replay,
                  Report& report);

}  // namespace halfbyte::jobs::compare
