#include <cmath>

#include "kernels/kv_cache.h"
#include "kernels/reference/reference.h"
#include "kernels/reference/rows.h"

namespace halfbyte::kernels {
namespace {

using namespace reference;

void transform_row(const Tensor& x, int64_t row, int64_t head_dim, const Tensor& gain, const HeadTransform& transform) {
  std::vector<float> values = load_row(x, row);
  const int64_t pairs = transform.rotation.cols() / 2;
  for (float* head = values.data(); head < values.data() + x.cols(); head += head_dim) {
    if (gain) {
      const float inverse = inverse_rms(head, head_dim, transform.eps);
      for (int64_t d = 0; d < head_dim; ++d) head[d] = normalize(head[d], inverse, gain.data<float>()[d], KeepF32{});
    }
    for (int64_t j = 0; j < pairs; ++j) {
      const float cosine = transform.rotation.row<float>(row)[2 * j];
      const float sine = transform.rotation.row<float>(row)[2 * j + 1];
      const float a = head[j];
      const float b = head[j + pairs];
      head[j] = a * cosine - b * sine;
      head[j + pairs] = b * cosine + a * sine;
    }
  }
  store_row(values, x, row);
}

}  // namespace

void Reference::rope_table(Context& /*ctx*/, const Tensor& positions, const Tensor& frequencies, float amplitude,
                           const Tensor& out) const {
  for (int64_t row = 0; row < out.rows(); ++row) {
    for (int64_t j = 0; j < frequencies.size(); ++j) {
      const float angle = static_cast<float>(positions.data<int32_t>()[row]) * frequencies.data<float>()[j];
      out.row<float>(row)[2 * j] = amplitude * std::cos(angle);
      out.row<float>(row)[2 * j + 1] = amplitude * std::sin(angle);
    }
  }
}

void Reference::transform_heads(Context& ctx, const Heads& heads, const HeadTransform& transform) const {
  ctx.threads().run(heads.q.rows(), [&](int64_t row, int /*worker*/) {
    transform_row(heads.q, row, heads.head_dim, transform.q_gain, transform);
    transform_row(heads.k, row, heads.head_dim, transform.k_gain, transform);
  });
}

void Reference::append_to_cache(Context& /*ctx*/, const Heads& heads, const TokenPositions& places,
                                const KvCache& cache) const {
  const int64_t head_bytes = heads.head_dim * element_bytes(heads.k.dtype());
  for (int64_t row = 0; row < heads.k.rows(); ++row) {
    const int64_t slot = (first_slot(cache, places, row) + places.positions.data<int32_t>()[row]) * head_bytes;
    for (int64_t head = 0; head < heads.key_heads(); ++head) {
      std::memcpy(cache.keys.row<std::byte>(head) + slot, heads.k.row<std::byte>(row) + head * head_bytes, head_bytes);
      std::memcpy(cache.values.row<std::byte>(head) + slot, heads.v.row<std::byte>(row) + head * head_bytes,
                  head_bytes);
    }
  }
}

}  // namespace halfbyte::kernels
