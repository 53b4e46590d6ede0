// What `convert` will do to each tensor, settled before anything is written.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "io/checkpoint_writer.h"
#include "jobs/convert/arrangement.h"
#include "jobs/convert/borrowed_rotations.h"
#include "jobs/convert/convert.h"

namespace halfbyte::jobs {

/// A layer that is read as a matrix. Its target is dense, in its own format (codes and scales are kept), or FP4.
struct LayerStep {
  const SourceLayer* source;
  io::StoredLayer target;
  bool folds_pre_quant_scale = false;  ///< into the weights
  /// The source's rotation, if any, is folded into the weights, and the target's, if any, is a new one.
  bool changes_basis = false;

  bool keeps_codes() const { return target.format_name() == source->format_name() && keeps_basis(); }
  bool keeps_basis() const { return !folds_pre_quant_scale && !changes_basis; }
  bool gains_rotation() const { return changes_basis && target.info.rotation_rounds > 0; }
};

/// A tensor whose bytes are copied.
struct CopyStep {
  std::string source;
  std::string target;
};

struct ConvertPlan {
  io::CheckpointPlan output;
  std::unique_ptr<Arrangement> arrangement{};
  std::vector<LayerStep> layers{};
  std::vector<CopyStep> copies{};
  std::vector<io::NamedTensor> new_tensors{};
  std::vector<std::string> side_files{};  ///< relative to the source's folder
  std::vector<std::string> notes{};
  std::shared_ptr<const BorrowedRotations> borrowed{};  ///< null if new rotations are to be learned
};

ConvertPlan plan_conversion(const io::Checkpoint& source, const std::string& output, const ConvertOptions& options,
                            ThreadPool& threads);

}  // namespace halfbyte::jobs
