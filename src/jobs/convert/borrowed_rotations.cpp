#include "jobs/convert/borrowed_rotations.h"

#include <cmath>

#include "core/json.h"
#include "formats/rotate_pairs.h"
#include "io/dialects/dialects.h"
#include "io/rotations.h"
#include "models/naming.h"

namespace halfbyte::jobs {
namespace {

// A model saved with its vision tower and without differ in what comes before "layers.".
std::string place_of(const std::string& layer) {
  const size_t blocks = layer.find(".layers.");
  return blocks == std::string::npos || models::role_by_name(layer) != nn::TensorRole::projection
             ? layer
             : layer.substr(blocks + 1);
}

}  // namespace

BorrowedRotations::BorrowedRotations(const std::string& path) : files_(path) {
  if (const std::string config = files_.folder() + "/config.json"; io::path_exists(config))
    io::paroquant::check_group_size(Json::read_file(config)["quantization_config"]);
  for (const std::string& tensor : files_.names()) {
    if (const std::optional<std::string> layer = io::layer_rotated_by(tensor)) by_place_[place_of(*layer)] = *layer;
  }
  require(!by_place_.empty(), path, " has no rotations to borrow: no tensor is named *.theta, as ParoQuant's are");
}

std::optional<std::string> BorrowedRotations::own_name(const std::string& layer) const {
  if (files_.has(io::rotation_tensors(layer)[0])) return layer;
  const auto found = by_place_.find(place_of(layer));
  return found == by_place_.end() ? std::nullopt : std::optional(found->second);
}

int64_t BorrowedRotations::rounds(const std::string& layer, int64_t cols) const {
  const std::optional<std::string> name = own_name(layer);
  return name ? io::measure_rotation(files_, *name, cols) : 0;
}

PairRotation BorrowedRotations::read(const std::string& layer, int64_t cols) const {
  const std::string name = own_name(layer).value_or(layer);
  PairRotation rotation = round_for_storage(io::read_rotation(files_, name, cols));
  for (int64_t k = 0; k < cols; ++k) {
    if (const float scale = rotation.channel_scales.data<float>()[k]; scale == 0 || std::isinf(scale)) {
      files_.refuse(io::rotation_tensors(name).back(), " is ", scale, " in f16 at channel ", k,
                    ", but weights are divided by it");
    }
  }
  for (const float angle : rotation.theta.floats()) {
    if (std::isinf(angle)) files_.refuse(io::rotation_tensors(name)[1], " holds an angle beyond the range of f16");
  }
  return rotation;
}

}  // namespace halfbyte::jobs
