#include "io/rotations.h"

#include <algorithm>
#include <bitset>

#include "io/checkpoint_writer.h"
#include "io/dialects/dialects.h"
#include "io/layer_reader.h"

namespace halfbyte::io {
namespace {

enum Member : uint8_t { kPairs, kTheta, kChannelScales };

}  // namespace

// A repeated channel would be a race between two turns, and a large one a write outside the group.
std::string fault_of_pairs(const Tensor& pairs) {
  for (int64_t round = 0; round < pairs.rows(); ++round) {
    const auto* channels = pairs.row<int16_t>(round);
    std::bitset<kRotationGroup> seen;
    for (int64_t k = 0; k < pairs.cols(); ++k) {
      if (k % kRotationGroup == 0) seen.reset();
      const bool is_in_range = channels[k] >= 0 && channels[k] < kRotationGroup;
      if (!is_in_range || seen[channels[k]]) {
        return cat(" has the channel ", channels[k], is_in_range ? " twice" : ", which is out of range,", " in round ",
                   round, ", group ", k / kRotationGroup, "; each group of a round must be a permutation of 0 to ",
                   kRotationGroup - 1);
      }
      seen[channels[k]] = true;
    }
  }
  return "";
}

std::vector<std::string> rotation_tensors(std::string_view layer) {
  return {cat(layer, ".pairs"), cat(layer, ".theta"), cat(layer, ".channel_scales")};
}

std::optional<std::string> layer_rotated_by(std::string_view tensor) {
  return strip_suffix(tensor, {".pairs", ".theta", ".channel_scales"});
}

int64_t measure_rotation(const TensorFiles& files, std::string_view layer, int64_t cols) {
  const std::vector<std::string> names = rotation_tensors(layer);
  const auto is_present = [&](const std::string& name) { return files.has(name); };
  const auto present = std::ranges::find_if(names, is_present);
  if (present == names.end()) return 0;
  if (const auto absent = std::ranges::find_if_not(names, is_present); absent != names.end())
    files.refuse(*absent, " is missing, although ", *present, " is there: a ParoQuant rotation has three tensors");
  if (cols % kRotationGroup != 0) {
    files.refuse(names[kTheta], " rotates groups of ", kRotationGroup, " channels, but the layer has ", cols,
                 " inputs");
  }
  const TensorEntry& pairs = files.entry(names[kPairs]);
  const int64_t rounds = pairs.shape.empty() ? 0 : pairs.shape[0];
  if (pairs.dtype != DType::i16 || pairs.shape != Shape{rounds, cols} || rounds < 1 || rounds > kMostRotationRounds) {
    files.refuse(pairs.name, " is ", describe(pairs), ", but a layer with ", cols, " inputs needs I16 [krot, ", cols,
                 "], with a krot of 1 to ", kMostRotationRounds);
  }
  const TensorEntry& theta = files.entry(names[kTheta]);
  if (!is_wide_float(theta) || theta.shape != Shape{rounds, cols / 2}) {
    files.refuse(theta.name, " is ", describe(theta), ", but the pairs ", pairs.shape, " need floating-point angles ",
                 Shape{rounds, cols / 2});
  }
  const TensorEntry& scales = files.entry(names[kChannelScales]);
  if (!is_wide_float(scales) || (scales.shape != Shape{1, cols} && scales.shape != Shape{cols})) {
    files.refuse(scales.name, " is ", describe(scales), ", but a layer with ", cols,
                 " inputs needs floating-point scales ", Shape{1, cols});
  }
  return rounds;
}

PairRotation read_rotation(const TensorFiles& files, std::string_view layer, int64_t cols) {
  if (measure_rotation(files, layer, cols) == 0) return {};
  const std::vector<std::string> names = rotation_tensors(layer);
  const Tensor pairs = files.tensor(names[kPairs]);
  if (const std::string fault = fault_of_pairs(pairs); !fault.empty()) files.refuse(names[kPairs], fault);
  return {pairs, finite_floats(files, names[kTheta]), finite_floats(files, names[kChannelScales]).reshape({cols})};
}

void plan_rotation(std::string_view layer, int64_t rounds, int64_t cols, std::vector<TensorEntry>& tensors) {
  const std::vector<std::string> names = rotation_tensors(layer);
  tensors.push_back(TensorEntry::of(names[kPairs], DType::i16, {rounds, cols}));
  tensors.push_back(TensorEntry::of(names[kTheta], DType::f16, {rounds, cols / 2}));
  tensors.push_back(TensorEntry::of(names[kChannelScales], DType::f16, {1, cols}));
}

void write_rotation(const CheckpointWriter& writer, std::string_view layer, const PairRotation& rotation) {
  const std::vector<std::string> names = rotation_tensors(layer);
  writer.write(names[kPairs], rotation.pairs);
  writer.write(names[kTheta], rotation.theta.to(DType::f16));
  writer.write(names[kChannelScales], rotation.channel_scales.to(DType::f16));
}

}  // namespace halfbyte::io
