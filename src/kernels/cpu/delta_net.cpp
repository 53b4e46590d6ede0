#include "kernels/delta_net.h"

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/delta_routines.h"

namespace halfbyte::kernels::cpu {
namespace {

const DeltaRoutines& delta_routines([[maybe_unused]] Context& ctx) {
#ifdef __x86_64__
  if (instruction_set(ctx) == InstructionSet::avx512) return avx512::kDeltaRoutines;
  if (instruction_set(ctx) == InstructionSet::avx2) return avx2::kDeltaRoutines;
#endif
  return portable::kDeltaRoutines;
}

bool has_whole_tiles(const DeltaNetSizes& sizes) {
  return sizes.key_dim % kTileRows == 0 && sizes.value_dim % kTileRows == 0;
}

DeltaRowArgs row_of(const DeltaNetCall& call, const Tensor& convolved, const Tensor& gates, int64_t row, int head) {
  const DeltaNetSizes& sizes = call.weights.sizes;
  const float* b = gates.row<float>(row) + head;
  DeltaRowArgs args{};
  args.q = rows_of(convolved, row, sizes.query_col(head)).data;
  args.k = rows_of(convolved, row, sizes.key_col(head)).data;
  args.v = rows_of(convolved, row, sizes.value_col(head)).data;
  args.out = rows_of(call.out, row, int64_t{head} * sizes.value_dim).data;
  args.dtype = convolved.dtype();
  args.key_dim = sizes.key_dim;
  args.value_dim = sizes.value_dim;
  args.strength = write_strength(*b);
  args.log_decay = log_decay(b[sizes.value_heads], call.weights.decay_rates.data<float>()[head],
                             call.weights.step_biases.data<float>()[head]);
  return args;
}

}  // namespace

void Cpu::delta_convolve(Context& ctx, const DeltaNetCall& call, const Tensor& convolved) const {
  const DeltaNetSizes& sizes = call.weights.sizes;
  if (!has_whole_tiles(sizes)) return Reference::delta_convolve(ctx, call, convolved);
  const DeltaRoutines& simd = delta_routines(ctx);
  const Scratch scratch(ctx, sizes.channels());
  for_row_ranges(ctx, call.qkv.rows(), sizes.channels(), [&](Range rows, int worker) {
    std::vector<const void*> sources(sizes.taps);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int tap = 0; tap < sizes.taps; ++tap) sources[tap] = earlier_row(call, row, sizes.taps - 1 - tap);
      simd.convolve_row(
          {sources.data(), sizes.taps, call.weights.filters.data<float>(), call.qkv.dtype(), sizes.channels(),
           int64_t{2} * sizes.key_channels(), sizes.key_dim, kDeltaNormEps, convolved.row(row)},
          scratch.of(worker));
    }
  });
  update_history(call);
}

void Cpu::delta_rule(Context& ctx, const DeltaNetCall& call, const Tensor& convolved, const Tensor& gates) const {
  const DeltaNetSizes& sizes = call.weights.sizes;
  if (!has_whole_tiles(sizes)) return Reference::delta_rule(ctx, call, convolved, gates);
  HB_NOTE_CPU_KERNEL(ctx, "delta_net");
  const DeltaRoutines& simd = delta_routines(ctx);
  const Scratch scratch(ctx, int64_t{2} * sizes.key_dim);
  ctx.threads().run(call.runs() * sizes.value_heads, [&](int64_t task, int worker) {
    const auto head = static_cast<int>(task % sizes.value_heads);
    const int64_t first = task / sizes.value_heads * call.run_rows();
    const int64_t end = first + call.run_rows();
    float* matrix = open_matrix(call, first, head);
    for (int64_t row = first; row < end; ++row) {
      DeltaRowArgs args = row_of(call, convolved, gates, row, head);
      args.before = matrix;
      args.after = matrix = call.is_tentative() ? call.matrix_after(row, head) : matrix;
      simd.advance_row(args, scratch.of(worker));
    }
  });
}

}  // namespace halfbyte::kernels::cpu
