// What lies between and after the experts' GEMMs. The roundings are those of `kernels/experts.h`.
#include "kernels/cpu/expert_routines.h"
#include "kernels/cpu/simd/simd.h"

namespace halfbyte::kernels::cpu::HB_ISA {
namespace {

struct Operands {
  Floats gate;
  Floats value;
};

HB_HD Operands load_operands(const SwigluArgs& args, int64_t row, int64_t col, int64_t lanes) {
  const auto part = [&](int64_t first, int64_t count) {
    return load_part(args.x.row(row), args.x.dtype, first, count);
  };
  if (!args.interleaved) return {part(col, lanes), part(args.cols + col, lanes)};
  float both[2 * kLanes] = {};
  for_each_vector(2 * lanes, [&](int64_t k, int64_t count) { store(part(2 * col + k, count), both + k); });
  Operands operands{};
  HB_UNROLL for (int64_t lane = 0; lane < kLanes; ++lane) {
    operands.gate[lane] = both[2 * lane];
    operands.value[lane] = both[2 * lane + 1];
  }
  return operands;
}

void swiglu(const SwigluArgs& args, Range rows) {
  const Floats limit = splat(args.limit);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for_each_vector(args.cols, [&](int64_t col, int64_t lanes) HB_INLINE_LAMBDA {
      const auto [gate, value] = load_operands(args, row, col, lanes);
      const Floats activated = silu(args.alpha * (gate > limit ? limit : gate)) / args.alpha;
      const Floats clamped = value > limit ? limit : value < -limit ? -limit : value;
      store_part(round_to(args.x.dtype, activated) * (clamped + args.shift), args.out.row(row), args.out.dtype, col,
                 lanes);
    });
  }
}

void combine_row(const CombineArgs& args) {
  const DType dtype = args.outputs.dtype;
  for_each_vector(args.cols, [&](int64_t col, int64_t lanes) HB_INLINE_LAMBDA {
    Floats sum = load_part(args.shared, dtype, col, lanes) * args.shared_weight;
    for (int64_t choice = 0; choice < args.choices; ++choice)
      sum = mul_add(load_part(args.outputs.row(choice), dtype, col, lanes), splat(args.weights[choice]), sum);
    store_part(sum, args.out, dtype, col, lanes);
  });
}

}  // namespace

const ExpertRoutines kExpertRoutines{swiglu, combine_row};

}  // namespace halfbyte::kernels::cpu::HB_ISA
