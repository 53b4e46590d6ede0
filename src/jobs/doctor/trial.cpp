#include "jobs/doctor/trial.h"

namespace halfbyte::jobs::doctor {

Tensor Side::activations(const Shape& shape, uint64_t seed, float mean) const {
  const Tensor values = random_normal(shape, ctx.dtype(), seed, mean);
  return put(widens ? values.to(DType::f32) : values);
}

Tensor Side::floats(const Shape& shape, uint64_t seed, float mean) const {
  return put(random_normal(shape, DType::f32, seed, mean));
}

Tensor Side::counting(int64_t first, int64_t count, int64_t step) const {
  std::vector<int32_t> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = static_cast<int32_t>(first + i * step);
  return put(Tensor::from(values));
}

RowPlaces Side::run_of(int64_t first, int64_t rows) const {
  return {counting(0, rows, 0), counting(first, rows), true};
}

Trial against_unrounded(std::string name, double bound, const Setup& setup) {
  return {std::move(name), bound, setup, [setup](const Side& side) {
            return setup({side.reference, side.reference, true})(side.reference);
          }};
}

}  // namespace halfbyte::jobs::doctor
