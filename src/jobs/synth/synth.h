// Checkpoints with a real model's names and sizes and random weights, for trying a machine before a download.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"
#include "core/progress.h"
#include "formats/quant_matrix.h"
#include "io/dialect.h"

namespace halfbyte::jobs {

constexpr float kCodeDeviation = 2.926F;  ///< of 16 equally likely E2M1 codes

/// The deviation of weights whose product keeps the size of its input.
float keeping_size(int64_t inputs);

/// A tensor that stays dense: `mean` plus bell-shaped noise of that `deviation`, or else exactly `values`.
/// An i8 tensor is random bytes, and an e8m0 one the block scales that give random FP4 codes that `deviation`.
struct SynthTensor {
  std::string name;
  Shape shape;
  DType dtype = DType::bf16;
  float mean = 0;
  float deviation = 0;
  Tensor values{};  ///< converted to `dtype`
};

/// A matrix stored in the format that the user asks for. Its bias, if any, is a `SynthTensor`.
struct SynthLayer {
  std::string name;  ///< the prefix, without ".weight"
  int64_t rows = 0;
  int64_t cols = 0;
  float deviation = 0;  ///< of the weights; 0 means `keeping_size(cols)`
};

struct SynthInventory {
  io::Dialect dialect = io::Dialect::modelopt;
  /// With a config the output is a folder. Without one (null) it is a single file with no metadata.
  Json config{};
  std::vector<SynthTensor> tensors{};
  std::vector<SynthLayer> layers{};
};

/// The gain of the norm `name`, scattered around `mean`.
SynthTensor synth_gain(const std::string& name, int64_t size, float mean = 1);
/// A token embedding or a head.
SynthTensor synth_table(const std::string& name, int64_t vocabulary, int64_t hidden);
/// The three layers of a decoder block's MLP, under transformers' names.
void add_synth_mlp(SynthInventory& inventory, const std::string& block, int64_t hidden, int64_t intermediate);

struct SynthOptions;
struct SynthResult;

struct SynthPreset {
  std::string_view name;
  int64_t layers;  ///< of the real model
  SynthInventory (*describe)(int64_t layers);
  /// In place of `describe`, for a model with experts.
  SynthInventory (*describe_mixture)(int64_t layers, const SynthOptions& options) = nullptr;
  /// In place of both, for a folder of several models.
  SynthResult (*write)(const std::string& output, const SynthOptions& options, const Progress& progress) = nullptr;
};

/// The table is in presets.cpp.
std::span<const SynthPreset> synth_presets();

struct SynthOptions {
  int64_t layers = 0;             ///< 0 for as many as the real model has
  Format format = Format::nvfp4;  ///< nvfp4, mxfp4, or dense for bf16
  uint64_t seed = 0;
  int threads = 0;
  int64_t experts = 0;   ///< in each layer; 0 for as many as the real model has
  bool rotated = false;  ///< ParoQuant: with MXFP4, the layers in blocks get random rotations
};

struct SynthResult {
  std::string path;
  int64_t tensors = 0;
  int64_t weights = 0;
  int64_t bytes = 0;  ///< of the safetensors files
};

/// The same inventory, format and seed give the same bytes, whatever the thread count.
SynthResult synth(const SynthInventory& inventory, const std::string& output, const SynthOptions& options = {},
                  const Progress& progress = {});
SynthResult synth(std::string_view preset, const std::string& output, const SynthOptions& options = {},
                  const Progress& progress = {});

}  // namespace halfbyte::jobs
