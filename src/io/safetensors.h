#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/tensor.h"
#include "io/staging.h"

namespace halfbyte::io {

using Metadata = std::map<std::string, std::string>;

/// A tensor as its file's header describes it.
struct TensorEntry {
  std::string name;
  std::string type;              ///< the file's word, such as "BF16"
  std::optional<DType> dtype{};  ///< absent for a type that we can only copy, such as U32. F4 and BOOL are u8
  Shape shape{};                 ///< in elements of `dtype`: the last axis of an F4 tensor is halved
  int64_t offset = 0;            ///< from the start of the file
  int64_t bytes = 0;

  static TensorEntry of(std::string name, DType dtype, Shape shape);
};

class MappedFile;

/// A memory-mapped file whose header has been checked. Its tensors may outlive it.
class SafetensorsFile {
 public:
  explicit SafetensorsFile(std::string path);

  const std::string& path() const { return path_; }
  int64_t file_bytes() const;
  const Metadata& metadata() const { return metadata_; }
  /// Sorted by name.
  const std::vector<TensorEntry>& entries() const { return entries_; }
  /// Null if there is no such tensor.
  const TensorEntry* find(std::string_view name) const;

  /// A copy of the tensor as stored.
  Tensor tensor(std::string_view name) const;
  /// A read-only u8 view of `count` bytes of `entry`, from its byte `begin`. Its pages leave memory with its last
  /// owner. What was read from it can be trusted once `require_unchanged` has passed.
  Tensor bytes(const TensorEntry& entry, int64_t begin, int64_t count) const;
  /// Throws if the file was written to or cut short since it was opened.
  void require_unchanged() const;

 private:
  std::string path_;
  std::shared_ptr<const MappedFile> mapping_;
  Metadata metadata_;
  std::vector<TensorEntry> entries_;
};

/// Whether to wait for the disk before a file appears, so that it is whole even after a power cut.
enum class Flush : bool { no, yes };

/// Writes a file whose tensors are declared first and then given in any order, whole or in pieces.
/// Nothing appears at `path` before `publish`, and nothing is left behind without it.
class SafetensorsWriter {
 public:
  SafetensorsWriter(const std::string& path, std::vector<TensorEntry> entries, const Metadata& metadata = {});
  ~SafetensorsWriter();
  SafetensorsWriter(const SafetensorsWriter&) = delete;
  SafetensorsWriter& operator=(const SafetensorsWriter&) = delete;

  int64_t file_bytes() const;
  /// Where the file lies until it is published.
  const std::string& hidden_path() const;
  /// Puts the bytes of `piece`, from any device, at byte `begin` of the tensor. Threads may call it together.
  void write(std::string_view name, const Tensor& piece, int64_t begin = 0);
  /// Every declared byte has been written once.
  void publish(Flush flush = Flush::yes, Replace replace = Replace::yes);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

struct NamedTensor {
  std::string name;
  Tensor tensor;
};

/// Writes a whole file atomically.
void write_safetensors(const std::string& path, const std::vector<NamedTensor>& tensors, const Metadata& metadata = {});

}  // namespace halfbyte::io
