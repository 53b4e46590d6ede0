// A trace is the named intermediates of one run, whatever wrote them and wherever they lie.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"
#include "core/tensor.h"
#include "io/safetensors.h"

namespace halfbyte::io {

/// A stage is read as a matrix whose columns are its last axis, so [1, S, H] and [S, H] have the same rows.
/// A vector is one column.
struct TraceStage {
  std::string name;
  DType dtype = DType::f32;  ///< as stored; the run may have computed in a narrower type
  Shape shape{};
  std::string where{};  ///< such as "captures/input.pt: hidden", to begin a message

  int64_t rows() const;
  int64_t cols() const { return shape.size() < 2 ? 1 : shape.back(); }
};

/// Threads may read together. Reading takes memory for the rows asked for alone: file pages are dropped after use.
class TraceSource {
 public:
  virtual ~TraceSource() = default;
  TraceSource(const TraceSource&) = delete;
  TraceSource& operator=(const TraceSource&) = delete;

  /// The file or folder, or a label.
  const std::string& path() const { return path_; }
  /// "order" is a JSON list of names. "run" is a JSON object, with the run's "dtype" and "precision" if known.
  const Metadata& metadata() const { return metadata_; }
  /// That "run", or null.
  Json run() const;
  /// The first `ordered_stages` are in the metadata's "order". The rest are sorted by name.
  const std::vector<TraceStage>& stages() const { return stages_; }
  int64_t ordered_stages() const { return ordered_stages_; }
  /// Null if there is no such stage.
  const TraceStage* find(std::string_view name) const;
  bool has(std::string_view name) const { return find(name) != nullptr; }
  /// This and the rest throw if there is no such stage.
  const TraceStage& stage(std::string_view name) const;

  /// A new f32 [end - begin, cols].
  Tensor rows(std::string_view name, int64_t begin, int64_t end) const;
  /// A new [end - begin, cols] of the stored type.
  Tensor stored_rows(std::string_view name, int64_t begin, int64_t end) const;
  /// A new tensor of the stored type and shape, which keeps integers and f64 exact.
  Tensor tensor(std::string_view name) const;

 protected:
  TraceSource(std::string path, Metadata metadata, std::vector<TraceStage> stages);

 private:
  /// Copies one row or more, as stored, into the contiguous `target`.
  virtual void read(const TraceStage& stage, int64_t begin, int64_t end, const Tensor& target) const = 0;

  std::string path_;
  Metadata metadata_;
  std::vector<TraceStage> stages_;
  int64_t ordered_stages_ = 0;
  std::map<std::string, size_t, std::less<>> index_;
};

std::shared_ptr<TraceSource> open_safetensors_trace(const std::string& path);

/// Shares host `tensors`, which are in execution order.
std::shared_ptr<TraceSource> trace_in_memory(std::string label, std::vector<NamedTensor> tensors,
                                             Metadata metadata = {});

/// Where a stage's elements lie: in a file, as torch.save and NumPy leave them, or in `values`.
struct StagePlace {
  TraceStage stage;
  std::string file{};
  int64_t storage_offset = 0;  ///< in bytes, from the start of the file
  int64_t storage_bytes = 0;
  int64_t first_element = 0;  ///< from the start of the storage
  Shape strides{};            ///< in elements; 0 repeats an element
  bool big_endian = false;
  Tensor values{};  ///< row-major, for a stage that has no file
};

/// Refuses a stage that reaches outside its storage, and a storage that reaches outside its file.
std::shared_ptr<TraceSource> open_placed_trace(std::string path, const std::vector<StagePlace>& places,
                                               Metadata metadata = {});

/// A safetensors trace of `stages`, which are in execution order. `run` is a JSON object that says how they were made.
void write_trace(const std::string& path, const std::vector<NamedTensor>& stages, const std::string& run);

}  // namespace halfbyte::io
