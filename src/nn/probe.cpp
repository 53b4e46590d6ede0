#include "nn/probe.h"

#include <algorithm>

#include "core/error.h"

namespace halfbyte::nn {

Probe Probe::scope(std::string_view name, int64_t index) const {
  Probe inner = *this;
  if (is_on()) inner.prefix_ += cat(name, ".", index, ".");
  return inner;
}

Recorder::Recorder(const std::vector<std::string>& stages) {
  for (const std::string& stage : stages) parts_.try_emplace(stage);
}

Tensor Recorder::observe(Context& ctx, const std::string& stage, const Tensor& value) {
  // A host value may be a table that the model made itself, whatever the context's device.
  parts_.at(stage).push_back((value.device().is_gpu() ? ctx.download(value) : value.clone()).to(DType::f32));
  return value;
}

Tensor Recorder::result(const std::string& stage) const {
  const auto found = parts_.find(stage);
  if (found == parts_.end() || found->second.empty()) return {};
  std::vector<Tensor> parts = found->second;
  const int64_t cols = std::ranges::max(parts, {}, &Tensor::cols).cols();
  for (Tensor& part : parts) {
    if (part.cols() == cols) continue;
    const Tensor padded = Tensor::zeros({part.rows(), cols}, DType::f32);
    if (part.size() > 0) copy(part, padded.slice_cols(0, part.cols()));
    part = padded;
  }
  return join_rows(parts);
}

}  // namespace halfbyte::nn
