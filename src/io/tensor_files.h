#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "core/error.h"
#include "io/dialect.h"
#include "io/safetensors.h"

namespace halfbyte::io {

struct ShardIndex;

/// The tensors of one file, or of all the shards in a folder, under one set of names.
class TensorFiles {
 public:
  explicit TensorFiles(const std::string& path, Shards needed = Shards::all);

  const std::string& path() const { return path_; }
  const std::string& folder() const { return folder_; }
  bool is_single_file() const { return is_single_file_; }
  const std::vector<SafetensorsFile>& shards() const { return shards_; }
  int64_t file_bytes() const;
  const Metadata& metadata() const { return metadata_; }
  /// Files in the folder that were passed over, and why.
  const std::vector<std::string>& notes() const { return notes_; }
  /// Throws if a file was written to or cut short since it was opened.
  void require_unchanged() const;
  /// Sorted.
  const std::vector<std::string>& names() const { return names_; }
  /// The names that begin with `prefix`.
  std::vector<std::string> names_under(std::string_view prefix) const;

  /// Null if there is no such tensor.
  const TensorEntry* find(std::string_view name) const;
  bool has(std::string_view name) const { return find(name) != nullptr; }
  /// These throw if there is no such tensor.
  const TensorEntry& entry(std::string_view name) const;
  const SafetensorsFile& file_of(std::string_view name) const;
  Tensor tensor(std::string_view name) const { return file_of(name).tensor(name); }
  /// A u8 view of `count` bytes from byte `begin` of the tensor.
  Tensor bytes(std::string_view name, int64_t begin, int64_t count) const;
  /// A new f32 tensor from any floating-point type, the 8-bit ones included.
  Tensor floats(std::string_view name) const;

  /// "FILE: NAME", to begin a message.
  std::string where(std::string_view name) const;
  /// Throws "FILE: NAME" followed by `parts`.
  template <class... Parts>
  [[noreturn]] void refuse(std::string_view name, const Parts&... parts) const {
    fail(where(name), parts...);
  }

 private:
  struct Place {
    const SafetensorsFile* file;
    const TensorEntry* entry;
  };

  void open_index(const ShardIndex& index);
  void open_folder();
  bool repeats_a_tensor(const SafetensorsFile& other) const;
  void add_shards(const std::vector<std::string>& paths);
  void list_tensors();
  const Place* place_of(std::string_view name) const;
  const Place& known_place(std::string_view name) const;

  std::string path_;
  std::string folder_;
  Shards needed_;
  std::set<std::string, std::less<>> left_out_;  ///< blocks and layers that reach into an absent shard
  bool is_single_file_ = false;
  std::vector<SafetensorsFile> shards_;
  int64_t tensor_count_ = 0;
  Metadata metadata_;
  std::vector<std::string> notes_;
  std::vector<std::string> names_;
  std::vector<Place> places_;  ///< beside `names_`
};

/// True for BF16, F16, F32 and F64.
bool is_wide_float(const TensorEntry& entry);
/// True for F8_E4M3 and F8_E5M2.
bool is_fp8(const TensorEntry& entry);
/// Such as "U8 [16, 64]".
std::string describe(const TensorEntry& entry);

/// As `load_floats`, and for the 8-bit floats too.
void decode_floats(const void* source, DType dtype, int64_t count, float* values);

/// True for anything of that name, a dangling link included.
bool path_exists(const std::string& path);

}  // namespace halfbyte::io
