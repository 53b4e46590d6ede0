#include "formats/linear_weights.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "core/error.h"
#include "formats/rotate_pairs.h"

namespace halfbyte {
namespace {

void check_rank(Rank rank) {
  require(rank.index >= 0 && rank.index < rank.count, "there is no rank ", rank.index, " among ", rank.count,
          ": ranks count from 0");
}

QuantMatrix slice_cols(const QuantMatrix& matrix, int64_t begin, int64_t end, ThreadPool& threads) {
  const auto part = [&](const Tensor& whole, int64_t cols_per_element) {
    return whole ? whole.slice_cols(begin / cols_per_element, ceil_div(end, cols_per_element)).clone() : Tensor();
  };
  if (is_packed_int(matrix.format)) return slice_cols(matrix.as_int8(threads), begin, end, threads);
  QuantMatrix slice;
  if (is_fp4(matrix.format)) {
    const Fp4Rows rows = matrix.unpack(threads);
    slice = QuantMatrix::pack(
        {rows.format, part(rows.codes, 2), part(rows.block_scales, matrix.block_cols), rows.global_scales}, threads);
  } else {
    slice = QuantMatrix::eight_bit(matrix.format, part(matrix.codes, 1), matrix.global_scales,
                                   part(matrix.block_scales, matrix.block_cols), matrix.block_cols);
  }
  slice.rotation_group = matrix.rotation_group;
  return slice;
}

}  // namespace

Tensor effective_weight(const LinearWeights& layer, ThreadPool& threads) {
  Tensor weight = layer.matrix.dequantize(threads);
  if (layer.rotation) WeightRotator(layer.rotation).unrotate(weight, threads);
  for (int64_t row = 0; layer.pre_quant_scale && row < weight.rows(); ++row) {
    auto* values = weight.row<float>(row);
    std::transform(values, values + weight.cols(), layer.pre_quant_scale.data<float>(), values, std::multiplies<>());
  }
  return weight;
}

LinearWeights split_outputs(const LinearWeights& layer, Rank rank, ThreadPool& threads, std::vector<int64_t> sections) {
  check_rank(rank);
  if (sections.empty()) sections = {layer.matrix.rows};
  require(std::ranges::min(sections) > 0 && std::reduce(sections.begin(), sections.end()) == layer.matrix.rows,
          "sections of ", sections, " rows do not make up a layer of ", layer.matrix.rows, " outputs");
  if (rank.count == 1) return layer;
  std::vector<RowRange> ranges;
  std::vector<Tensor> biases;
  int64_t first = 0;
  for (const int64_t rows : sections) {
    require(rows % rank.count == 0, rows, " outputs cannot be shared equally among ", rank.count, " ranks");
    const int64_t share = rows / rank.count;
    const int64_t begin = first + rank.index * share;
    ranges.push_back({&layer.matrix, begin, begin + share});
    if (layer.bias) biases.push_back(layer.bias.slice_rows(begin, begin + share));
    first += rows;
  }
  LinearWeights slice = layer;
  slice.matrix = gather_rows(ranges, threads);
  if (layer.bias) slice.bias = join_rows(biases);
  return slice;
}

LinearWeights split_inputs(const LinearWeights& layer, Rank rank, ThreadPool& threads) {
  check_rank(rank);
  if (rank.count == 1) return layer;
  const QuantMatrix& matrix = layer.matrix;
  const int64_t unit = std::lcm(std::max<int64_t>(matrix.block_cols, 1),
                                std::max<int64_t>(matrix.rotation_group, layer.rotation ? kRotationGroup : 1));
  require(matrix.cols % (rank.count * unit) == 0, matrix.cols, " inputs cannot be shared among ", rank.count,
          " ranks in equal multiples of ", unit);
  const int64_t begin = matrix.cols / rank.count * rank.index;
  const int64_t end = begin + matrix.cols / rank.count;
  LinearWeights slice = layer;
  slice.matrix = slice_cols(matrix, begin, end, threads);
  if (rank.index != 0) slice.bias = {};
  if (layer.pre_quant_scale) slice.pre_quant_scale = layer.pre_quant_scale.slice_rows(begin, end).clone();
  if (layer.rotation) slice.rotation = slice_rotation(layer.rotation, begin, end);
  return slice;
}

}  // namespace halfbyte
