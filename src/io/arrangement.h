// The source's tensors under the names, and with the rows, that the output is to have.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "io/checkpoint_writer.h"
#include "io/stored_layer.h"

namespace halfbyte::io {

struct RowPiece {
  const StoredLayer* layer;
  int64_t begin;
  int64_t end;
};

/// A layer with its name and size in the output, and the names of its tensors in the source.
struct SourceLayer : StoredLayer {
  const StoredLayer* stored;       ///< the layer that its first row comes from
  std::vector<RowPiece> pieces{};  ///< where its rows come from, in order; empty if they are as stored

  /// The stored layers that it is read from.
  std::vector<const StoredLayer*> parts() const;
};

class Arrangement {
 public:
  /// Everything as it is stored. `source` outlives this.
  explicit Arrangement(const Checkpoint& source);

  /// By their names in the output.
  const std::map<std::string, SourceLayer>& layers() const { return layers_; }
  std::string name_in_output(const std::string& tensor) const;

  /// Renames every module or tensor that is a key, or lies under one. The longest key wins; an empty value removes it.
  void rename(std::map<std::string, std::string> names);
  /// Replaces the layers that `pieces` are taken from by one named `name`.
  void assemble(const std::string& name, const std::vector<RowPiece>& pieces);
  /// Turns transformers' `gate_up_proj` [E, 2M, H] and `down_proj` [E, H, M] under `experts` into E times `gate_proj`,
  /// `up_proj` and `down_proj`. False, and nothing changes, for other layouts or unless H and M are whole blocks.
  bool split_experts(const std::string& experts, int64_t block_cols);

 private:
  const Checkpoint& source_;
  std::map<std::string, SourceLayer> layers_;
  std::map<std::string, std::string> names_;
  std::list<StoredLayer> stacks_;  ///< each as one tall matrix
};

/// An output's container, names and rows, before its layers' formats are settled.
struct ArrangedPlan {
  CheckpointPlan output;
  std::unique_ptr<Arrangement> arrangement{};
  std::vector<NamedTensor> new_tensors{};
  std::vector<std::string> notes{};  ///< for the user
};

}  // namespace halfbyte::io
