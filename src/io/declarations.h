#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "core/json.h"
#include "io/dialect.h"
#include "io/tensor_files.h"

namespace halfbyte::io {

/// What ComfyUI records about one layer.
struct Marker {
  std::string where;  ///< for messages
  std::string format;
  bool full_precision = false;
  int64_t rotation_group = 0;
  int64_t group_cols = 0;  ///< of packed integers with a scale for each group
  Shape true_shape{};      ///< if the weight is padded and its writer kept the size
};

/// What a checkpoint says about itself. Tensors decide each layer's format; this settles only what they cannot.
struct Declarations {
  Json config{};
  Dialect dialect = Dialect::plain;  ///< the one that a config names
  std::string source{};              ///< which config that was, as evidence
  bool config_in_header = false;
  bool swapped_nibbles = false;
  int64_t group_size = 0;
  int64_t rotation_rounds = 0;            ///< ParoQuant's krot
  std::vector<std::string> exclusions{};  ///< shell patterns
  Shape fp8_block{128, 128};
  std::map<std::string, Marker, std::less<>> markers{};  ///< by layer
  std::string marker_source{};                           ///< empty if nothing marks the file as ComfyUI's
  std::string old_fp8_flag{};                            ///< the name of ComfyUI's `scaled_fp8` tensor
};

/// Adds what one `quantization_config` of the checkpoint at `path` says. `origin` names its file, as evidence.
void read_method(const std::string& path, const Json& config, const std::string& origin, Declarations& declared);

/// Reads the configs and markers. Refuses, by name, methods and schemes that are not supported.
Declarations read_declarations(const TensorFiles& files);

/// True for `scaled_fp8`, which marks ComfyUI's older FP8 files and belongs to no layer.
bool is_file_marker(std::string_view tensor);

/// Appends the strings in `list`, which may be null.
void append_strings(const Json& list, std::vector<std::string>& strings);
/// Takes [rows, cols] from `size`, unless that is null.
void read_fp8_block(const Json& size, Declarations& declared);

}  // namespace halfbyte::io
