#include "nn/tensor_table.h"

#include <cmath>
#include <span>

#include "core/error.h"
#include "io/stored_layer.h"
#include "io/tensor_files.h"

namespace halfbyte::nn {
namespace {

/// Seven times what DeepSeek-V4-Pro has. A damaged config must not exhaust the memory.
constexpr size_t kMostTensors = size_t{1} << 19;

/// As transformers saves experts, with no ".weight".
bool is_bare_stack(const io::Checkpoint& checkpoint, const TensorSpec& spec) {
  return spec.is_stack() && !checkpoint.has_layer(spec.stored_name()) && checkpoint.has(spec.stored_name());
}

}  // namespace

TensorSpec parameter(std::string name, Shape shape, RandomInit init) {
  return {.name = std::move(name), .shape = std::move(shape), .role = TensorRole::parameter, .init = std::move(init)};
}

TensorSpec norm_weight(const std::string& name, int64_t size) {
  return parameter(name + ".weight", {size}, {1, 0.05F});
}

void append(TensorTable& table, const std::string& prefix, TensorTable specs) {
  require(table.size() < kMostTensors, "config.json describes a model of more than ", kMostTensors, " tensors");
  for (TensorSpec& spec : specs) {
    spec.name.insert(0, prefix);
    if (!spec.group.empty()) spec.group.insert(0, prefix);
    table.push_back(std::move(spec));
  }
}

float fan_in_deviation(int64_t inputs) { return 1 / std::sqrt(static_cast<float>(inputs)); }

bool is_stored(const io::Checkpoint& checkpoint, const TensorSpec& spec) {
  const std::string& name = spec.stored_name();
  if (is_bare_stack(checkpoint, spec)) return true;
  return spec.is_layer() ? checkpoint.has_layer(name) || checkpoint.has(name + ".weight") : checkpoint.has(name);
}

io::StoredLayer stored_layer(const io::Checkpoint& checkpoint, const TensorSpec& spec) {
  check_stored(checkpoint, spec);
  const std::string& name = spec.stored_name();
  if (checkpoint.has_layer(name)) return checkpoint.stored(name);
  const io::TensorEntry& entry = checkpoint.entry(name);
  const Shape& shape = entry.shape;
  const int64_t scale_bytes = shape[0] * shape[1] * int64_t{sizeof(float)};
  return {.name = name,
          .info = {.rows = shape[1],
                   .cols = shape[2],
                   .experts = shape[0],
                   .stored_bytes = entry.bytes,
                   .resident_bytes = entry.bytes + scale_bytes},
          .codes = name,
          .code_dtype = entry.dtype.value_or(DType::f32),
          .stored_rows = shape[1],
          .stored_cols = shape[2]};
}

void check_stored(const io::Checkpoint& checkpoint, const TensorSpec& spec) {
  const std::string& name = spec.stored_name();
  const bool is_named_weight = spec.is_layer() && !spec.is_stack();
  const std::string tensor = is_named_weight ? name + ".weight" : name;
  const auto refuse_shape = [&](const Shape& found) {
    const bool is_layer = spec.is_layer() && checkpoint.has_layer(name);
    checkpoint.files().refuse(is_layer && spec.is_stack() ? checkpoint.stored(name).codes : tensor, " is ", found,
                              ", but the model needs ", spec.shape);
  };
  if (!spec.is_layer() || !checkpoint.has_layer(name)) {
    if (checkpoint.shape(tensor) != spec.shape) refuse_shape(checkpoint.shape(tensor));
    if (is_named_weight) checkpoint.files().refuse(tensor, " is neither floating-point nor quantised with scales");
    if (spec.init.dtype != DType::i64 && !io::is_wide_float(checkpoint.entry(tensor)))
      checkpoint.files().refuse(tensor, " is not floating-point");
    require(spec.bias != Bias::required, checkpoint.path(), ": ", name, "_bias is missing");
    return;
  }
  const io::StoredLayer& layer = checkpoint.stored(name);
  const Shape found = layer.stacked({layer.info.rows, layer.info.cols});
  Shape padded = spec.shape;
  for (int64_t& extent : std::span(padded).last(2)) extent = round_up(extent, layer.padded_to);
  if (found != spec.shape && found != padded) refuse_shape(found);
  require(spec.bias != Bias::required || layer.info.has_bias, checkpoint.path(), ": ", name, ".bias is missing");
  require(spec.bias != Bias::none || !layer.info.has_bias, checkpoint.path(), ": ", name,
          ".bias is present, but the model gives this layer none");
  if (spec.role == TensorRole::embedding && (layer.info.rotation_rounds > 0 || layer.info.has_pre_quant_scale))
    checkpoint.files().refuse(tensor, " has a rotation or a pre_quant_scale, which only a linear layer can take");
}

LinearWeights read_layer(const io::Checkpoint& checkpoint, const TensorSpec& spec, ThreadPool& threads) {
  LinearWeights layer = checkpoint.linear(spec.stored_name(), threads, {spec.shape.at(0), spec.shape.at(1)});
  check_stored(checkpoint, spec);
  layer.full_precision |= spec.full_precision;
  return reorder_rows(std::move(layer), spec.row_order, threads);
}

Tensor reorder_rows(const Tensor& tensor, const std::vector<RowRun>& runs) {
  if (!tensor || runs.empty()) return tensor;
  std::vector<Tensor> parts;
  parts.reserve(runs.size());
  for (const RowRun& run : runs) parts.push_back(tensor.slice_rows(run.begin, run.end));
  return join_rows(parts);
}

LinearWeights reorder_rows(LinearWeights layer, const std::vector<RowRun>& runs, ThreadPool& threads) {
  if (runs.empty()) return layer;
  std::vector<RowRange> ranges;
  ranges.reserve(runs.size());
  for (const RowRun& run : runs) ranges.push_back({&layer.matrix, run.begin, run.end});
  layer.matrix = gather_rows(ranges, threads);
  layer.bias = reorder_rows(layer.bias, runs);
  return layer;
}

}  // namespace halfbyte::nn
