// What `convert` will do to each tensor, settled before anything is written.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "io/arrangement.h"
#include "jobs/convert/borrowed_rotations.h"
#include "jobs/convert/convert.h"
#include "models/family.h"

namespace halfbyte::jobs {

/// A layer that is read as a matrix. Its target is dense, in its own format (codes and scales are kept), or FP4.
struct LayerStep {
  const io::SourceLayer* source;
  io::StoredLayer target;
  bool folds_pre_quant_scale = false;  ///< into the weights
  /// The source's rotation, if any, is folded into the weights, and the target's, if any, is a new one.
  bool changes_basis = false;
  bool is_calibrated = false;  ///< calibration sees its input

  bool keeps_codes() const {
    const bool unpacks = is_packed_int(source->info.format) && target.info.format == Format::int8;
    return (unpacks || target.format_name() == source->format_name()) && keeps_basis();
  }
  bool keeps_basis() const { return !folds_pre_quant_scale && !changes_basis; }
  bool recasts_mxfp4() const {
    return source->info.format == Format::mxfp4 && target.info.format == Format::nvfp4 && keeps_basis();
  }
  /// True if calibration chooses its codes.
  bool is_solved() const { return is_calibrated && is_fp4(target.info.format) && !keeps_codes() && !recasts_mxfp4(); }
  bool gains_input_scale() const {
    return is_calibrated && target.info.format == Format::nvfp4 && target.info.has_input_scale;
  }
  bool gains_rotation() const { return changes_basis && target.info.rotation_rounds > 0; }
};

/// A tensor whose bytes are copied.
struct CopyStep {
  std::string source;
  std::string target;
};

struct ConvertPlan : io::ArrangedPlan {
  explicit ConvertPlan(const io::Checkpoint& source) : roles(source) {}

  models::LayerRoles roles;
  std::vector<LayerStep> layers{};
  std::vector<CopyStep> copies{};
  std::vector<std::string> side_files{};                ///< relative to the source's folder
  std::shared_ptr<const BorrowedRotations> borrowed{};  ///< null if new rotations are to be learned
};

ConvertPlan plan_conversion(const io::Checkpoint& source, const std::string& output, const ConvertOptions& options,
                            ThreadPool& threads);

}  // namespace halfbyte::jobs
