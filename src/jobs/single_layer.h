#pragma once

#include <string>
#include <vector>

#include "io/checkpoint.h"
#include "nn/linear.h"

namespace halfbyte::jobs {

/// Linear layers of a checkpoint, run apart from their model. Several read one input, and their outputs stand side by
/// side.
class SingleLayer {
 public:
  SingleLayer(const io::Checkpoint& checkpoint, const std::vector<std::string>& names, const Options& options,
              const io::LayerRequest& request = {});

  int64_t inputs() const { return layer_.inputs(); }
  int64_t outputs() const { return layer_.outputs(); }

  /// Host f32 [outputs, inputs], dequantised as stored: without any `pre_quant_scale`, and in a rotation's basis.
  Tensor weight();
  /// Host f32 [..., outputs], for floating-point x [..., inputs] on any device, which is rounded to the run's dtype.
  Tensor operator()(const Tensor& x);
  /// x as one of the layers rotates and rounds it, on the host.
  Prepared prepare(const Tensor& x, size_t index = 0);
  Json describe_run();

 private:
  RowSource rows_of(const Tensor& x);

  Context ctx_;
  std::string name_;
  std::vector<LinearWeights> parts_;
  nn::Linear layer_;
};

}  // namespace halfbyte::jobs
