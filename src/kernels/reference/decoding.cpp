#include "kernels/decoding.h"

#include <algorithm>
#include <cmath>

namespace halfbyte::kernels {
namespace {

class ReferenceDecoding final : public DecodingKernels {
 public:
  void find_likeliest(Context& ctx, const Tensor& logits, const Tensor& ids) const override {
    ctx.threads().run(logits.rows(), [&](int64_t row, int /*worker*/) {
      const float* begin = logits.row<float>(row);
      const float* end = begin + logits.cols();
      const bool is_finite = std::all_of(begin, end, [](float logit) { return std::isfinite(logit); });
      ids.data<int32_t>()[row] = is_finite ? static_cast<int32_t>(std::max_element(begin, end) - begin) : -1;
    });
  }
};

}  // namespace

const DecodingKernels& DecodingKernels::on_cpu(Tier /*tier*/) {
  static const ReferenceDecoding kReference;
  return kReference;
}

}  // namespace halfbyte::kernels
