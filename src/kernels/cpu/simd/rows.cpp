// Conversions and element-wise work on rows. The formulas are those of kernels/recipes.h, operation for operation.
#include "formats/hadamard.h"
#include "kernels/cpu/simd/simd.h"

namespace halfbyte::kernels::cpu::HB_ISA {
namespace {

template <int64_t kElementBytes, class Load>
void widen_with(const void* source, int64_t count, float* values, Load load_vector) {
  for_each_vector(count, [&](int64_t k, int64_t lanes) HB_INLINE_LAMBDA {
    const void* elements = static_cast<const std::byte*>(source) + k * kElementBytes;
    Floats part{};
    if (lanes < kLanes) elements = memcpy(&part, elements, lanes * kElementBytes);
    store(load_vector(elements), values + k);
  });
}

HB_HD Floats load_e5m2(const void* source) {
  uint16_t halves[kLanes];
  store_u16(load_u8(source) << 8, halves);
  return load_f16(halves);
}

// One stage of the rotation. With a constant step, or a long one, the compiler vectorises it.
HB_HD void rotate_stage(float* values, int64_t count, int64_t step) {
  for (float* run = values; run < values + count; run += 4 * step) {
    for (int64_t i = 0; i < step; ++i) hadamard4(run[i], run[i + step], run[i + 2 * step], run[i + 3 * step]);
  }
}

void apply_givens(float* head, const float* cosines, const float* sines, int64_t pairs) {
  for_each_vector(pairs, [&](int64_t j, int64_t lanes) HB_INLINE_LAMBDA {
    const Floats a = load_part(head, j, lanes);
    const Floats b = load_part(head + pairs, j, lanes);
    const Floats cosine = load_part(cosines, j, lanes);
    const Floats sine = load_part(sines, j, lanes);
    store_part(a * cosine - b * sine, head, DType::f32, j, lanes);
    store_part(b * cosine + a * sine, head + pairs, DType::f32, j, lanes);
  });
}

}  // namespace

void widen(const void* source, DType dtype, int64_t count, float* values) {
  switch (dtype) {
    case DType::bf16:
      return widen_with<2>(source, count, values, [](const void* at) { return load_bf16(at); });
    case DType::f16:
      return widen_with<2>(source, count, values, [](const void* at) { return load_f16(at); });
    case DType::e4m3:
      return widen_with<1>(source, count, values, [](const void* at) { return load_e4m3_over_256(at) * 256.0F; });
    case DType::e5m2:
      return widen_with<1>(source, count, values, [](const void* at) { return load_e5m2(at); });
    case DType::i8:
      return widen_with<1>(source, count, values, [](const void* at) { return to_floats(load_i8(at)); });
    default:
      return widen_with<4>(source, count, values, [](const void* at) { return load(at); });
  }
}

void narrow(const float* values, int64_t count, DType dtype, void* target) {
  for_each_vector(count, [&](int64_t k, int64_t lanes)
                             HB_INLINE_LAMBDA { store_part(load_part(values, k, lanes), target, dtype, k, lanes); });
}

float inverse_rms(const float* values, int64_t count, float eps) {
  using Half = float __attribute__((vector_size(sizeof(Floats) / 2)));
  using Doubles = double __attribute__((vector_size(sizeof(Floats))));
  Doubles sums[2] = {};
  for (int64_t k = 0; k < count; k += kLanes) {
    HB_UNROLL for (int64_t half = 0; half < 2; ++half) {
      const auto wide = __builtin_convertvector(load<Half>(values + k + half * kLanes / 2), Doubles);
      sums[half] += wide * wide;
    }
  }
  double total = 0;
  HB_UNROLL for (int i = 0; i < kLanes / 2; ++i) total += sums[0][i] + sums[1][i];
  return static_cast<float>(1 / __builtin_sqrt(total / static_cast<double>(count) + eps));
}

void rotate(float* values, int64_t count, int64_t group, int64_t width) {
  float norm = 1;
  for (int64_t step = width; step < group * width; step *= 4) {
    if (step == 1) {
      rotate_stage(values, count, 1);
    } else {
      rotate_stage(values, count * width, step);
    }
    norm /= 2;
  }
  for (int64_t i = 0; i < count * width; ++i) values[i] *= norm;
}

void rotate_rows(const Rows& x, const Rows& out, int64_t cols, int64_t group, Range rows, float* scratch) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    widen(x.row(row), x.dtype, cols, scratch);
    rotate(scratch, cols, group, 1);
    narrow(scratch, cols, out.dtype, out.row(row));
  }
}

void convert(const Rows& x, const Rows& out, int64_t cols, bool silu, Range rows) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for_each_vector(cols, [&](int64_t k, int64_t lanes) HB_INLINE_LAMBDA {
      const Floats values = load_part(x.row(row), x.dtype, k, lanes);
      store_part(silu ? HB_ISA::silu(values) : values, out.row(row), out.dtype, k, lanes);
    });
  }
}

void add_residual(const ResidualArgs& args, Range rows) {
  const DType dtype = args.out.dtype;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const std::byte* gate = args.gate.data != nullptr ? args.gate.row(args.table_rows[row]) : nullptr;
    const std::byte* base = args.base.row(row);
    const std::byte* y = args.y.row(row);
    std::byte* out = args.out.row(row);
    for_each_vector(args.cols, [&](int64_t k, int64_t lanes) HB_INLINE_LAMBDA {
      Floats values = load_part(y, dtype, k, lanes);
      if (gate != nullptr) values = round_to(dtype, load_part(gate, dtype, k, lanes) * values);
      store_part(load_part(base, dtype, k, lanes) + values, out, dtype, k, lanes);
    });
  }
}

void transform_heads(const HeadArgs& args, Range rows, float* scratch) {
  float* head = scratch;
  float* cosines = head + round_up(args.head_dim, kLanes);
  float* sines = cosines + args.pairs;
  const int64_t head_bytes = args.head_dim * (args.x.dtype == DType::bf16 ? 2 : 4);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for (int64_t j = 0; j < args.pairs; ++j) {
      cosines[j] = args.rotation[2 * (row * args.pairs + j)];
      sines[j] = args.rotation[2 * (row * args.pairs + j) + 1];
    }
    for (int64_t h = 0; h < args.heads; ++h) {
      std::byte* stored = args.x.row(row) + h * head_bytes;
      widen(stored, args.x.dtype, args.head_dim, head);
      if (args.gain != nullptr) {
        const float inverse = inverse_rms(head, args.head_dim, args.eps);
        for (int64_t d = 0; d < args.head_dim; ++d) head[d] = normalize(head[d], inverse, args.gain[d], KeepF32{});
      }
      apply_givens(head, cosines, sines, args.pairs);
      narrow(head, args.head_dim, args.x.dtype, stored);
    }
  }
}

}  // namespace halfbyte::kernels::cpu::HB_ISA
