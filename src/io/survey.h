#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "io/declarations.h"
#include "io/stored_layer.h"

namespace halfbyte::io {

/// Every layer of a checkpoint, and how its dialect was told.
struct Survey {
  std::map<std::string, StoredLayer, std::less<>> layers;
  Dialect dialect = Dialect::plain;
  std::vector<std::string> evidence;
  std::vector<std::string> notes;
};

/// Decides each layer's format from its tensors, and accounts for every tensor under a quantised layer.
Survey survey(const TensorFiles& files, const Declarations& declared, Layout choice);

/// True for the tensors that may share a quantised layer's prefix without being part of it.
bool may_lie_under_layer(std::string_view tensor);

/// True for what calibration leaves that has no bearing on weights: the scales and offsets of a quantised KV cache,
/// attention or layer output, and observers' ranges.
bool is_calibration_record(std::string_view tensor);

}  // namespace halfbyte::io
