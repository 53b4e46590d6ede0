#include "nn/probe.h"

#include <algorithm>

#include "core/error.h"
#include "core/scalar.h"

namespace halfbyte::nn {

Probe Probe::scope(std::string_view name, int64_t index) const {
  Probe inner = *this;
  if (is_on()) inner.prefix_ += cat(name, ".", index, ".");
  return inner;
}

void Probe::in_parts(int64_t rows, int64_t most, const std::function<void(const Probe&, int64_t, int64_t)>& run) const {
  const int64_t parts = ceil_div(rows, most);
  for (int64_t part = 0; part < parts; ++part) {
    const int64_t begin = rows * part / parts, end = rows * (part + 1) / parts;
    if (is_on()) observer_->look_at(begin, end);
    run(scope("rows", begin), begin, end);
  }
  if (is_on()) observer_->look_at(0, rows);
}

const Linear& Probe::choose(const Linear& layer, const RowSource& x, std::string_view stage,
                            const Residual& residual) const {
  const Linear* other =
      is_on() ? observer_->replace_layer(stage.empty() ? "" : full_name(stage), layer, x, residual) : nullptr;
  return *(other != nullptr ? other : &layer);
}

const ExpertLinear& Probe::choose(const ExpertLinear& layer, const ExpertInput& input) const {
  const ExpertLinear* other = is_on() ? observer_->replace_experts(layer, input) : nullptr;
  return *(other != nullptr ? other : &layer);
}

const QuantMatrix& Probe::choose(const QuantMatrix& grouped, const TensorSpec& spec, const Tensor& x) const {
  const QuantMatrix* other = is_on() ? observer_->replace_grouped(spec, x) : nullptr;
  return *(other != nullptr ? other : &grouped);
}

Recorder::Recorder(const std::vector<std::string>& stages) {
  for (const std::string& stage : stages) parts_.try_emplace(stage);
}

Tensor Recorder::observe(Context& ctx, const std::string& stage, const Tensor& value) {
  // A host value may be a table that the model made itself, whatever the context's device.
  parts_.at(stage).push_back(value.device().is_gpu() ? ctx.download(value) : value.clone());
  return value;
}

Tensor Recorder::result(const std::string& stage) const {
  const auto found = parts_.find(stage);
  if (found == parts_.end() || found->second.empty()) return {};
  for (Tensor& part : found->second) part = part.to(DType::f32);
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
