// A model's tensors as a table. The loader, `synth`, `convert`, `inspect` and the PyTorch bridge all read it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "io/checkpoint.h"
#include "nn/kronecker.h"

namespace halfbyte::nn {

/// All but `parameter` are layers: matrices that any dialect may store, named without ".weight".
enum class TensorRole : uint8_t {
  projection,  ///< the bulk of a model, which `convert` and `synth` quantise
  dense,       ///< small or easily harmed, so they leave it alone: a router, a modulation, a vision tower
  embedding,   ///< of tokens
  head,
  parameter,  ///< a plain tensor under its whole name, such as a norm's weight
};

enum class Bias : uint8_t { none, required, optional };

constexpr float kFp4CodeDeviation = 2.926F;  ///< of 16 equally likely E2M1 codes

/// What `synth` writes for a tensor that it does not quantise: bell-shaped noise, or exactly `values`. An i8 tensor is
/// random bytes, and an e8m0 one the block scales that give random FP4 codes that deviation. A projection
/// of e4m3 is FP8 with one scale.
struct RandomInit {
  float mean = 0;
  float deviation = 0;  ///< 0 means 1 / sqrt(inputs) for a layer, but 0.02 for an embedding or a head
  DType dtype = DType::bf16;
  Tensor values{};
  float bias_deviation = 0.02F;
};

struct TensorSpec {
  std::string name;  ///< by which the model asks for it
  Shape shape;       ///< as stored; a layer's is [outputs, inputs], behind the experts in a stack
  TensorRole role = TensorRole::projection;
  /// Layers of one group read the same input and run as one GEMM, so `convert` gives them one global scale.
  /// Calibration finds a layer's input if its group has the name of the stage that the GEMM computes.
  std::string group{};
  Bias bias = Bias::none;
  bool full_precision = false;      ///< a layer's input is never quantised
  bool tied = false;                ///< a head is the embedding matrix, unless the files hold a different one
  float offset = 0;                 ///< added to a parameter's stored values
  std::vector<RowRun> row_order{};  ///< the stored rows that make up a layer, in order; empty for all as they are
  RandomInit init{};
  std::string stored{};        ///< the name in the files, if that is not `name`
  bool takes_rotation = true;  ///< false for a layer that cannot run with one of ParoQuant's

  bool is_layer() const { return role != TensorRole::parameter; }
  /// A matrix for each expert in one tensor.
  bool is_stack() const { return is_layer() && shape.size() == 3; }
  const std::string& stored_name() const { return stored.empty() ? name : stored; }
  const std::string& group_name() const { return group.empty() ? name : group; }
};

/// In the order of loading.
using TensorTable = std::vector<TensorSpec>;

TensorSpec parameter(std::string name, Shape shape, RandomInit init);
/// "`name`.weight", the gain of a norm.
TensorSpec norm_weight(const std::string& name, int64_t size);
/// Adds `specs`, with `prefix` before each name and group.
void append(TensorTable& table, const std::string& prefix, TensorTable specs);

/// 1 / sqrt(inputs): the deviation of random weights that keep the size of their input.
float fan_in_deviation(int64_t inputs);

bool is_stored(const io::Checkpoint& checkpoint, const TensorSpec& spec);
/// Where a layer or a stack lies, after `check_stored`. A floating-point stack may be a tensor of the bare name.
io::StoredLayer stored_layer(const io::Checkpoint& checkpoint, const TensorSpec& spec);
/// Throws unless the headers show the spec's shape, a usable type and any required bias.
void check_stored(const io::Checkpoint& checkpoint, const TensorSpec& spec);

/// A layer on the host, with the spec's order of rows.
LinearWeights read_layer(const io::Checkpoint& checkpoint, const TensorSpec& spec, ThreadPool& threads);

/// The rows of `runs`, joined. With no runs, or an absent tensor, the argument itself.
Tensor reorder_rows(const Tensor& tensor, const std::vector<RowRun>& runs);
LinearWeights reorder_rows(LinearWeights layer, const std::vector<RowRun>& runs, ThreadPool& threads);

}  // namespace halfbyte::nn
