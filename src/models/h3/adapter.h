#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/json.h"
#include "models/h3/head_bank.h"
#include "models/h3/reader.h"
#include "models/h3/schedule.h"
#include "nn/adapter.h"

namespace halfbyte::io {
struct LoraFile;
}  // namespace halfbyte::io

namespace halfbyte::models::h3 {

struct AdapterOptions {
  std::optional<double> alpha{};            ///< for every module, whatever the file says
  std::optional<QkvOrder> qkv_order{};      ///< of the rows of a fused B
  std::string time_grid{};                  ///< for `read_time_grid`: full-width AdaLN pairs on a pruned model need one
  std::vector<std::string> grid_folders{};  ///< where one is looked for if none is named
};

/// An AdaLN pair made for the full model. Its input, which a pruned model no longer has, is interpolated from `grid`.
struct GridPair {
  nn::LowRank pair;
  Tensor grid;  ///< f32 [levels, inputs]
};

/// A bias's or a norm's weight gains scale * values.
struct Offset {
  Tensor values;
  float scale = 1;
};

/// A gate's weight becomes scale * values, whether or not the checkpoint has one.
struct WholeWeight {
  Tensor values;  ///< [rows, cols], in the file's float type
  float scale = 1;
};

/// What adapters do to one module. The pairs and offsets go on top of a weight or a bank that takes the module's place.
struct Updates {
  std::vector<nn::LowRank> pairs{};
  std::vector<GridPair> grid_pairs{};
  std::vector<Offset> offsets{};
  std::optional<WholeWeight> weight{};  ///< only of a block's gate
  HeadBank bank{};                      ///< only of the two output layers
};

/// A LoRA file with every tensor bound to a module of one model, on the host.
class Adapter {
 public:
  /// Throws, naming it, for any tensor that cannot be bound.
  /// The alpha of `options` is that with which `file` was read.
  Adapter(const io::LoraFile& file, const Reader& model, const AdapterOptions& options = {});

  /// `file`, `dialect`, `tensors_found`, `tensors_bound`, `qkv_order` (of a fused B, else null) and `groups`: for each
  /// distinct `rank`, `scale` and `scale_source`, the number of `modules`.
  const Json& receipt() const { return receipt_; }
  const std::string& path() const { return path_; }
  const DeclaredSampling& sampling() const { return sampling_; }
  /// True if it brings a whole gate for every block.
  bool has_gates() const { return has_gates_; }
  /// True if it updates gates that neither it nor the checkpoint has.
  bool needs_gates() const { return needs_gates_; }
  /// In each of its two banks, or 0.
  int64_t heads() const { return heads_; }
  /// The host memory of its tensors.
  int64_t bytes() const { return bytes_; }
  /// Appends what this adapter does to `module`, times `strength`.
  void add_to(Updates& updates, std::string_view module, float strength) const;

 private:
  std::string path_;
  std::map<std::string, Updates, std::less<>> updates_;
  DeclaredSampling sampling_;
  bool has_gates_ = false;
  bool needs_gates_ = false;
  int64_t heads_ = 0;
  Json receipt_;
  int64_t bytes_ = 0;
};

struct ActiveAdapter {
  std::shared_ptr<const Adapter> adapter;
  float strength = 1;

  bool operator==(const ActiveAdapter&) const = default;
};

/// Throws unless these can act together: at most one brings gates and one banks, the latter at strength 1.
void check_stack(const std::vector<ActiveAdapter>& adapters);

}  // namespace halfbyte::models::h3
