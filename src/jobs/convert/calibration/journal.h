#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/json.h"
#include "formats/quant_matrix.h"
#include "io/safetensors.h"

namespace halfbyte::jobs {

using NamedTensors = std::map<std::string, Tensor>;

/// What calibration has found for one stored layer, on the host.
struct SolvedLayer {
  Fp4Rows rows{};  ///< absent if the layer keeps its values
  float largest_input = 0;
  int64_t input_rows = 0;
  PairRotation rotation{};  ///< that `rows` are stored under
  /// Of a rotation that was learned; see `LearnedRotation`.
  float error_before = 0;
  float error_after = 0;
};

/// By their names in the source.
using SolvedLayers = std::map<std::string, SolvedLayer>;

/// A calibration's work so far, in the folder "OUTPUT.calibrating". Each file appears whole, so a run that was killed
/// can go on from it. Tensors are written from any device, and read to the host.
class Journal {
 public:
  /// `run` is all that decides the result. The folder of another run is emptied, unless that run is still going on.
  Journal(const std::string& output, const Json& run);
  /// Leaves the folder only if it holds any work.
  ~Journal();
  Journal(const Journal&) = delete;
  Journal& operator=(const Journal&) = delete;

  const std::string& folder() const { return folder_; }
  bool has_dropped_other_run() const { return has_dropped_other_run_; }

  void write(const std::string& name, const NamedTensors& tensors) const;
  /// Empty if there are none of that name.
  NamedTensors read(const std::string& name) const;

  void write_block(int64_t index, const SolvedLayers& layers) const;
  /// Throws unless the blocks below `count` are there and whole.
  void require_blocks(int64_t count) const;
  /// Lets `layer` read those of the blocks below `count`.
  void open_blocks(int64_t count);
  /// All absent and zero for a layer that is in no block.
  SolvedLayer layer(const std::string& name) const;
  /// The same without its tensors.
  SolvedLayer summary(const std::string& name) const;

  /// Forgets all work.
  void clear();
  /// Also takes the folder away, unless someone has put files of their own there.
  void remove();

 private:
  std::string path_of(const std::string& name) const;
  void remove_empty_folder() const noexcept;
  /// Null if no block has the layer.
  const io::SafetensorsFile* block_with(const std::string& layer) const;

  std::string folder_;
  int lock_ = -1;
  bool has_dropped_other_run_ = false;
  std::vector<io::SafetensorsFile> blocks_;
};

}  // namespace halfbyte::jobs
