#include "jobs/single_layer.h"

#include "core/error.h"
#include "runtime/options.h"

namespace halfbyte::jobs {

SingleLayer::SingleLayer(const io::Checkpoint& checkpoint, const std::vector<std::string>& names,
                         const Options& options, const io::LayerRequest& request)
    : ctx_(options) {
  require(!names.empty(), "no layer of ", checkpoint.path(), " was named");
  name_ = names[0];
  for (const std::string& name : names) parts_.push_back(checkpoint.linear(name, ctx_.threads(), request));
  layer_ = nn::Linear(ctx_, parts_);
  layer_.move_to(ctx_.device());
}

Tensor SingleLayer::weight() {
  std::vector<Tensor> weights;
  for (const LinearWeights& part : parts_) weights.push_back(part.matrix.dequantize(ctx_.threads()));
  return join_rows(weights);
}

Tensor SingleLayer::operator()(const Tensor& x) {
  const Tensor y = ctx_.download(layer_(ctx_, rows_of(x))).to(DType::f32);
  Shape shape = x.shape();
  shape.back() = outputs();
  return y.reshape(shape);
}

Prepared SingleLayer::prepare(const Tensor& x, size_t index) {
  nn::Linear alone(ctx_, {parts_.at(index)});
  alone.move_to(ctx_.device());
  Prepared prepared = alone.prepare(ctx_, rows_of(x));
  for (Tensor* part : {&prepared.values, &prepared.block_scales, &prepared.row_scales}) {
    if (*part) *part = ctx_.download(*part);
  }
  return prepared;
}

Json SingleLayer::describe_run() { return runtime::describe_run(ctx_, layer_.recipes()); }

RowSource SingleLayer::rows_of(const Tensor& x) {
  const DType type = x.dtype();
  require(type == DType::f32 || type == DType::bf16 || type == DType::f16 || type == DType::f64, "x is ", name_of(type),
          ", but ", name_, " takes floating-point values");
  require(x.rank() > 0 && x.shape().back() == inputs(), "x is ", x.shape(), ", but ", name_, " has ", inputs(),
          " inputs");
  return RowSource::plain(ctx_.upload(x.to(ctx_.dtype())).reshape({x.size() / inputs(), inputs()}));
}

}  // namespace halfbyte::jobs
