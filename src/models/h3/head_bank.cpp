#include "models/h3/head_bank.h"

#include "core/error.h"
#include "core/thread_pool.h"
#include "io/limits.h"
#include "io/lora.h"
#include "nn/adapter.h"

namespace halfbyte::models::h3 {
namespace {

/// [heads, the elements of `base`], which is a weight or a bias.
Tensor whole_heads(const std::string& path, const io::LoraModule& entry, const Tensor& base, int64_t heads) {
  const nn::LowRank update = nn::update_of(entry);
  Shape shape = base.shape();
  shape[0] *= heads;
  require(entry.reshape == shape && update.outputs() == shape[0] && update.inputs() == base.cols(), path, ": ",
          entry.name, " has reshape_weight ", entry.reshape, " and factors for ",
          Shape{update.outputs(), update.inputs()}, ", but ", heads, " heads need ", shape);
  require(element_count(shape) <= io::kMostUnstoredElements, path, ": ", entry.name, " has too many heads: ", heads);
  const Tensor stacked = Tensor::zeros(shape, DType::f32);
  copy(base, stacked.slice_rows(0, base.rows()));
  nn::merge(update, stacked);
  Tensor bank = stacked.reshape({heads, base.size()});
  for (int64_t head = 1; head < heads; ++head) {
    for (int64_t i = 0; i < base.size(); ++i) bank.row<float>(head)[i] += bank.row<float>(0)[i];
  }
  return bank;
}

}  // namespace

HeadBank read_whole_heads(const std::string& path, const io::LoraModule& entry, const Module& module) {
  require(entry.weights && entry.biases, path, ": ", entry.name, " has a bank of ",
          entry.weights ? "weights but none of biases" : "biases but none of weights");
  const int64_t heads = entry.weights.rows();
  require(entry.weights.shape() == Shape{heads, module.rows, module.cols} &&
              entry.biases.shape() == Shape{heads, module.rows},
          path, ": ", entry.name, " has heads ", entry.weights.shape(), " and biases ", entry.biases.shape(),
          ", but the model's head is ", Shape{module.rows, module.cols});
  return {entry.weights.to(DType::f32), entry.biases.to(DType::f32)};
}

HeadBank read_head_differences(const std::string& path, const io::LoraModule& weight, const io::LoraModule& bias,
                               const Module& module, const Reader& model) {
  const int64_t heads = ceil_div(weight.reshape[0], module.rows);
  ThreadPool threads(1);
  return {whole_heads(path, weight, model.dense(module.name + ".weight", threads), heads)
              .reshape({heads, module.rows, module.cols}),
          whole_heads(path, bias, model.dense(module.name + ".bias", threads), heads)};
}

}  // namespace halfbyte::models::h3
